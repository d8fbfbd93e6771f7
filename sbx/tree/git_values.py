"""What a git repository holds, as plain values: its refs, HEAD and staged entries, and its folders.

Nothing here runs git.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from sbx.tree import nofollow

HEAD, BRANCHES, REMOTES, STASH = "HEAD", "refs/heads/", "refs/remotes/", "refs/stash"
# The refs that cross both ways.
SHARED = (BRANCHES, "refs/tags/", "refs/notes/")
# Begins the value of a symbolic ref.
SYMBOLIC = "ref: "
GITLINK = "160000"

# By path, "MODE ID". It is empty where there is no entry.
Entries = dict[str, str]


class GitError(Exception):
    pass


class State(NamedTuple):
    # By name, an object's id, or SYMBOLIC and a name. HEAD is among them.
    refs: dict[str, str]
    # The entries of the index that differ from HEAD's.
    staged: Entries = {}
    # Why HEAD and the index can be neither used nor changed now.
    busy: str = ""
    # The branches that another worktree has checked out, or that are being rebased.
    elsewhere: list[str] = []
    # The refs that git cannot read.
    broken: list[str] = []
    # By id, the message. The oldest is first.
    stashes: dict[str, str] = {}
    # By branch, the remote in which it follows the branch of the same name.
    upstreams: dict[str, str] = {}
    shallow: list[str] = []


class Checkout(NamedTuple):
    head: str
    # Empty on a branch that has none yet.
    commit: str
    staged: Entries


class Update(NamedTuple):
    # By name, the old value and the new one. HEAD is not among them. Empty stands for no ref.
    refs: dict[str, tuple[str, str]]
    # The old one and the new one, if they differ.
    checkout: tuple[Checkout, Checkout] | None = None


def branch_of(head: str) -> str | None:
    return head.removeprefix(SYMBOLIC) if head.startswith(SYMBOLIC) else None


def commit_of(refs: Mapping[str, str]) -> str:
    branch = branch_of(refs[HEAD])
    return refs.get(branch, "") if branch else refs[HEAD]


def checkout_of(state: State) -> Checkout:
    return Checkout(state.refs[HEAD], commit_of(state.refs), state.staged)


def ids_in(values: Iterable[str]) -> set[str]:
    """The objects that values of refs name."""
    return {each for each in values if each and not each.startswith(SYMBOLIC)}


def blobs_in(entries: Iterable[str]) -> set[str]:
    return {each[7:] for each in entries if each and not each.startswith(GITLINK)}


def clash(one: str, other: str) -> bool:
    """Whether two refs cannot both exist, as a file and a folder of one name cannot."""
    return one.startswith(f"{other}/") or other.startswith(f"{one}/")


def lines(words: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(word + end for word in words))


OPERATIONS = {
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
    return next((name for sign, name in OPERATIONS.items() if os.path.lexists(f"{git_dir}/{sign}")), None)
