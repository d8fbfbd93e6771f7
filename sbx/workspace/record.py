"""What is stored about a sandbox's workspace, and which host folders it shares."""

import zlib
from pathlib import Path
from typing import ClassVar

import msgspec

from sbx.base.files import SandboxDocument
from sbx.sandbox import store
from sbx.sandbox.record import Mount, SandboxRecord


class Repository(msgspec.Struct):
    """The project's repository, or a submodule's."""

    # Relative to the project. Empty for the top repository.
    path: str
    # Found once, so that nothing a guest writes later can redirect sbx.
    git_dir: str
    # HEAD when the sandbox was made.
    start: str | None = None
    # The rest is for clone mode. A commit of the files that went in, uncommitted ones included.
    sent: str | None = None
    # A commit of the guest's files as they were last applied to the host's.
    applied: str | None = None
    # How many rollbacks the sandbox had had by then.
    rollbacks: int = 0
    # What `applied` was before and after each pull or undo, by the time of its turn. Numbers can start over.
    turns: dict[float, tuple[str | None, str]] = {}
    # Where pulls left the host's branches.
    pulled: dict[str, str] = {}
    # Where a pull was about to move one. After an interruption the branch would else pass for the user's.
    pulling: dict[str, str] = {}
    # The signed copy of each commit, so that the next `pull --sign` builds on it.
    signed: dict[str, str] = {}

    @property
    def key(self) -> str:
        """A file name derived from its path."""
        return f"{zlib.crc32(self.path.encode()):08x}"


class Workspace(SandboxDocument, kw_only=True):
    """Its lock, which `editing` holds, also keeps pulls and syncs from running at the same time."""

    NAME: ClassVar[str] = "workspace.json"

    # The top one first. None at all if the project is not in git.
    repositories: list[Repository] = []
    # The git folder that all worktrees of the top repository share.
    common_dir: str | None = None
    # In a mount, the identities of the project's folder and of its repository. A sync stores its own.
    identity: list[str] = []
    # Files with the names of secrets that git tracked when the sandbox was made, so they are no secret.
    tracked_secrets: list[str] = []
    # The guest's branch, once a clone is complete.
    branch: str | None = None
    # The message for a commit of its uncommitted work, if not the usual one.
    subject: str | None = None
    # Whether nothing can have worked in an unfinished clone. The first release did not prevent that.
    pristine: bool = False
    # Whether a mount's dependency folders are the guest's own, and the names that sbx.toml adds.
    own_dependencies: bool = False
    guest_only: list[str] = []


def branch_of(sandbox: SandboxRecord) -> str:
    return f"sbx/{(sandbox.task or sandbox).name}"


class Finding(msgspec.Struct):
    time: float
    path: str
    what: str

    def __str__(self) -> str:
        return f"planted for the host's git: {self.path} {self.what}"


class GuardState(SandboxDocument, kw_only=True):
    """What the guard of shared folders must remember if its supervisor dies."""

    NAME: ClassVar[str] = "guard.json"

    # Whether a guest has run since the last check, so that new hooks and settings cannot be trusted.
    armed: bool = False
    # Fingerprints of the hooks and settings that are the user's own.
    known: set[str] = set()
    # Digests of the protected paths that were writable for a moment.
    exposed: set[str] = set()
    # Empty folders made on the host for the guest to mount its own on.
    mount_points: set[bytes] = set()
    findings: list[Finding] = []


class JailGuardState(GuardState, kw_only=True):
    """The same, for a synced project that a jailed MCP server can write to."""

    NAME: ClassVar[str] = "jail-guard.json"


def shared_folders(sandbox: SandboxRecord) -> list[Mount]:
    """What the file server shares. The order is fixed: it numbers the folders in the share."""
    if sandbox.workspace != "mount":
        return list(sandbox.mounts)
    folders = [Mount(sandbox.project, sandbox.guest_root), *sandbox.mounts]
    common = Workspace.of(sandbox).common_dir
    if common and not Path(common).is_relative_to(sandbox.project):
        folders.append(Mount(common, common, read_only=sandbox.git == "ro"))
    return folders


def as_mounted(sandbox: SandboxRecord) -> SandboxRecord:
    """A guest reaches a synced project as surely as a mounted one."""
    return msgspec.structs.replace(sandbox, workspace="mount") if sandbox.is_live else sandbox


def reached_folders(sandbox: SandboxRecord) -> list[Mount]:
    """Everything of the host that the guest sees."""
    return shared_folders(as_mounted(sandbox))


def writable_folders() -> list[Path]:
    """The host paths that some sandbox's guest can write, whether or not it runs now."""
    shared = (folder for sandbox in store.sandboxes() for folder in reached_folders(sandbox))
    return sorted({Path(folder.host) for folder in shared if not folder.read_only})
