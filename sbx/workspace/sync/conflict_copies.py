"""Keeping the losing version of a conflict. The copy is made on the host, and crosses like any new file."""

import contextlib
import os
from collections.abc import Callable

from sbx.tree import versions
from sbx.tree.reading import Reader
from sbx.tree.versions import ABSENT, HeldError, Item


class ConflictCopies:
    def __init__(self, folder: Reader, write: Callable[[Item, str], None]) -> None:
        """`write` takes an item, and the version that it replaces."""
        self._folder, self._write = folder, write
        # Takes the path, and that of the copy.
        self.on_new: Callable[[str, str], None] = lambda path, copy: None
        # By path, the copy and its version, until the guest has taken the host's version.
        self._copies: dict[str, tuple[str, str]] = {}

    def keep(self, item: Item, doubted: bool) -> bool:
        """Returns whether it wrote. While the guest's file stays open, its versions go to the same copy."""
        if doubted and item.size() and not any(chunk.strip(b"\0") for chunk in item.chunks()):
            return False  # as a crash leaves a file
        copy, expected = self._copies.get(item.path) or self._earlier(item)
        if self._folder.version(copy) != expected:
            copy, expected = versions.conflict_name(item.path), ABSENT
        if expected != item.version:
            self._write(item._replace(path=copy), expected)
        self._copies[item.path] = copy, item.version
        if expected == ABSENT:
            self.on_new(item.path, copy)
        return expected != item.version

    def forget(self, path: str) -> None:
        self._copies.pop(path, None)

    def _earlier(self, item: Item) -> tuple[str, str]:
        """A sync may have ended between making a copy and replacing the guest's file."""
        folder = item.path.rpartition("/")[0]
        with contextlib.suppress(OSError, HeldError):
            for name, _ in self._folder.entries(folder):
                copy = os.path.join(folder, name)
                if versions.conflict_origin(copy) == item.path and self._folder.version(copy) == item.version:
                    return copy, item.version
        return versions.conflict_name(item.path), ABSENT
