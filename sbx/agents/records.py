"""What is stored about agents: the versions that the user chose, and the agents of each sandbox."""

from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from sbx.agents.profile import Install
from sbx.state import paths
from sbx.state.files import Document
from sbx.state.sandbox import Sandbox


class _Pin(msgspec.Struct):
    version: str
    package: str | None
    # The profile's own version at the time. When that changes, the profile has the last word again.
    instead_of: str


class _Pins(Document):
    pins: dict[str, _Pin] = {}


def _pins_path() -> Path:
    return paths.data_dir() / "agent-versions.json"


def version_of(name: str, install: Install) -> str:
    found = _Pins.load_or_new(_pins_path()).pins.get(name)
    if found and (found.package, found.instead_of) == (install.npm or install.pip, install.version):
        return found.version
    return install.version


def pin(name: str, install: Install, version: str) -> None:
    with _Pins.edit(_pins_path()) as stored:
        stored.pins[name] = _Pin(version, install.npm or install.pip, install.version)


class Prepared(msgspec.Struct):
    version: str | None = None
    # The secret that the agent was given for its model.
    key: str | None = None
    # As they are in the installed version, whatever the profile has become since.
    programs: dict[str, str] = {}


class Roster(Document):
    agents: dict[str, Prepared] = {}
    # By agent, the user's files that were not copied. Each is reported once.
    reported: dict[str, list[str]] = {}


def roster_of(sandbox: Sandbox) -> Roster:
    return Roster.load_or_new(sandbox.folder / "agents.json")


def prepared(sandbox: Sandbox) -> dict[str, Prepared]:
    return roster_of(sandbox).agents


def edit_roster(sandbox: Sandbox) -> AbstractContextManager[Roster]:
    return Roster.edit(sandbox.folder / "agents.json")
