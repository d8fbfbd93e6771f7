"""One side of a sync: which of its paths have changed since both sides last agreed on them."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator

from sbx.tree import leases, versions
from sbx.tree.inotify import Watches
from sbx.tree.versions import ABSENT, FOLDER, HeldError, Item
from sbx.tree.writing import Folder

# A busy program must not keep a round from starting. Each read has up to 2,000 events.
_MAX_READS = 100
# Without enough watches, everything is scanned this often, in seconds.
SCAN_PERIOD = 5


class Replica:
    def __init__(self, folder: Folder, base: dict[str, str], watches: Watches) -> None:
        """`base` has the version that each path was agreed to have."""
        self.folder, self.base, self.watches = folder, base, watches
        # The last report on each path, where that is not its base.
        self._reported: dict[str, str] = {}
        self._dirty: set[str] = set()
        # Folders in which anything may have changed. The top is "".
        self._trees = {""}
        self._scanned = 0.0

    @property
    def is_dirty(self) -> bool:
        self._drain()
        return bool(self._dirty or self._trees)

    def _drain(self) -> None:
        start = len(self.folder.top) + 1
        for _ in range(_MAX_READS):
            if (events := self.watches.take()) is None:
                break
            for event in events:
                path = event.path[start:]
                if event.overflowed or (event.is_folder and not event.deleted):
                    self._trees.add(path)
                elif path.endswith(".lock") and versions.in_git(path):
                    self._dirty.add(path.removesuffix(".lock"))
                else:
                    self._dirty.add(path)
                    if database := leases.database_of(path):
                        self._dirty.add(database.rstrip("/"))
        if self.watches.exhausted and time.monotonic() > self._scanned + SCAN_PERIOD:
            self._trees.add("")

    def _scan(self, top: str) -> Iterator[str]:
        """Each folder is watched before it is listed, so that nothing is missed."""
        waiting = [top]
        while waiting:
            path = waiting.pop()
            if path and self.folder.version(path) != FOLDER:
                continue
            self.watches.add(f"{self.folder.top}/{path}".rstrip("/"))
            with contextlib.suppress(OSError, HeldError):
                for name, is_folder in self.folder.entries(path):
                    inner = f"{path}/{name}" if path else name
                    self.folder.tidy(inner, name)
                    yield inner
                    if is_folder:
                        waiting.append(inner)

    def changes(self, also: Collection[str] = ()) -> dict[str, str]:
        """The versions that differ from those last reported, and those of `also`."""
        self._drain()
        self.folder.leave()
        paths, trees, self._dirty, self._trees = self._dirty, self._trees, set(), set()
        tops = [""] if "" in trees else [each for each in trees if not _is_below(each, trees)]
        for top in tops:
            paths.update(self._scan(top))
        if "" in trees:
            self._scanned = time.monotonic()
            paths.update(self.base, self._reported)
        elif known := {each for each in trees if each in self.base}:
            paths.update(each for each in (*self.base, *self._reported) if _is_below(each, known))
        found = {}
        for path in sorted({*paths, *trees, *also} - {""}, key=lambda each: each.rpartition("/")):
            version = self.folder.version(path)
            if version != self._reported.get(path, self.base.get(path, ABSENT)) or path in also:
                found[path] = version
        self.folder.leave()
        # A ref that was written during all this may need objects that are not in the list.
        self._drain()
        for path in self._dirty.intersection(found):
            if versions.in_git(path) and "/objects/" not in path:
                found[path] = "?git is writing it"
        for path, version in found.items():
            self._report(path, version)
        return found

    def _report(self, path: str, version: str) -> None:
        if version == self.base.get(path, ABSENT):
            self._reported.pop(path, None)
        else:
            self._reported[path] = version

    def agree(self, agreed: dict[str, str]) -> None:
        for path, version in agreed.items():
            self._reported.pop(path, None)
            if version == ABSENT:
                self.base.pop(path, None)
            else:
                self.base[path] = version

    def read(self, paths: Iterable[str]) -> Iterator[Item]:
        """Each item's content is good until the next."""
        for path in paths:
            item = self.folder.read(path)
            with item.content or contextlib.nullcontext():
                yield item
        self.folder.leave()

    def write(self, items: Iterable[tuple[Item, str]]) -> dict[str, str]:
        """Each comes with the version that it replaces, and is then agreed. Returns why some were not."""
        failed = {}
        for item, expected in items:
            try:
                self.folder.write(item, expected)
                self.agree({item.path: item.version})
            except (HeldError, OSError) as error:
                # The path's next event is then reported, even if it only says that the file was closed.
                failed[item.path] = self._reported[item.path] = versions.held(error)
        self.folder.leave()
        return failed


def _is_below(path: str, folders: Collection[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False
