"""Finding a project's repositories, once, before any guest of the sandbox has run."""

import os
import re

from sbx.state.sandbox import Sandbox
from sbx.workspace import git
from sbx.workspace.record import Repository, Workspace
from sbx.workspace.secrecy import named_like_a_secret


def pin(sandbox: Sandbox) -> Workspace:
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


def _submodule(work_tree: str) -> str | None:
    """None for one that is not checked out, or that claims a repository which is not its own."""
    if os.path.realpath(work_tree) != work_tree or not (git_dir := git.named_git_dir(work_tree)):
        return None
    is_its_own = os.path.lexists(f"{git_dir}/HEAD") and git.links_back(git_dir, work_tree)
    return git_dir if is_its_own and is_utf8(git_dir) else None


def is_utf8(path: str) -> bool:
    return not re.search("[\ud800-\udfff]", path)
