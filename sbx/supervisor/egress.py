from sbx.supervisor.service import Service


class EgressService(Service):
    pass
