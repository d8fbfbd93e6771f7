"""Moving a whole `.git` into or out of a folder. Across file systems too, a kill never leaves half of one.

`aside` is a name in that folder that the caller may use.
"""

import contextlib
import errno
import os
import shutil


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
