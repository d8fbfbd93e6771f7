"""Edits in the shared folders, gathered for the guest.

The guest triggers its file watchers by setting a file's time to its current value. The host sees that as
another edit, so each file's last reported state is kept to break the loop.
"""

import os
import threading
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sbx.tree.inotify import FileEvent
from sbx.workspace import scan

# A file is reported after this many seconds without a change, so that it is not half written.
QUIET = 0.05
_MAX_PATHS = 10_000
# The guest's kernel caches names for only a second, so a larger burst can simply expire.
_MAX_STALE = 64


class Batch(NamedTuple):
    stale: list[str]
    # With the time of modification.
    edited: list[tuple[str, int]]


class Changes:
    def __init__(self, roots: Collection[str]) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._stale: set[str] = set()
        self._edited: dict[str, float] = {}
        self._announced: dict[str, tuple[int, ...]] = {}

    def add(self, events: Iterable[FileEvent], announce: bool) -> None:
        now = time.monotonic()
        with self._lock:
            for event in events:
                inside = scan.from_root(event.path, self._roots)
                if "/.git/objects/" in inside or (event.is_folder and not (event.appeared or event.vanished)):
                    continue
                if len(self._stale) < _MAX_PATHS and not event.path.endswith(".lock"):
                    self._stale.add(event.path)
                if announce and len(self._edited) < _MAX_PATHS and "/.git/" not in inside:
                    self._edited[event.path] = now
                    if event.appeared or event.vanished:
                        self._edited[os.path.dirname(event.path)] = now

    @property
    def waiting(self) -> bool:
        return bool(self._stale or self._edited)

    def take(self) -> Batch:
        with self._lock:
            stale, self._stale = self._stale, set()
            settled = [path for path, when in self._edited.items() if when + QUIET <= time.monotonic()]
            for path in settled:
                del self._edited[path]
        edited = []
        for path in settled:
            try:
                found = os.lstat(path)
            except OSError:
                continue
            version = found.st_ino, found.st_mtime_ns, found.st_size, found.st_mode
            if self._announced.pop(path, None) != version:
                edited.append((path, found.st_mtime_ns))
            self._announced[path] = version
        for path in list(self._announced)[: -2 * _MAX_PATHS]:
            del self._announced[path]
        # Git's files go first: a commit on top of a stale ref would drop the host's commit.
        ordered = sorted(stale, key=lambda path: "/.git/" not in scan.from_root(path, self._roots))
        return Batch(ordered[:_MAX_STALE], edited)
