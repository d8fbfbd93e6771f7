"""What is settled about a workspace when its sandbox is made, and the folders that follow from it."""

import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from sbx.state import store
from sbx.state.files import Document
from sbx.state.sandbox import Mount, Sandbox


class Repository(msgspec.Struct):
    """The project's repository, or a submodule's."""

    # In the project. Empty for the top one.
    path: str
    # Found once, so that nothing a guest writes later can redirect sbx.
    git_dir: str
    # HEAD when the sandbox was made.
    start: str | None = None
    # The rest is for clone mode. A commit of the files that went in, uncommitted ones included.
    sent: str | None = None
    # A commit of the guest's files as they were last applied to the host's.
    applied: str | None = None
    # Where pulls left the host's branches.
    pulled: dict[str, str] = {}

    @property
    def key(self) -> str:
        """Stands for its path where a plain file name is needed."""
        return f"{zlib.crc32(self.path.encode()):08x}"


class _SandboxFile(Document):
    NAME: ClassVar[str]

    @classmethod
    def path(cls, sandbox: Sandbox) -> Path:
        return sandbox.folder / cls.NAME

    @classmethod
    def of(cls, sandbox: Sandbox) -> Self:
        return cls.load_or_new(cls.path(sandbox))


class Workspace(_SandboxFile, kw_only=True):
    NAME: ClassVar[str] = "workspace.json"

    # The top one first. None at all if the project is not in git.
    repositories: list[Repository] = []
    # What a linked worktree shares with the others. Else the top git folder itself.
    common_dir: str | None = None
    # Files with the names of secrets that git tracked when the sandbox was made, so they are no secret.
    tracked_secrets: list[str] = []
    # The guest's branch, once a clone is complete.
    branch: str | None = None


def changing(sandbox: Sandbox) -> AbstractContextManager[Workspace]:
    """Holding this also keeps two pulls, or a pull and a sync, apart."""
    return Workspace.edit(Workspace.path(sandbox))


def branch_of(sandbox: Sandbox) -> str:
    return f"sbx/{sandbox.name}"


class Finding(msgspec.Struct):
    time: float
    path: str
    what: str

    def __str__(self) -> str:
        return f"planted for the host's git: {self.path} {self.what}"


class Ledger(_SandboxFile, kw_only=True):
    """What the guard of shared folders must remember if its supervisor dies."""

    NAME: ClassVar[str] = "guard.json"

    # Whether a guest has run since the last check, so that what is found now cannot be trusted.
    armed: bool = False
    # Marks of the hooks and settings that are the user's own.
    known: set[str] = set()
    # Digests of the protected paths that were writable for a moment.
    exposed: set[str] = set()
    # Empty folders made on the host for the guest to mount its own on.
    mount_points: set[bytes] = set()
    findings: list[Finding] = []


def shared_folders(sandbox: Sandbox) -> list[Mount]:
    """Everything of the host that the guest sees. The order is fixed: it numbers the folders in the share."""
    if sandbox.workspace != "mount":
        return list(sandbox.mounts)
    folders = [Mount(sandbox.project, sandbox.project), *sandbox.mounts]
    common = Workspace.of(sandbox).common_dir
    if common and not Path(common).is_relative_to(sandbox.project):
        folders.append(Mount(common, common, read_only=sandbox.git == "ro"))
    return folders


def writable_folders() -> list[Path]:
    """The host paths that some sandbox's guest can write, whether or not it runs now."""
    shared = (folder for sandbox in store.sandboxes() for folder in shared_folders(sandbox))
    return sorted({Path(folder.host) for folder in shared if not folder.read_only})
