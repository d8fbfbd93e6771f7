"""Folders that take `.ENV` for `.env`, such as Windows drives under WSL, FAT, and ext4 with casefold.

Files are guarded by name, and there every file has many. The kind of filesystem does not tell, since NTFS and
ext4 choose folder by folder, so the folder itself is tried.
"""

import contextlib
import os
import tempfile
from collections.abc import Collection

from sbx.errors import SbxError


def _folds(folder: str, names: Collection[str]) -> bool | None:
    """None if no name has a letter to try."""
    for name in names:
        if name.isascii() and (other := name.swapcase()) != name:
            return other not in names and os.path.lexists(f"{folder}/{other}")
    return None


def refuse_folding(folder: str, names: Collection[str]) -> None:
    """Judge a folder by the `names` in it."""
    if _folds(folder, names):
        raise SbxError(
            f"{folder} cannot be shared: it ignores the case of names, so .ENV would open the hidden .env",
            "use --clone, or move the project to a Linux filesystem (under WSL, to your home folder)",
        )


def vet(path: str) -> None:
    """For the top of a share. One that has no name to try gets a file for a moment."""
    with contextlib.suppress(OSError):  # it is a file, or can be neither read nor written
        if _folds(path, names := os.listdir(path)) is None:
            with tempfile.NamedTemporaryFile(prefix="sbx-case-", dir=path):
                refuse_folding(path, os.listdir(path))
        refuse_folding(path, names)
