from sbx.supervisor.service import Service


class PortService(Service):
    pass
