from sbx.supervisor.service import Service


class WorkspaceService(Service):
    pass
