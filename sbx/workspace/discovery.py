"""Finding a project's repositories, and telling later whether the folder at its path is still that project.

They are found once, before any guest of the sandbox has run.
"""

import os

from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.sandbox.record import SandboxRecord
from sbx.tree.nofollow import is_utf8
from sbx.tree.reading import identity_of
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


def identity_at(project: str, with_repository: bool = True) -> list[str]:
    git_dir = git.git_dir_of(project) if with_repository else None
    return [identity_of(project), identity_of(git.common_dir(git_dir)) if git_dir else ""]


def is_same(sandbox: SandboxRecord, known: list[str], found: list[str]) -> bool:
    """Format 1 stored no identity, so git has to tell."""
    if known:
        return found[0] == known[0] and known[1] in ("", found[1])
    for each in Workspace.of(sandbox).repositories[:1]:
        git_dir = git.git_dir_of(sandbox.project)
        return bool(git_dir and (not each.start or git.Git(git_dir).resolve(f"{each.start}^{{commit}}")))
    return bool(found[0])


def check_mounted(sandbox: SandboxRecord) -> None:
    """An older record has no identity, and gets it here."""
    if sandbox.workspace != "mount" or not os.path.isdir(sandbox.project):
        return
    known, found = Workspace.of(sandbox).identity, identity_at(sandbox.project)
    if not is_same(sandbox, known, found):
        raise SbxError(
            f'{sandbox.project} or its repository is not the one that "{sandbox.name}" was made for',
            f"run `sbx relocate {sandbox.name}` in the folder that is the project now, which then gets the "
            f"sandbox's grants; or `sbx rm {sandbox.name}`",
        )
    if not known:
        with Workspace.editing(sandbox) as record:
            record.identity = found


def follow_mounted(sandbox: SandboxRecord, project: str) -> None:
    """The user has said that this is the project now."""
    found, moved = identity_at(project), replace(sandbox, project=project)
    fresh = None if is_same(moved, Workspace.of(sandbox).identity, found) else discover(moved)
    with Workspace.editing(sandbox) as record:
        record.identity = found
        if fresh:
            record.repositories, record.common_dir = fresh.repositories, fresh.common_dir
            # What the old repository tracked can be a real secret here.
            record.tracked_secrets = sorted({*record.tracked_secrets} & {*fresh.tracked_secrets})


def no_repository(sandbox: SandboxRecord) -> SbxError:
    return SbxError(
        f"clone mode needs a git repository, and {sandbox.project} is none",
        "run `git init` there, or use --workspace none and `sbx cp`",
    )
