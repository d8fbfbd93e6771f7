"""What a sandbox is: its record, and where its files are."""

import contextlib
import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from sbx.base import paths
from sbx.base.files import Document
from sbx.base.values import Mode


def is_stub(sandbox_id: str) -> bool:
    """A stub's id is its sandbox's, a plus, and a digest of the host's address. No name can look so."""
    return bool(re.fullmatch(r"[0-9a-f]{12}\+[0-9a-f]{6}", sandbox_id))


def folder_of(sandbox_id: str) -> Path:
    return paths.data_dir() / ("remote" if is_stub(sandbox_id) else "sandboxes") / sandbox_id


def jail_pid(run_dir: Path) -> int | None:
    """The process that holds the sandbox's QEMU, if it is alive."""
    with contextlib.suppress(OSError, ValueError):
        pid = int((run_dir / "jail.pid").read_text())
        if os.fsencode(run_dir) + b"/" in Path(f"/proc/{pid}/cmdline").read_bytes():
            return pid
    return None


class Mount(msgspec.Struct, frozen=True):
    host: str
    guest: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.host}:{self.guest}{':ro' if self.read_only else ''}"


class TaskRef(msgspec.Struct, frozen=True):
    """The task that a sandbox serves. The sandbox's own `project` is then a worktree that sbx made."""

    name: str
    # The user's checkout, on the user's machine.
    project: str
    # Whether it checks the task's work before that lands. No agent runs in it, but an agent wrote its files.
    is_check: bool = False
    # Whether it starts from a commit that the main checkout lacks. Another task's agent may have made it.
    is_foreign: bool = False


class SandboxRecord(Document, kw_only=True):
    """Subjects keep what changes (rules, grants, ports) in files of their own in `folder`."""

    id: str
    name: str
    project: str
    # The sandbox that commands in `project` act on when no name is given.
    primary: bool = False
    # None while the record only holds rules and grants for a sandbox yet to be created.
    created: float | None = None
    workspace: Mode = "mount"
    mounts: list[Mount] = []
    hide: list[str] = []
    # How often those two have changed. Saved memory suits only the shares that it was saved with.
    reshared: int = 0
    # In sync mode, the git-ignored paths that cross all the same, as lines of a .gitignore.
    include: list[str] = []
    git: Literal["rw", "ro"] = "rw"
    cpus: int = 2
    memory: int = 4 << 30
    disk: int = 40 << 30
    image: str = "default"
    env: dict[str, str] = {}
    agent: str | None = None
    auth: Literal["key", "login"] = "key"
    parent: str | None = None
    # Removed when the process that made it is done with it.
    temporary: bool = msgspec.field(default=False, name="throwaway")
    # Whether it is then deleted at once, instead of going to the trash.
    skips_trash: bool = False
    # Whether its writes to the outside are refused, and kept as proposed actions.
    holds_writes: bool = False
    max_lifetime: float | None = None
    # Where the guest has a project that was moved, or a linked worktree. Its files refer to that path.
    guest_path: str | None = None
    # If `project` is a linked worktree: the main checkout, whose trust and saved set-up it shares.
    checkout: str | None = None
    task: TaskRef | None = None
    # Whether all its authority was taken away. A task then no longer inherits from its project.
    is_cut_off: bool = False
    # Set in a stub: the record of a sandbox at this address, which holds what this machine grants it.
    host: str | None = None

    @property
    def folder(self) -> Path:
        return folder_of(self.id)

    @property
    def alias(self) -> str:
        """What ssh knows it as. A name is unique only on one machine."""
        return self.id if self.host else self.name

    @property
    def title(self) -> str:
        """For a list that may hold sandboxes of several machines."""
        return f"{self.name} ({self.host})" if self.host else self.name

    @property
    def run_dir(self) -> Path:
        return paths.runtime_dir() / self.id

    @property
    def owner_lock(self) -> Path:
        """Held by the process that is creating it, and by a temporary sandbox's for life."""
        return self.folder / "owner.lock"

    @property
    def guest_root(self) -> str:
        """Where the workspace is in the guest."""
        return "/workspace" if self.workspace == "none" else self.guest_path or self.project

    @property
    def users_folders(self) -> list[str]:
        """The folders of the project that the user works in, the nearest first. A task's worktree is none."""
        if not self.checkout:
            return [self.project]
        if self.task:
            return [self.task.project, self.checkout]
        is_a_tasks = Path(self.project).is_relative_to(paths.worktrees_dir())
        return [self.checkout] if is_a_tasks else [self.project, self.checkout]

    @property
    def is_live(self) -> bool:
        """Whether the guest's edits change the host's project as they are made."""
        return self.workspace in ("mount", "sync")

    @property
    def writable(self) -> list[Path]:
        """The mounts and the project, as far as the guest can change them on the host."""
        mounts = [Path(each.host) for each in self.mounts if not each.read_only]
        return [*mounts, Path(self.project)] if self.is_live else mounts

    @property
    def shares_folders(self) -> bool:
        return self.workspace == "mount" or bool(self.mounts)

    def store(self) -> None:
        self.save(paths.private(self.folder) / "sandbox.json")
