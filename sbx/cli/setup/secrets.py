from sbx.cli.setup.step import Step


class SecretStep(Step):
    pass
