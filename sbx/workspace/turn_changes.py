"""The net changes of turns, as the summary, `diff --run` and `undo` show them."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from sbx.state import files
from sbx.tree import nofollow, versions
from sbx.tree.versions import ABSENT, HeldError, Item
from sbx.workspace import git, review
from sbx.workspace.contents import Contents
from sbx.workspace.delta import Delta, Step, git_path, net, of_turns
from sbx.workspace.journal import Journal
from sbx.workspace.review import Flag

_MAX_LINE = 1 << 20


class ChangedFile(msgspec.Struct):
    path: str
    change: Literal["added", "modified", "deleted"]


class MovedFolder(msgspec.Struct):
    old: str
    new: str


class ChangedRef(msgspec.Struct):
    # Relative to the project. Empty for the top repository.
    repository: str
    name: str
    # An id, "ref: " and a name, or empty for no ref.
    old: str
    new: str


class NetChanges(msgspec.Struct, kw_only=True):
    files: list[ChangedFile] = []
    moves: list[MovedFolder] = []
    refs: list[ChangedRef] = []
    # The refs again, with the index, stashes and whole repositories, as paths in `.git`.
    git: list[ChangedFile] = []
    flags: list[Flag] = []


def changes_since(project: str, sandbox_id: str, time: float) -> NetChanges:
    """What one sandbox has changed in the project since then."""
    journal = Journal(project)
    logs = list(journal.logs(time))
    own = {log.turn.number for log in logs if log.turn.sandbox_id == sandbox_id and log.turn.cause != "undo"}
    return describe(of_turns(journal, logs, own, time), Contents(logs, journal.checkpoints), project)


def names(delta: Delta) -> list[str]:
    """The changed files, the moved folders, and the paths in `.git`. Other folders only if that is all."""
    in_git = {git_path(place, *key) for place, each in delta.git.items() for key in each if net(each[key])}
    found = [*_files(delta), *(new for _, new in delta.net_moves()), *sorted(in_git.union(delta.damaged))]
    return found or sorted(path for path, chain in delta.all_files() if net(chain))


def _files(delta: Delta) -> dict[str, Step]:
    """Sorted by path. A folder counts as nothing."""
    found: dict[str, Step] = {}
    for path, chain in delta.all_files():
        for step in net(chain):
            old, new = map(_unless_folder, step)
            if old != new:
                found[path] = found.get(path, (old, new))[0], new
    return dict(sorted(found.items()))


def describe(delta: Delta, contents: Contents, project: str) -> NetChanges:
    found, flags = NetChanges(moves=[MovedFolder(*each) for each in delta.net_moves()]), []
    for path, (old, new) in _files(delta).items():
        found.files.append(_changed(path, old, new))
        link = _target(contents, project, path, new) if versions.is_link(new) else None
        if why := review.reason(path, link, _is_executable(new) and not _is_executable(old)):
            flags.append(Flag(path, why))
    for move in found.moves:
        # As with a link, the name stands for all that such a folder could hold.
        if why := review.reason(move.new, link="."):
            flags.append(Flag(move.new, why))
    found.flags = review.ordered(flags)
    in_git = {path: ChangedFile(path, "deleted") for path in delta.damaged}
    for place, chains in delta.git.items():
        for (kind, name), chain in chains.items():
            if steps := net(chain):
                path, old, new = git_path(place, kind, name), steps[0][0], steps[-1][1]
                is_part = kind in ("staged", "stash")
                in_git[path] = ChangedFile(path, "modified") if is_part else _changed(path, old, new)
                if kind == "ref":
                    found.refs.append(ChangedRef(place, name, old, new))
    found.git = [in_git[path] for path in sorted(in_git)]
    return found


def _unless_folder(version: str) -> str:
    return ABSENT if versions.is_folder(version) else version


def _changed(path: str, old: str, new: str) -> ChangedFile:
    return ChangedFile(path, "deleted" if not new else "modified" if old else "added")


def _is_executable(version: str) -> bool:
    return versions.is_file(version) and bool(versions.mode_of(version) & stat.S_IXUSR)


def _target(contents: Contents, project: str, path: str, version: str) -> str:
    """One that is not known counts as leaving the project."""
    if (kept := contents.data(path, version, 4096)) is not None:
        return os.fsdecode(kept)
    try:
        return os.readlink(f"{project}/{path}")
    except OSError:
        return "/"


def patch(delta: Delta, contents: Contents, scratch: Path) -> Iterator[bytes]:
    """The lines of `git diff`. A file that the user edited between two changes appears once for each."""
    steps = [[(path, step) for step in net(chain)] for path, chain in delta.all_files()]
    for together in itertools.zip_longest(*steps):
        with files.scratch_folder(scratch) as top, Path(top, "patch").open("w+b") as text:
            for side in "ab":
                os.mkdir(f"{top}/{side}")
            for path, step in filter(None, together):
                try:
                    with contextlib.ExitStack() as held:
                        items = [held.enter_context(contents.opened(path, each)) for each in step]
                        for side, item in zip("ab", items, strict=True):
                            _lay_out(item, Path(top, side))
                except (HeldError, OSError) as error:
                    yield b"Not shown: %s (%s)\n" % (ascii(path).encode(), versions.held(error)[1:].encode())
            plain = git.Git("/dev/null", top, GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM="1")
            plain.attempt("diff", "--no-index", "--no-prefix", "--no-renames", "a", "b", stdout=text)
            text.seek(0)
            while line := text.readline(_MAX_LINE):
                yield line


def _lay_out(item: Item, top: Path) -> None:
    """One path may have been a link and later a folder, so no link is followed."""
    if not item.content:
        return
    with nofollow.folder(os.path.dirname(f"{top.resolve()}/{item.path}"), making=True) as parent:
        name = os.path.basename(item.path)
        if versions.is_link(item.version):
            nofollow.put_link(parent, name, os.fsdecode(item.data()))
            return
        with nofollow.replacing(parent, name, versions.mode_of(item.version) & stat.S_IRWXU) as file:
            file.writelines(item.chunks())
