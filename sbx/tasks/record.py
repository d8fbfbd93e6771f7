"""A task is a branch, a worktree and a sandbox. Its record is on the user's machine."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from sbx.base import events, files, paths
from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.sandbox import remotes, store

# It is also a label of a host name, in which case makes no difference.
_NAME = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,28}[a-z0-9])?")


class Landing(msgspec.Struct):
    target: str
    # The task's HEAD, the commit that adds its uncommitted files to that, and the tree of that commit.
    head: str
    work: str
    files: str
    # Where the target was, and the work as it was rebased on that.
    onto: str
    commit: str


class Task(files.Document, kw_only=True):
    name: str
    # The user's checkout.
    project: str
    created: float
    # The machine that has its sandbox.
    host: str = remotes.LOCAL
    worktree: str
    # The commit that it began at, and the branch that it lands on. None if HEAD was detached.
    base: str
    target: str | None
    prompt: str | None = None
    # Its sandbox's name, and its id once the set-up is over.
    sandbox: str
    sandbox_id: str | None = None
    agent: str | None = None
    # If not, the sandbox has a clone, and the branch gets its commits when a command asks for them.
    is_synced: bool = True
    # False until `task new` has done all its steps.
    ready: bool = False
    # Those of the options of `task new` that its checks need too.
    options: dict[str, Any] = {}
    # The oldest first. One counts only while its target has its commit, since the user can undo it.
    landings: list[Landing] = []
    # What `--pr` has put on the remote's branch, or was about to.
    pushes: list[Landing] = []

    @property
    def branch(self) -> str:
        return f"sbx/{self.name}"

    @property
    def folder(self) -> Path:
        return folder_of(self.project) / self.name

    def made(self) -> Self:
        if not (self.ready and self.sandbox_id):
            raise SbxError(
                f'the task "{self.name}" is not ready', f"wait for `sbx task new {self.name}`, or repeat it"
            )
        return self

    def named_agent(self) -> str:
        if not self.agent:
            raise UsageError(f'the task "{self.name}" has no agent', f"sbx run claude --task {self.name}")
        return self.agent

    def store(self) -> None:
        self.save(self.folder / "task.json")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a valid task name",
            "use up to 30 small letters, digits and inner hyphens, like login or fix-dates",
        )
    return name


def stem_of(project: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", Path(project).name).strip("-")[:20] or "project"


def _key(project: str) -> str:
    return f"{stem_of(project)}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:8]}"


def folder_of(project: str) -> Path:
    return paths.data_dir() / "tasks" / _key(project)


def worktrees_of(project: str) -> Path:
    return paths.worktrees_dir() / _key(project)


def everyone(project: str | None = None) -> list[Task]:
    """Of that project, or else of all. The oldest first."""
    found = paths.data_dir().glob(f"tasks/{_key(project) if project else '*'}/*/task.json")
    return sorted(Task.load_each(found), key=lambda each: each.created)


def project_here() -> str:
    """In a task's worktree, the project is still the user's checkout."""
    root = str(store.project_root())
    return next((each.project for each in everyone() if each.worktree == root), root)


def lookup(project: str, name: str) -> Task | None:
    with contextlib.suppress(FileNotFoundError):
        return Task.load(folder_of(project) / checked_name(name) / "task.json")
    return None


def require(project: Path | str | None, name: str) -> Task:
    if task := lookup(str(project or project_here()), name):
        return task
    raise NotFoundError(f'this project has no task "{name}"', "`sbx task ls` lists them")


def lock_path(project: str, name: str) -> Path:
    """It lies beside the task's folder, which is made and removed under it."""
    return paths.private(folder_of(project)) / f".{checked_name(name)}.lock"


@contextlib.contextmanager
def locked(project: str, name: str) -> Iterator[None]:
    """Held while the task is made, landed or removed."""
    waiting = f'Waiting for another command that is changing the task "{name}"'
    with files.locked(lock_path(project, name), lambda: events.notice(waiting)):
        yield
