"""Which paths of a repository a guest must not write."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sbx.tree import nofollow
from sbx.workspace import git, quarantine

_FILES = (
    "hooks",
    "config",
    "config.worktree",
    "commondir",
    "gitdir",
    "info/attributes",
    "objects/info/alternates",
)


class Protection(NamedTuple):
    read_only: set[str]
    # Paths that cannot be renamed or removed, though their content may change.
    pinned: set[str]
    # Paths of hooks and included config that do not exist yet, but that git would use.
    absent: set[str]


def of_repository(work_tree: str, git_dir: str, writable: Sequence[str], whole: bool) -> Protection:
    """`writable` are the folders that the guest can write. With `whole`, nothing of git's may change."""

    def reachable(path: str) -> bool:
        return any(nofollow.below(path, root) is not None for root in writable)

    found = Protection(set(), set(), set())
    wanted = [f"{work_tree}/.git"] if not os.path.isdir(f"{work_tree}/.git") else []
    found.pinned.add(f"{work_tree}/.git")
    waiting = [common] if reachable(common := git.common_dir(git_dir)) else []
    if whole:
        wanted += waiting
    for folder in [] if whole else waiting:
        waiting += quarantine.inspect(folder, work_tree, [work_tree]).inner
        found.pinned.add(folder)
        if not os.path.lexists(f"{folder}/commondir"):
            nofollow.make_folder(f"{folder}/hooks")
        elif folder != git_dir and not reachable(
            git.follow(folder, nofollow.read(f"{folder}/gitdir") or b"/")
        ):
            # The guest cannot see this worktree, so its `git gc` would prune it as deleted.
            wanted.append(folder)
        wanted += [path for name in _FILES if os.path.lexists(path := f"{folder}/{name}")]
        if os.path.isdir(hooks := f"{folder}/hooks"):
            wanted += [path for name in os.listdir(hooks) if os.path.islink(path := f"{hooks}/{name}")]
    for path in (*wanted, *named_by_settings(work_tree, git_dir)):
        actual = os.path.realpath(path)
        found.pinned.add(os.path.normpath(path))
        if reachable(actual) and actual != work_tree:
            (found.read_only if os.path.exists(actual) else found.absent).add(actual)
    return found


def named_by_settings(work_tree: str, git_dir: str) -> Iterator[str]:
    for origin, key, value in git.Git(git_dir).labelled_settings("origin"):
        if key == "core.hookspath" and value:
            yield os.path.join(work_tree, os.path.expanduser(value))
        elif key.startswith(("include.", "includeif.")) and key.endswith(".path") and value:
            yield os.path.join(os.path.dirname(origin.removeprefix("file:")), os.path.expanduser(value))
