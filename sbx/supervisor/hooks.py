from sbx.supervisor.service import Service


class HookService(Service):
    pass
