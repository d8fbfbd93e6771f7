from sbx.cli.setup.step import Step


class PolicyStep(Step):
    pass
