from sbx.supervisor.service import Service


class McpService(Service):
    pass
