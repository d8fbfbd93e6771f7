from sbx.cli.setup.step import Step


class AgentStep(Step):
    pass
