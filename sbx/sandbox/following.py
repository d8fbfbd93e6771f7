"""Where a task's sandbox finds the rules and grants of its project.

It reads those of the project's sandbox in place, so no copy can outlive a revocation. While the project has
no sandbox, a stand-in in the task's own folder holds what the settings and sbx.toml grant.
"""

import hashlib
import os
from pathlib import Path

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord, TaskRef, folder_of

# A file among what a client has sent.
HAS_SANDBOX = "has-sandbox"


class StandIn(SandboxRecord, kw_only=True):
    """A folder with rules and grants for a task. It has the task's id, and so shares its audit trail."""

    place: Path

    @property
    def folder(self) -> Path:
        return self.place


def stand_in(task: SandboxRecord) -> StandIn:
    return StandIn(id=task.id, name=task.name, project=task.project, place=task.folder / "for-project")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def sent_by(client_folder: Path, task: TaskRef) -> StandIn:
    """What a client on another machine last said of the task's project."""
    place = client_folder / "tasks" / key_of(task.project, task.name, task.is_check)
    return StandIn(
        id="", name=task.name, project="", place=place, created=(place / HAS_SANDBOX).exists() or None
    )


def follows(sandbox: SandboxRecord) -> bool:
    is_listed = not (sandbox.host or isinstance(sandbox, store.Trashed))
    return bool(sandbox.task) and is_listed and not sandbox.is_cut_off


def followers(sandbox: SandboxRecord) -> list[SandboxRecord]:
    """The tasks on this machine whose project it is the sandbox of, even if it is only planned."""
    if not sandbox.primary or sandbox.host or isinstance(sandbox, store.Trashed):
        return []
    tasks = (each for each in store.scan()[0] if follows(each) and not remotes.client_folder(each.project))
    return [each for each in tasks if each.task and each.task.project == sandbox.project]


def remote_followers(sandbox: SandboxRecord) -> list[SandboxRecord]:
    """The stubs of its project's tasks. A sandbox on another machine leads only those on the same."""
    stubs = store.stubs() if sandbox.primary and not isinstance(sandbox, store.Trashed) else []
    tasks = (each for each in stubs if sandbox.host in (None, each.host) and not each.is_cut_off)
    return [each for each in tasks if each.task and each.task.project == sandbox.project]


def all_followers(sandbox: SandboxRecord) -> list[SandboxRecord]:
    return followers(sandbox) + remote_followers(sandbox)


def for_revoking(name: str | None) -> SandboxRecord:
    """A project with no sandbox gets a reserved one if it has tasks, since those hold its grants."""
    has_tasks = all_followers(store.existing_or_planned(name))
    return store.reserve(name) if has_tasks else store.require_reserved(name)


def sandbox_of(project: str) -> SandboxRecord | None:
    """It may be only reserved. Raises if there is none, but a damaged record that may be the one."""
    known, damaged = store.scan()
    if found := next((each for each in known if each.primary and each.project == project), None):
        return found
    ruled = (each.parent for each in paths.data_dir().glob("sandboxes/[!.]*/policy.json"))
    for lost in (*damaged, *(each.name for each in ruled if not os.path.lexists(each / "sandbox.json"))):
        raise SbxError(
            f"the record of sandbox {lost} cannot be read, and may hold the rules for the tasks of {project}",
            f"repair {folder_of(lost) / 'sandbox.json'}, or `sbx rm {lost}`",
        )
    return None


def leader(task: SandboxRecord) -> SandboxRecord | None:
    if not (task.task and follows(task)):
        return None
    folder = remotes.client_folder(task.project)
    return sent_by(folder, task.task) if folder else sandbox_of(task.task.project)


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
    if (last := sources(sandbox)[-1]).created:
        return None
    paths.private(last.folder)
    return last
