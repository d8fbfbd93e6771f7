from sbx.supervisor.service import Service


class PolicyService(Service):
    pass
