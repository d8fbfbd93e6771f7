from sbx.supervisor.service import Service


class AgentService(Service):
    pass
