"""Where a task's sandbox finds the rules and grants of its project.

It reads those of the project's sandbox in place, so no copy can outlive a revocation. While the project has
no sandbox, a stand-in in the task's own folder holds what the settings and sbx.toml grant.
"""

import os
from pathlib import Path

from msgspec.structs import asdict, replace

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord, folder_of


class StandIn(SandboxRecord, kw_only=True):
    """It has its task's id, and so shares that audit trail."""

    @property
    def folder(self) -> Path:
        return folder_of(self.id) / "for-project"


def stand_in(task: SandboxRecord) -> StandIn:
    return StandIn(**asdict(replace(task, task=None, created=None, primary=False)))


def follows(sandbox: SandboxRecord) -> bool:
    is_listed = not (sandbox.host or isinstance(sandbox, store.Trashed))
    return bool(sandbox.task) and is_listed and not sandbox.is_cut_off


def followers(sandbox: SandboxRecord) -> list[SandboxRecord]:
    """The tasks on this machine whose project it is the sandbox of, even if it is only planned."""
    if not sandbox.primary or sandbox.host or isinstance(sandbox, store.Trashed):
        return []
    tasks = (each for each in store.scan()[0] if follows(each) and not remotes.client_folder(each.project))
    return [each for each in tasks if each.task and each.task.project == sandbox.project]


def for_revoking(name: str | None) -> SandboxRecord:
    """A project with no sandbox gets a reserved one if it has tasks, since those hold its grants."""
    return store.reserve(name) if followers(store.existing_or_planned(name)) else store.require_reserved(name)


def leader(task: SandboxRecord) -> SandboxRecord | None:
    """The project's sandbox, which may be only reserved. Raises if a damaged record may be that one."""
    if not (task.task and follows(task)) or remotes.client_folder(task.project):
        return None
    known, damaged = store.scan()
    if found := next((each for each in known if each.primary and each.project == task.task.project), None):
        return found
    ruled = (each.parent for each in paths.data_dir().glob("sandboxes/[!.]*/policy.json"))
    for lost in (*damaged, *(each.name for each in ruled if not os.path.lexists(each / "sandbox.json"))):
        raise SbxError(
            f'the record of sandbox {lost} cannot be read, and may be that of the project of "{task.name}"',
            f"repair {folder_of(lost) / 'sandbox.json'}, or `sbx rm {lost}`",
        )
    return None


def sources(sandbox: SandboxRecord) -> list[SandboxRecord]:
    """The records whose rules and grants it inherits. Where they differ, the first counts."""
    if not follows(sandbox):
        return []
    found = leader(sandbox)
    return [found] if found and found.created else [*filter(None, [found]), stand_in(sandbox)]


def holder_of_defaults(sandbox: SandboxRecord) -> SandboxRecord | None:
    """What takes the grants of the settings files for it. None if its project's sandbox has them."""
    if not follows(sandbox):
        return sandbox
    if isinstance(last := sources(sandbox)[-1], StandIn):
        paths.private(last.folder)
        return last
    return None
