"""Finding a project's repositories, once, before any guest of the sandbox has run."""

import contextlib
import os
import tempfile
from collections.abc import Collection

from sbx.base.errors import SbxError
from sbx.sandbox.record import SandboxRecord
from sbx.tree.nofollow import is_utf8
from sbx.workspace import git
from sbx.workspace.record import Repository, Workspace
from sbx.workspace.secret_files import SecretFilter, named_like_a_secret


def discover(sandbox: SandboxRecord) -> Workspace:
    record = Workspace()
    if sandbox.workspace == "none" or (top := git.locate(sandbox.project)) is None:
        return record
    record.common_dir = git.common_dir(top)
    waiting = [("", top)]
    for path, git_dir in waiting:
        work_tree = os.path.join(sandbox.project, path).rstrip("/")
        repository = git.Git(git_dir, work_tree)
        record.repositories.append(Repository(path, git_dir, start=repository.resolve("HEAD")))
        for entry in repository.index():
            inside = os.path.join(path, entry.path)
            if not is_utf8(inside):
                continue
            if entry.mode == git.GITLINK and (inner := _submodule(f"{work_tree}/{entry.path}")):
                waiting += [] if (inside, inner) in waiting else [(inside, inner)]
            elif named_like_a_secret(os.path.basename(inside)):
                record.tracked_secrets.append(inside)
    return record


def no_repository(sandbox: SandboxRecord) -> SbxError:
    return SbxError(
        f"clone mode needs a git repository, and {sandbox.project} is none",
        "run `git init` there, or use --workspace none and `sbx cp`",
    )


def tracked_but_hidden(sandbox: SandboxRecord, record: Workspace) -> list[str]:
    if not sandbox.hide:
        return []
    tracked = (
        os.path.join(each.path, entry.path)
        for each in record.repositories
        for entry in git.Git(each.git_dir, os.path.join(sandbox.project, each.path)).index()
    )
    return list(filter(SecretFilter(sandbox.project, sandbox.hide).hidden_by_glob, tracked))


def _submodule(work_tree: str) -> str | None:
    """None for one that is not checked out, or that claims a repository which is not its own."""
    if os.path.realpath(work_tree) != work_tree or not (git_dir := git.git_dir_of(work_tree)):
        return None
    is_its_own = os.path.lexists(f"{git_dir}/HEAD") and git.links_back(git_dir, work_tree)
    return git_dir if is_its_own and is_utf8(git_dir) else None


# Detecting case-insensitive folders, such as Windows drives under WSL, FAT, and ext4 with casefold.
# Files are hidden by name, so in such a folder `.ENV` would open a hidden `.env`. NTFS and ext4 choose case
# sensitivity per folder, so each folder is tested.


def _ignores_case(folder: str, names: Collection[str]) -> bool | None:
    """Whether the folder ignores case. None if no name in it has a letter to test with."""
    for name in names:
        if name.isascii() and (other := name.swapcase()) != name:
            return other not in names and os.path.lexists(f"{folder}/{other}")
    return None


def require_case_sensitive(folder: str, names: Collection[str]) -> None:
    """Raise if the folder ignores case. `names` are its entries."""
    if _ignores_case(folder, names):
        raise SbxError(
            f"{folder} cannot be shared: it ignores the case of names, so .ENV would open the hidden .env",
            "use --clone, or move the project to a Linux filesystem (under WSL, to your home folder)",
        )


def check_shareable(path: str) -> None:
    """Check the top of a shared folder, with a temporary file if it has no name to test with."""
    with contextlib.suppress(OSError):  # it is a file, or can be neither read nor written
        if _ignores_case(path, names := os.listdir(path)) is None:
            with tempfile.NamedTemporaryFile(prefix="sbx-case-", dir=path):
                require_case_sensitive(path, os.listdir(path))
        require_case_sensitive(path, names)
