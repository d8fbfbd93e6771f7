"""Finding a repository's folders, and what is under way in them, without running git."""

import os
from pathlib import Path

from sbx.tree import nofollow

_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


def git_dir_of(work_tree: str) -> str | None:
    """What a folder's `.git` claims to be its repository."""
    entry = os.path.realpath(f"{work_tree}/.git")
    if os.path.isdir(entry):
        return entry
    pointer = nofollow.read(entry) or b""
    return follow(work_tree, pointer.removeprefix(b"gitdir: ")) if pointer.startswith(b"gitdir: ") else None


def common_dir(git_dir: str) -> str:
    pointer = nofollow.read(f"{git_dir}/commondir", 4096)
    return git_dir if pointer is None else follow(git_dir, pointer)


def follow(start: str, pointer: bytes) -> str:
    """Resolve the path in one of git's one-line files, such as `commondir`."""
    return os.path.realpath(os.path.join(start, os.fsdecode(pointer.partition(b"\0")[0].rstrip(b"\r\n"))))


def is_partial(common: str) -> bool:
    """Whether the repository was cloned with a filter, and so may lack objects."""
    return any(Path(common, "objects/pack").glob("*.promisor"))


def operation_in(git_dir: str) -> str | None:
    """The merge, rebase or the like that is under way."""
    return next((name for sign, name in _OPERATIONS.items() if os.path.lexists(f"{git_dir}/{sign}")), None)
