"""Adding and removing the linked worktrees of tasks and of their checks.

An agent may have written the commit, so its files are written by a scratch repository, which runs no filter.
"""

import os
import shutil
from pathlib import Path

from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.tree import nofollow
from sbx.workspace import git, objects, trees, work
from sbx.workspace.git import Git


def repository_at(project: str) -> Git:
    if not (git_dir := git.locate(project)):
        raise SbxError(f"a task needs a git repository, and {project} is none", "run `git init`, and commit")
    return Git(git_dir, project)


def add(project: str, folder: str, commit: str, branch: str | None = None) -> None:
    """At `commit`, and on `branch`, which must be there. It replaces one that was left half made."""
    remove(project, folder)
    paths.private(Path(folder).parent)
    _add(repository_at(project), folder, commit, branch, Path(folder).parent)


def _add(real: Git, folder: str, commit: str, branch: str | None, spool: Path) -> None:
    real(
        "worktree",
        "add",
        "-q",
        "--no-checkout",
        *([folder, branch] if branch else ["--detach", folder, commit]),
    )
    with git.scratch(real, spool) as scratch:
        indexed = trees.with_index(scratch, folder)
        indexed("-c", "checkout.workers=0", "read-tree", "--reset", "-u", commit)
        entries = list(indexed.index())
        objects.fill_large_files(
            folder, work.filters(indexed, (each.path for each in entries)), [git.common_dir(real.git_dir)]
        )
        shutil.copy2(indexed.env["GIT_INDEX_FILE"], f"{git.git_dir_of(folder)}/index")
    for each in (each for each in entries if each.mode == git.GITLINK):
        inner = _submodule(f"{real.work_tree}/{each.path}")
        if inner and inner.resolve(f"{each.blob}^{{commit}}"):
            _add(inner, f"{folder}/{each.path}", each.blob, None, spool)
        elif inner:
            events.warn(f"the submodule {each.path} is left empty, since yours lacks its commit {each.blob}")


def _submodule(place: str) -> Git | None:
    git_dir = git.git_dir_of(place) if os.path.realpath(place) == place else None
    return Git(git_dir, place) if git_dir and git.links_back(git_dir, place) else None


def remove(project: str, folder: str) -> None:
    """With all its files. `git worktree prune` would also forget those of the user's that are unmounted."""
    git_dir = git.git_dir_of(project) or git.git_dir_of(folder)
    # First, or after a kill the files that are gone would look like the task's deletions.
    doomed = Path(folder).with_name(f".{Path(folder).name}.gone")
    if os.path.lexists(folder):
        shutil.rmtree(doomed, ignore_errors=True)
        os.rename(folder, doomed)
    if git_dir:
        common = Path(git.common_dir(git_dir))
        for entry in (*common.glob("worktrees/*"), *common.glob("modules/**/worktrees/*")):
            back = nofollow.read(f"{entry}/gitdir", 4096)
            if back and nofollow.below(git.follow(str(entry), back), folder):
                shutil.rmtree(entry)
    shutil.rmtree(doomed, ignore_errors=True)
