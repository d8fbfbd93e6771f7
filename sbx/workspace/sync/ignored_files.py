"""The ignored files that the project's sandbox gets and a new worktree lacks: instructions, and `include`."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator

from msgspec.structs import replace

from sbx.base import events
from sbx.base.text import one_line, some
from sbx.config.settings import load_settings
from sbx.sandbox.record import SandboxRecord, TaskRef
from sbx.tree import nofollow
from sbx.tree.reading import Reader
from sbx.workspace import identity
from sbx.workspace.sync.project_paths import ProjectPaths
from sbx.workspace.sync.support import DEPENDENCIES


@contextlib.contextmanager
def _paths_of(sandbox: SandboxRecord, top: str) -> Iterator[ProjectPaths]:
    """As a sync of that folder would judge them, except that no secret is shown."""
    settings = replace(load_settings().files, show=[])
    with contextlib.closing(Reader(top, str(sandbox.folder))) as folder:
        as_project = replace(sandbox, project=top)
        yield ProjectPaths(as_project, settings, folder, (), DEPENDENCIES, identity.global_ignore())


def _ignored_but_synced(paths: ProjectPaths) -> list[str]:
    waiting, found = [""], []
    for top in waiting:
        with contextlib.suppress(OSError):
            for name, is_folder in paths.folder.entries(top):
                path = os.path.join(top, name)
                if name == ".git" or (path in paths and not is_folder and not paths.secrets.globs):
                    continue
                if not (about := paths.folder.stat(path)) or not paths.sees(path, about):
                    continue
                if is_folder:
                    waiting.append(path)
                elif stat.S_ISREG(about.st_mode) and _is_ignored(paths, path):
                    found.append(path)
    # Only now is it known where the links with the names of secrets lead.
    return [path for path in found if paths.treatment(path, False).reaches_guest]


def _is_ignored(paths: ProjectPaths, path: str) -> bool:
    return paths.places.is_ignored(path, False) and path not in paths


def _copy(source: str, target: str) -> None:
    with nofollow.opened(source) as file, nofollow.folder(os.path.dirname(target), making=True) as parent:
        mode = os.fstat(file.fileno()).st_mode & 0o777
        with nofollow.replacing(parent, os.path.basename(target), mode) as copy:
            shutil.copyfileobj(file, copy)


def copy_to_task(sandbox: SandboxRecord, task: TaskRef) -> None:
    """Never over a file of the commit, and never where git would see the copy and commit it."""
    if task.is_check and not sandbox.include:
        return
    with _paths_of(sandbox, task.project) as users:
        found = [
            path
            for path in _ignored_but_synced(users)
            if not task.is_check or users.included.covers(path, False)
        ]
    if not found:
        return
    left = []
    with _paths_of(sandbox, sandbox.project) as tasks:
        for path in (each for each in found if not os.path.lexists(f"{sandbox.project}/{each}")):
            with contextlib.suppress(OSError):
                if _is_ignored(tasks, path):
                    _copy(f"{task.project}/{path}", f"{sandbox.project}/{path}")
                    continue
            left.append(path)
    if left:
        events.warn(
            f"not copied into the task: {one_line(some(left))} (unreadable, or not ignored in its commit)"
        )
