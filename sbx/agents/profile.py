"""An agent's profile: one TOML file that says how to install, set up and start it."""

from pathlib import Path

from sbx.config.reader import Section, read_toml
from sbx.errors import UsageError
from sbx.state import paths


class Profile(Section, kw_only=True):
    description: str = ""
    command: list[str]
    env: dict[str, str] = {}


def sources() -> dict[str, Path]:
    folders = (paths.shipped("profiles") / "agents", paths.config_dir() / "agents")
    return dict(sorted({path.stem: path for folder in folders for path in folder.glob("*.toml")}.items()))


def load(name: str) -> Profile:
    if name not in sources():
        raise UsageError(f"there is no agent {name!r}", "`sbx profile ls` lists them")
    return read_toml(sources()[name], Profile)
