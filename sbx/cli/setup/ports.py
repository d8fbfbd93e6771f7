from sbx.cli.setup.step import Step


class PortStep(Step):
    pass
