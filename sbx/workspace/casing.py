"""Detecting case-insensitive folders, such as Windows drives under WSL, FAT, and ext4 with casefold.

Files are hidden by name, so in such a folder `.ENV` would open a hidden `.env`. NTFS and ext4 choose case
sensitivity per folder, so each folder is tested.
"""

import contextlib
import os
import tempfile
from collections.abc import Collection

from sbx.errors import SbxError


def _ignores_case(folder: str, names: Collection[str]) -> bool | None:
    """Whether the folder ignores case. None if no name in it has a letter to test with."""
    for name in names:
        if name.isascii() and (other := name.swapcase()) != name:
            return other not in names and os.path.lexists(f"{folder}/{other}")
    return None


def require_case_sensitive(folder: str, names: Collection[str]) -> None:
    """Raise if the folder ignores case. `names` are its entries."""
    if _ignores_case(folder, names):
        raise SbxError(
            f"{folder} cannot be shared: it ignores the case of names, so .ENV would open the hidden .env",
            "use --clone, or move the project to a Linux filesystem (under WSL, to your home folder)",
        )


def check_shareable(path: str) -> None:
    """Check the top of a shared folder, with a temporary file if it has no name to test with."""
    with contextlib.suppress(OSError):  # it is a file, or can be neither read nor written
        if _ignores_case(path, names := os.listdir(path)) is None:
            with tempfile.NamedTemporaryFile(prefix="sbx-case-", dir=path):
                require_case_sensitive(path, os.listdir(path))
        require_case_sensitive(path, names)
