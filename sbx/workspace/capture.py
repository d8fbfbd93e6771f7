"""The files of a work tree on the host, uncommitted ones included, as git trees in a scratch repository."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from sbx.tree import nofollow
from sbx.workspace import git, lfs, trees
from sbx.workspace.git import Git
from sbx.workspace.trees import Version


class Capture(NamedTuple):
    staged: str
    files: str
    # Why each of these paths is not in `files` as it is on disk.
    left_out: dict[str, str]


def is_plain(path: str) -> bool:
    """Whether a path from an index or a tree names a working file."""
    return not {"", ".", "..", ".git"} & set(path.lower().split("/"))


def filters(indexed: Git, paths: Iterable[str]) -> dict[str, str]:
    """The filter that .gitattributes names for each path that has one."""
    fields = git.split(indexed("check-attr", "-z", "--stdin", "filter", input=git.joined(paths)))
    named = zip(fields[::3], fields[2::3], strict=True)
    return {path: name for path, name in named if name not in ("unspecified", "unset", "set")}


def foreign_filters(real: Git) -> set[str]:
    """The filters that are set up here, and that sbx will not run."""
    keys = (key for key, _ in real.settings() if key.startswith("filter.") and not key.endswith(".required"))
    return {key.removeprefix("filter.").rpartition(".")[0] for key in keys} - {"lfs"}


def enter_files(indexed: Git, paths: Collection[str], large: Collection[str]) -> None:
    """Put working files in the index. The `large` ones go in as LFS pointers."""
    pointers: dict[str, Version | None] = {}
    for path in large:
        actual = f"{indexed.work_tree}/{path}"
        with contextlib.suppress(OSError):
            blob = trees.add_blob(indexed, lfs.clean(indexed.git_dir, actual))
            pointers[path] = Version(trees.FILES[bool(os.lstat(actual).st_mode & 0o100)], blob)
    trees.enter(indexed, pointers)
    rest = git.joined(sorted(path for path in paths if path not in pointers))
    indexed("update-index", "-z", "--add", "--remove", "--replace", "--stdin", input=rest)


def capture(
    real: Git, scratch: Git, excluded: Callable[[str, bool], str | None], touched: Collection[str] = ()
) -> Capture:
    """`excluded` says why a path is left out. The `touched` paths are hashed whatever the index says."""
    assert real.work_tree
    indexed = trees.with_index(scratch, real.work_tree)
    _copy_index(real.git_dir, indexed)
    # Keep the last stage of each conflict, so that a tree can be written. The working file is added later.
    unmerged = git.parse_index(indexed("ls-files", "-z", "--unmerged"))
    reentered: dict[str, Version | None] = {each.path: Version(each.mode, each.blob) for each in unmerged}
    if touched:
        reentered |= {
            each.path: Version(each.mode, each.blob) for each in indexed.index() if each.path in touched
        }
    trees.enter(indexed, dict.fromkeys(reentered))
    trees.enter(indexed, reentered)
    staged = indexed.line("write-tree", "--missing-ok")

    fields = git.split(indexed("diff-files", "-z", "--no-renames", "--ignore-submodules=dirty"))
    changed = dict(zip(fields[1::2], fields[::2], strict=True))
    deleted = {path for path, about in changed.items() if about.endswith("D")}
    untracked = git.split(real("ls-files", "-z", "--others", "--exclude-standard"))
    wanted = [path for path in (*changed, *untracked) if path not in deleted and is_plain(path.rstrip("/"))]
    filtered = filters(indexed, wanted)
    foreign = foreign_filters(real) if filtered else set()
    left_out = {}
    for path in wanted:
        actual = f"{real.work_tree}/{path}"
        if reason := excluded(path, path in changed):
            left_out[path] = reason
        elif path.endswith("/"):
            left_out[path] = "it is a repository of its own"
        elif filtered.get(path) in foreign:
            left_out[path] = f"its changes need the filter {filtered[path]}, which sbx does not run"
        elif not os.path.islink(actual) and not _is_readable(actual):
            left_out[path] = "it cannot be read"
    wanted = [path for path in wanted if path not in left_out]
    trees.enter(indexed, dict.fromkeys(deleted))
    enter_files(indexed, wanted, [path for path in wanted if filtered.get(path) == "lfs"])
    return Capture(staged, indexed.line("write-tree", "--missing-ok"), left_out)


def _is_readable(path: str) -> bool:
    return (os.path.isfile(path) or os.path.isdir(path)) and os.access(path, os.R_OK)


def _copy_index(git_dir: str, indexed: Git) -> None:
    """The index has each file's size and times, so unchanged files need not be read."""
    for name in os.listdir(git_dir):
        if name == "index" or name.startswith("sharedindex."):
            target = indexed.env["GIT_INDEX_FILE"] if name == "index" else f"{indexed.git_dir}/{name}"
            with nofollow.opened(f"{git_dir}/{name}") as source:
                with open(target, "wb") as copy:
                    shutil.copyfileobj(source, copy)
                found = os.fstat(source.fileno())
                os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
