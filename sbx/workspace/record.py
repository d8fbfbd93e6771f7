"""What is settled about a workspace when its sandbox is made, and the folders that follow from it."""

from pathlib import Path

from sbx.state import store
from sbx.state.files import Document
from sbx.state.sandbox import Mount, Sandbox


class Workspace(Document, kw_only=True):
    # Found once, so that nothing a guest writes later can redirect sbx. None outside a repository.
    git_dir: str | None = None
    common_dir: str | None = None
    # Files with the names of secrets that git tracked then, so they are no secret.
    tracked_secrets: list[str] = []
    # The rest is for clone mode. Each dictionary goes from a repository's path in the project ("" for the
    # top one, others for submodules) to a commit.
    branch: str | None = None
    # The host's files, uncommitted ones included, as they last went in.
    sent: dict[str, str] = {}
    # The guest's files as they were last applied to the host's.
    applied: dict[str, str] = {}
    # Where the last pull left the host's branch.
    pulled: dict[str, str] = {}

    @staticmethod
    def path(sandbox: Sandbox) -> Path:
        return sandbox.folder / "workspace.json"

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Workspace":
        return cls.load_or_new(cls.path(sandbox))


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
