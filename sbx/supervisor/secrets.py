from sbx.supervisor.service import Service


class SecretService(Service):
    pass
