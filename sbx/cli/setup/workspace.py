from sbx.cli.setup.step import Step


class WorkspaceStep(Step):
    pass
