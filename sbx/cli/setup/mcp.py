from sbx.cli.setup.step import Step


class McpStep(Step):
    pass
