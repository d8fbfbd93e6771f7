"""The agents that sbx knows: their profiles and their versions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from sbx import events
from sbx.agents import profile, records
from sbx.agents.profile import Profile
from sbx.config.reader import read_text
from sbx.control.routing import forwarded
from sbx.errors import SbxError, UsageError
from sbx.provision import agent_install


class AgentInfo(msgspec.Struct):
    name: str
    description: str
    version: str | None
    installed: bool
    keys: list[str]
    login: bool
    source: Literal["user", "sbx"]
    path: Path


class VersionChange(msgspec.Struct):
    name: str
    before: str
    after: str


def names() -> list[str]:
    return list(profile.sources())


def info(agent: str) -> AgentInfo:
    found, path = profile.load(agent), profile.sources()[agent]
    install = found.install
    version = records.version_of(agent, install) if install else None
    return AgentInfo(
        name=agent,
        description=found.description,
        version=version,
        installed=agent_install.layer_path(agent, install, version).exists() if install and version else True,
        keys=list(found.keys),
        login=found.login is not None,
        source="user" if path.parent == profile.own_folder() else "sbx",
        path=path,
    )


def list_all() -> list[AgentInfo]:
    found = []
    for agent in names():
        try:
            found.append(info(agent))
        except SbxError as error:
            events.warn(error)
    return found


def read_profile(agent: str) -> tuple[Profile, str]:
    """Parsed, and as text."""
    found, path = profile.load(agent), profile.sources()[agent]
    return found, read_text(path)


@forwarded("agents.update", machine_only="Updating agents")
def update(agents: Sequence[str] = (), *, to: str | None = None, reset: bool = False) -> list[VersionChange]:
    """Install, try and pin the newest version of these agents, or of all installed ones.

    `reset` goes back to the version in the profile.
    """
    from sbx.provision.reconcile import builder

    if to is not None and (reset or len(agents) != 1):
        raise UsageError(
            "--to needs exactly one agent, and no --reset", "sbx profile update claude --to 2.1.0"
        )
    if to is not None and not profile.VERSION.fullmatch(to := to.strip().removeprefix("v")):
        raise UsageError(
            f"{to!r} is not an exact version", "write it like 1.2.3; leave out --to for the newest"
        )
    chosen = agents or [each.name for each in list_all() if reset or each.installed]
    profiles = {name: profile.load(name) for name in chosen}
    installs = {
        name: each.install
        for name, each in profiles.items()
        if each.install and (to or reset or each.install.script is None)
    }
    for name in (name for name in agents if name not in installs):
        if profiles[name].install:
            raise SbxError(
                f"{name} is installed by a script, so it has no newest version", "pass --to VERSION"
            )
        raise SbxError(f"{name} installs nothing, so it has no version", "`sbx profile ls` lists the others")
    if not installs:
        events.notice("No agent is installed yet. Name one to install its newest version.")
        return []
    if to or reset:
        versions = {name: to or install.version for name, install in installs.items()}
    else:
        events.notice(f"Looking up the newest version of {', '.join(installs)}...")
        versions = agent_install.latest_versions(installs, builder)
    changes = []
    for name, version in versions.items():
        before = records.version_of(name, installs[name])
        if not reset:
            agent_install.try_version(name, profiles[name], version, builder)
        records.pin(name, installs[name], version)
        changes.append(VersionChange(name, before, version))
    return changes
