"""Moving a whole `.git`, or the folder that has it. Across file systems too, a kill never leaves half of one.

`aside` is a name in that folder that the caller may use.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Mapping

from sbx.tree import nofollow
from sbx.tree.versions import HeldError
from sbx.workspace import git, scan

_HAS_WORKTREE = "it holds a linked worktree"


def move_in(source: str, folder: str, aside: str) -> None:
    _remove(f"{folder}/{aside}")
    shutil.move(source, f"{folder}/{aside}")
    os.rename(f"{folder}/{aside}", f"{folder}/.git")


def move_out(folder: str, target: str, aside: str) -> None:
    try:
        os.rename(f"{folder}/.git", target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(f"{folder}/.git", target)
        _remove(f"{folder}/{aside}")
        os.rename(f"{folder}/.git", f"{folder}/{aside}")
        _remove(f"{folder}/{aside}")


def copy(source: str, target: str) -> None:
    """A submodule's `.git` is a file."""
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def pointers_in(top: str) -> dict[str, str]:
    """By work tree, the git folder of each submodule in a folder. Raises HeldError if it cannot move."""
    pointers = {}
    for place, entries in scan.walk(top):
        if any(each.name == ".git" and not scan.is_folder(each) for each in entries or ()):
            git_dir = git.git_dir_of(place)
            if git_dir and git.common_dir(git_dir) != git_dir:
                raise HeldError(_HAS_WORKTREE)
            if git_dir and git.links_back(git_dir, place):
                pointers[place] = git_dir
        elif os.path.isdir(f"{place}/.git/worktrees"):
            raise HeldError(_HAS_WORKTREE)
    return pointers


def point_anew(pointers: Mapping[str, str], old: str, new: str) -> None:
    """After the folder's move, tell each submodule and its git folder where the other is."""

    def moved(path: str) -> str:
        inside = nofollow.below(path, old)
        return path if inside is None else os.path.join(new, inside).rstrip("/")

    for place, git_dir in ((moved(place), moved(git_dir)) for place, git_dir in pointers.items()):
        nofollow.write(f"{place}/.git", os.fsencode(f"gitdir: {os.path.relpath(git_dir, place)}\n"))
        back = os.path.relpath(place, git_dir)
        git.Git("/dev/null").attempt("config", "-f", f"{git_dir}/config", "core.worktree", back)
