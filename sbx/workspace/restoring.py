"""Comparing two checkpoints, and putting the older one's files back."""

import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from sbx.state import files
from sbx.tree import nofollow, versions
from sbx.tree.versions import ABSENT, FOLDER, HeldError, Item
from sbx.workspace import git
from sbx.workspace.checkpoints import Checkpoint, Store
from sbx.workspace.sync import git_files

# By path: its version then, and now.
Differences = dict[str, tuple[str, str]]


def differences(
    then: Checkpoint, now: Checkpoint, wanted: Callable[[str], bool]
) -> tuple[Differences, list[str]]:
    """Also returns the paths that may differ, and whose present state could not be saved."""
    old, new = then.versions(), now.versions()
    was_out, is_out = ({os.fsdecode(path) for path in each.left_out} for each in (then, now))
    found, unsaved = {}, []
    for path in sorted({*old, *new}):
        before, after = old.get(path, ABSENT), new.get(path, ABSENT)
        if before == after or not wanted(path) or _is_within(path, was_out):
            continue
        if _is_within(path, is_out):
            unsaved.append(path)
        elif not _stays(path, before, after, old):
            found[path] = before, after
    return found, unsaved


def _is_within(path: str, tops: set[str]) -> bool:
    while path and path not in tops:
        path = os.path.dirname(path)
    return bool(path)


def _stays(path: str, before: str, after: str, old: dict[str, str]) -> bool:
    """New objects do no harm, and git's settings and hooks can only have been changed by the user."""
    if not git_files.is_gits(path) or after == ABSENT:
        return False
    if (f"/{path}/".partition("/.git/")[0] + "/.git")[1:] not in old:
        return path.startswith(".git")  # the project's own new repository
    kind = git_files.kind(path, before, after)
    return before == ABSENT if kind == "object" else kind in (None, "settings", "folder") and before != FOLDER


def restore(store: Store, found: Differences) -> dict[str, str]:
    """Returns why some paths were not restored. A second call finishes an interrupted one."""
    failed = {}
    removals = [path for path, (old, new) in found.items() if new and (not old or FOLDER in (old, new))]
    # Git's objects go in before the refs that need them.
    writes = sorted((path for path in found if found[path][0]), key=lambda path: "/objects" not in path)
    for path in reversed(removals):
        with (
            contextlib.suppress(OSError),
            nofollow.folder(os.path.dirname(f"{store.project}/{path}")) as parent,
        ):
            (os.rmdir if found[path][1] == FOLDER else os.unlink)(os.path.basename(path), dir_fd=parent)
        if found[path][1] != FOLDER and os.path.lexists(f"{store.project}/{path}"):
            failed[path] = "it cannot be removed"
    in_git = [path for path in writes if git_files.is_gits(path)]
    wanted = {found[path][0] for path in in_git}
    for folder in set(map(os.path.dirname, in_git)):
        _remove_drafts(os.path.join(store.project, folder), wanted)
    for path in writes:
        try:
            _put(store, path, found[path][0])
        except (OSError, HeldError) as error:
            failed[path] = versions.held(error)[1:]
    return failed


def _remove_drafts(folder: str, wanted: set[str]) -> None:
    """Those of a killed undo have random names. Their content tells them from a running sync's."""
    with contextlib.suppress(OSError), nofollow.folder(folder) as parent:
        for name in fnmatch.filter(os.listdir(f"/proc/self/fd/{parent}"), ".sbx-*.tmp"):
            with contextlib.suppress(OSError), nofollow.open_in(parent, name) as file:
                kind = versions.kind_of(os.fstat(file.fileno()).st_mode)
                if versions.of(kind, Item(name, ABSENT, file).chunks()) in wanted:
                    os.unlink(name, dir_fd=parent)


def _put(store: Store, path: str, version: str) -> None:
    folder, name = os.path.split(f"{store.project}/{path}")
    with nofollow.folder(f"{folder}/{name}" if version == FOLDER else folder, making=True) as parent:
        if version == FOLDER:
            return
        nofollow.allow_owner(folder)
        with store.opened(path, version) as item:
            if versions.is_link(version):
                nofollow.put_link(parent, name, os.fsdecode(item.data()))
                return
            with nofollow.replacing(
                parent, name, versions.mode_of(version), not git_files.is_gits(path)
            ) as file:
                file.writelines(item.chunks())


@contextlib.contextmanager
def patch(store: Store, found: Differences, *shape: str) -> Iterator[IO[bytes]]:
    """What `git diff` says of the working files."""
    with files.scratch_folder(store.folder) as top, Path(top, "patch").open("w+b") as text:
        for side, name in enumerate("ab"):
            os.mkdir(f"{top}/{name}")
            for path, pair in found.items():
                if pair[side] not in (ABSENT, FOLDER) and not git_files.is_gits(path):
                    _lay_out(store, pair[side], Path(top, name, path))
        plain = git.Git("/dev/null", top, GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM="1")
        plain.attempt("diff", "--no-index", "--no-prefix", "--no-renames", *shape, "a", "b", stdout=text)
        text.seek(0)
        yield text


def _lay_out(store: Store, version: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if versions.is_link(version):
        target.symlink_to(os.fsdecode(store.content(version).read_bytes()))
    else:
        shutil.copyfile(store.content(version), target)
        target.chmod(versions.mode_of(version) & stat.S_IRWXU)
