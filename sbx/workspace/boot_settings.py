"""The settings that are read only at a boot, and the dependency folders that follow from them.

What is built in such a folder suits only one machine, so the guest has its own.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from sbx.config.settings import Settings
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted, GuestHooks
from sbx.tree import nofollow
from sbx.workspace import git, scan
from sbx.workspace.record import Workspace


def wanted(sandbox: SandboxRecord, settings: Settings) -> dict[str, bool | list[str]]:
    values: dict[str, bool | list[str]] = {"start": GuestHooks.of(sandbox).start, "nested": settings.nested}
    if sandbox.is_live:
        record = Workspace.of(sandbox)
        values["guest_only"] = sorted({*settings.files.guest_only, *record.guest_only})
        values["own_dependencies"] = settings.files.own_dependencies and record.own_dependencies
    return values


def waiting(sandbox: SandboxRecord, settings: Settings) -> list[str]:
    """The names of those that have changed since."""
    booted = Booted.of(sandbox).settings
    return [key for key, value in wanted(sandbox, settings).items() if booted.get(key, value) != value]


def decide(sandbox: SandboxRecord, settings: Settings) -> None:
    """Call it before a boot."""
    booted = Booted(settings=wanted(sandbox, settings))
    if booted.settings.get("own_dependencies") and sandbox.workspace == "mount":
        earlier = Booted.of(sandbox).dependencies
        found = find_dependencies(sandbox.project, Workspace.of(sandbox), earlier)
        # What the user mounted by name stays shared.
        places = [Path(each) for mount in sandbox.mounts for each in (mount.host, mount.guest)]
        booted.dependencies = [
            path for path in found if not any(each.is_relative_to(path) for each in places)
        ]
    booted.store(sandbox)


# By name, the files beside which a tool would make the folder.
_MADE_BESIDE = {
    "node_modules": "package.json",
    ".venv": "uv.lock poetry.lock pdm.lock pylock.toml Pipfile pyproject.toml requirements.txt setup.py",
    "target": "Cargo.lock pom.xml",
    ".tox": "tox.ini",
    ".nox": "noxfile.py",
    "_build": "mix.exs",
    "deps": "mix.exs",
}
# These names mean nothing else, wherever they are.
_UNMISTAKABLE = ("node_modules", ".venv", ".tox", ".nox")
# Test data has package files too, and may count on a folder's absence.
_TEST_DATA = {"fixtures", "__fixtures__", "testdata"}
# Each one is a mount, on the host and in the guest.
MAX_FOLDERS = 300


def find_dependencies(project: str, record: Workspace, earlier: list[str]) -> list[str]:
    """The shallowest first. They need not exist yet. A folder with tracked files is never one."""
    found = {path for path in earlier if os.path.isdir(os.path.dirname(path))}
    for folder, entries in scan.walk(project, _TEST_DATA):
        if entries is not None:
            paths = {f"{folder}/{name}" for name in _names_in(entries, folder == project)}
            entries[:] = [entry for entry in entries if entry.path not in paths]
            found |= paths
    found -= _tracked(project, record, found)
    return sorted(filter(nofollow.is_utf8, found), key=lambda path: (path.count("/"), path))[:MAX_FOLDERS]


def _names_in(entries: scan.Entries, at_top: bool) -> Iterator[str]:
    names = {entry.name for entry in entries}
    for name, signs in _MADE_BESIDE.items():
        if names.intersection(signs.split()) or (name in names and name in _UNMISTAKABLE):
            yield name
    if at_top and "Cargo.toml" in names:
        yield "target"
    for entry in entries:
        if "env" in entry.name.lower() and os.path.lexists(f"{entry.path}/pyvenv.cfg"):
            yield entry.name


def _tracked(project: str, record: Workspace, paths: set[str]) -> set[str]:
    tracked: set[str] = set()
    for repository in record.repositories:
        top = os.path.join(project, repository.path).rstrip("/")
        asked = [inside for path in paths if (inside := nofollow.below(path, top))]
        if asked and os.path.lexists(f"{top}/.git"):
            listed = git.Git(repository.git_dir, top)("--literal-pathspecs", "ls-files", "-z", "--", *asked)
            for path in git.split(listed):
                tracked.update(f"{top}/{each}" for each in (path, *nofollow.parents(path)))
    return tracked
