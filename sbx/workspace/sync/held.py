"""The guest's changes that wait for `sbx approve`.

The host keeps each content, so that what is shown is what counts.
"""

import contextlib
import os
import time
from collections.abc import Callable

from sbx.state import paths
from sbx.state.sandbox import SandboxRecord
from sbx.tree.versions import HeldError, Item
from sbx.workspace.sync.record import HeldChange

_MAX_HELD, _MAX_SIZE = 200, 10 << 20


class HeldChanges:
    def __init__(self, sandbox: SandboxRecord, earlier: list[HeldChange]) -> None:
        self._sandbox = sandbox
        self.changes = {each.path: each for each in earlier}
        self.on_new: Callable[[HeldChange], object] = lambda change: None

    def has(self, path: str, old: str, new: str) -> bool:
        return path in self.changes and (self.changes[path].old, self.changes[path].new) == (old, new)

    def is_denied(self, path: str, old: str, new: str) -> bool:
        return self.has(path, old, new) and self.changes[path].refusal(self._sandbox).exists()

    def hold(self, item: Item, old: str, why: str) -> None:
        """Raises HeldError or OSError if it cannot be offered."""
        is_new = item.path not in self.changes
        self.drop(item.path)
        if len(self.changes) >= _MAX_HELD or item.size() > _MAX_SIZE:
            raise HeldError(f"{why}, and it is too much to approve; `sbx cp` copies it")
        change = HeldChange(os.urandom(3).hex(), time.time(), item.path, old, item.version, why)
        paths.private(change.content(self._sandbox).parent)
        change.content(self._sandbox).write_bytes(item.data())
        self.changes[item.path] = change
        if is_new:
            self.on_new(change)

    def drop(self, path: str) -> None:
        if change := self.changes.pop(path, None):
            for file in (change.content(self._sandbox), change.refusal(self._sandbox)):
                with contextlib.suppress(OSError):
                    file.unlink()
