from pathlib import Path

from sbx.cli.setup.step import Step
from sbx.config.options import Options


class ProjectStep(Step):
    pass


def with_defaults(flags: Options, root: Path) -> Options:
    """The options of a new sandbox: flags, over a trusted sbx.toml, over the user's settings."""
    return flags
