"""The agents' pinned versions, the agents of each sandbox, and the calls to its supervisor about them."""

from pathlib import Path
from typing import ClassVar

import msgspec

from sbx.agents.profile import Install
from sbx.base import paths
from sbx.base.files import Document, SandboxDocument
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord


class _Pin(msgspec.Struct):
    version: str
    package: str | None
    # The profile's version when this was pinned. The pin lapses when that changes.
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
    # Whether the user chose that key, which then wins over a login.
    chosen: bool = False
    # Whether the guest holds its login. With `--auth login`, that is so for any agent without a key.
    signs_in: bool = False
    # Those of the user's own headers that are no secret, as lines.
    headers: list[str] = []
    # The gateway that takes that key.
    url: str | None = None
    # The values that the profile takes from the host's environment.
    settings: dict[str, str] = {}
    # The programs of the installed version, even if the profile has changed since.
    programs: dict[str, str] = {}


class SandboxAgents(SandboxDocument):
    NAME: ClassVar[str] = "agents.json"

    agents: dict[str, Prepared] = {}
    # By agent, the user's files that were not copied. Each is reported once.
    reported: dict[str, list[str]] = {}


def signs_in(sandbox: SandboxRecord, agent: Prepared) -> bool:
    return agent.signs_in or (sandbox.auth == "login" and not agent.key)


def prepared(sandbox: SandboxRecord) -> dict[str, Prepared]:
    return SandboxAgents.of(sandbox).agents


@on_supervisor("agent.prepare")
def prepare_agent(sandbox: SandboxRecord, name: str, personal: str | None, briefing: str) -> list[str]:
    """Update an agent's files in the guest. Returns which personal files were skipped, and why.

    `personal` is the host's folder with the user's own settings. `briefing` goes into its instructions.
    """


@on_supervisor("agent.logins")
def list_logins(sandbox: SandboxRecord) -> list[str]:
    """The agents that have a login stored in the guest."""


@on_supervisor("sign-in.begin")
def begin_sign_in(sandbox: SandboxRecord, name: str, for_host: bool = False) -> None:
    """Let one sign-in of an agent through. With `for_host`, the guest gets only placeholders."""


@on_supervisor("sign-in.finish")
def finish_sign_in(sandbox: SandboxRecord, name: str) -> bytes | None:
    """None if nobody signed in. For the host's own sign-in, the secret and its tokens, as JSON."""
