from sbx.cli.setup.step import Step


class HookStep(Step):
    pass
