"""One side of a sync: which of its paths have changed since both sides last agreed on them."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from sbx.tree import nofollow, reading, versions
from sbx.tree.inotify import FileEvent, Watches
from sbx.tree.places import Places
from sbx.tree.reading import Filter
from sbx.tree.repository import Repository
from sbx.tree.versions import ABSENT, IGNORED, IGNORED_FOLDER, OWN, HeldError, Item
from sbx.tree.writing import Folder

# A busy program must not keep a round from starting. Each read has up to 2,000 events.
_MAX_READS = 100
# Without enough watches, everything is scanned this often, in seconds.
SCAN_PERIOD = 5
_SETS_RULES = (".gitignore", ".git")


def rebase(old: str, new: str, *tables: dict[str, Any]) -> None:
    """After a folder's move, file what is known of it under its new path."""
    prefix = f"{old}/"
    for table in tables:
        for path in [path for path in table if path == old or path.startswith(prefix)]:
            table[new + path[len(old) :]] = table.pop(path)


def note_report(found: Mapping[str, str], base: Mapping[str, str], reported: dict[str, str]) -> None:
    for path, version in found.items():
        if version == base.get(path, ABSENT):
            reported.pop(path, None)
        else:
            reported[path] = version


class Replica:
    def __init__(
        self, folder: Folder, base: dict[str, str], watches: Watches, places: Places, sees: Filter
    ) -> None:
        """`base` has the version that each path was agreed to have. What `sees` refuses is not read."""
        self.folder, self.base, self.watches, self.places, self._sees = folder, base, watches, places, sees
        # The last report on each path, where that is not its base.
        self.reported: dict[str, str] = {}
        # By path, the identity of each folder.
        self.identities: dict[str, str] = {}
        # The repositories whose state may have changed.
        self.changed_repositories: set[str] = set()
        # Whether an ignore rule may have changed. Whoever acts on that resets it.
        self.has_new_rules = False
        self.on_agreed: Callable[[Mapping[str, str]], None] = lambda agreed: None
        # Takes each folder that is scanned, and the names in it.
        self.on_listing: Callable[[str, list[str]], None] = lambda path, names: None
        self._git_folders: dict[str, set[str]] = {}
        self._dirty: set[str] = set()
        # Folders in which anything may have changed. The top is "".
        self._trees = {""}
        self._scanned = 0.0
        # The inodes with hard links whose names have been looked for.
        self._searched: set[int] = set()

    @property
    def is_dirty(self) -> bool:
        self.drain()
        return bool(self._dirty or self._trees or self.changed_repositories)

    def look_again(self, paths: Iterable[str] = (), trees: Iterable[str] = ()) -> None:
        self._dirty.update(paths)
        self._trees.update(trees)

    def watch(self, path: str, repository: Repository) -> None:
        """Call it before each reading of the repository, since it may have new folders."""
        for folder in repository.folders():
            self.watches.add(folder)
            self._git_folders.setdefault(folder, set()).add(path)

    def drain(self) -> None:
        for _ in range(_MAX_READS):
            if (events := self.watches.take()) is None:
                break
            for event in events:
                self._note(event)
        for folder in self.places.newly_complete():
            self._note_rules(folder)
        if self.watches.exhausted and time.monotonic() > self._scanned + SCAN_PERIOD:
            self._note_everything()

    def _note(self, event: FileEvent) -> None:
        folder, _, name = event.path.rpartition("/")
        if event.overflowed:
            self._note_everything()
        elif folder in self._git_folders:
            if not name.endswith(".lock") and not name.startswith("sbx-"):
                self.changed_repositories |= self._git_folders[folder]
            if name == "exclude":
                self._note_everything()
        elif name in _SETS_RULES:
            inside = folder[len(self.folder.top) + 1 :]
            self.changed_repositories.update([inside] if name == ".git" else [])
            self._note_rules(inside)
        elif event.is_folder and not event.deleted:
            self._trees.add(event.path[len(self.folder.top) + 1 :])
            self.places.forget()
        else:
            self._dirty.add(path := event.path[len(self.folder.top) + 1 :])
            if database := reading.database_of(path):
                self._dirty.add(database.rstrip("/"))

    def _note_rules(self, folder: str) -> None:
        self._trees.add(folder)
        self.places.forget()
        self.has_new_rules = True

    def _note_everything(self) -> None:
        self.changed_repositories.update(self.places.repositories)
        self._note_rules("")

    def version(self, path: str, sees: Filter | None = None) -> str:
        if not versions.in_git_dir(path):
            return self.folder.version(path, sees or self._sees)
        folder, _, name = path.rpartition("/")
        is_lookalike = name != ".git" and not versions.in_git_dir(folder) and self.folder.stat(path)
        return "?it is named like .git" if is_lookalike else OWN

    def _tops(self, trees: Collection[str]) -> list[str]:
        if "" in trees:
            return [""]
        return sorted(each for each in trees if not any(up in trees for up in nofollow.parents(each)))

    def moves(self) -> dict[str, str]:
        """By its new path, the old one of each agreed folder that was moved."""
        self.drain()
        self.folder.leave()
        waiting, found = self._tops(self._trees), {}
        origins = {identity: path for path, identity in self.identities.items()} if waiting else {}
        while waiting and origins:
            path = waiting.pop()
            if path and not versions.is_folder(self.version(path)):
                continue
            old = origins.get(self.folder.identity(path), path) if path else path
            if old != path and old in self.base and path not in self.base and not self.folder.stat(old):
                found[path] = old
                continue
            with contextlib.suppress(OSError, HeldError):
                inner = (name for name, is_folder in self.folder.entries(path) if is_folder)
                waiting += (os.path.join(path, name) for name in inner)
        return found

    def moved(self, old: str, new: str) -> None:
        """Both sides have moved this folder."""
        rebase(old, new, self.base, self.reported, self.identities, self.folder.known, self.folder.linked)
        self.changed_repositories.update(each for each in self.places.repositories if each)
        self._trees |= {old, new}
        self.places.forget()

    def _scan(self, top: str) -> Iterator[str]:
        """Each folder is watched before it is listed, so that nothing is missed."""
        waiting = [top]
        while waiting:
            path = waiting.pop()
            if path and not versions.is_folder(self.version(path)):
                continue
            is_new = self.watches.add(f"{self.folder.top}/{path}".rstrip("/"))
            if is_new or path not in self.identities:
                self.identities[path] = self.folder.identity(path) if path else ""
            with contextlib.suppress(OSError, HeldError):
                entries = self.folder.entries(path)
                if is_new and any(name in _SETS_RULES for name, _ in entries):
                    self.places.forget()  # they may have come after the last look, and before the watch
                self.places.of(path)
                self.on_listing(path, [name for name, _ in entries])
                for name, is_folder in entries:
                    inner = f"{path}/{name}" if path else name
                    self.folder.tidy(inner, name)
                    yield inner
                    if is_folder:
                        waiting.append(inner)

    def changes(self, also: Collection[str] = (), sees_also: Filter | None = None) -> dict[str, str]:
        """The versions that differ from those last reported, and those of `also`. Call `moves` first."""
        self.folder.leave()
        paths, trees, self._dirty, self._trees = self._dirty, self._trees, set(), set()
        for top in self._tops(trees):
            paths.update(self._scan(top))
        self._scanned = time.monotonic() if "" in trees else self._scanned
        if known := {each for each in trees if not each or each in self.base or each in self.reported}:
            paths.update(each for each in (*self.base, *self.reported) if nofollow.is_within(each, known))
        found: dict[str, str] = {}
        for path in self._with_other_names({*paths, *trees, *also} - {""}, is_all="" in trees):
            version = self.version(path, sees_also if path in also else None)
            if version == OWN and path not in self.base and versions.in_git_dir(path):
                version = ABSENT
            if version in (IGNORED, IGNORED_FOLDER) and path not in also and self._is_covered(path, found):
                version = ABSENT
            if version != self.reported.get(path, self.base.get(path, ABSENT)) or path in also:
                found[path] = version
        self.folder.leave()
        # What was read while its folder moved, or while its rules changed, is read again in the next round.
        self.drain()
        if self._trees and "" not in trees:
            come_or_gone = (path for path in found.keys() - also if not found[path] or path not in self.base)
            for path in [path for path in come_or_gone if nofollow.is_within(path, self._trees)]:
                self._dirty.add(path)
                del found[path]
        note_report(found, self.base, self.reported)
        return found

    def _with_other_names(self, paths: set[str], is_all: bool) -> Iterator[str]:
        """Then their hard links, since inotify reports a write only under the name that it went through.

        The caller looks at each path as it comes, which notes whether it has links.
        """
        linked = self.folder.linked
        inodes = {linked.pop(path) for path in linked.keys() & paths}
        yield from sorted(paths, key=lambda each: each.rpartition("/"))
        inodes.update(linked[path] for path in linked.keys() & paths)
        if not inodes:
            return
        if not (is_all or inodes <= self._searched):  # a new link causes no event for the old name
            for path in (*self.base, *self.reported):
                self.folder.stat(path)
        self._searched = (self._searched | inodes) & set(linked.values())
        yield from sorted(path for path, inode in linked.items() if inode in inodes and path not in paths)

    def _is_covered(self, path: str, found: Mapping[str, str]) -> bool:
        """An ignored folder stands for all that is in it."""
        return path not in self.base and any(
            found.get(each, self.reported.get(each)) == IGNORED_FOLDER for each in nofollow.parents(path)
        )

    def agree(self, agreed: Mapping[str, str]) -> None:
        self.on_agreed(agreed)
        for path, version in agreed.items():
            self.reported.pop(path, None)
            if version == ABSENT:
                self.base.pop(path, None)
                self.identities.pop(path, None)
            else:
                self.base[path] = version

    def forget(self, paths: Iterable[str]) -> None:
        """They are no longer synced, though they may still be there."""
        self.agree(gone := dict.fromkeys(paths, ABSENT))
        self._dirty.update(gone)

    def read(self, paths: Iterable[str]) -> Iterator[Item]:
        """Each item's content is good until the next."""
        for path in paths:
            item = self.folder.read(path)
            with item.content or contextlib.nullcontext():
                yield item
        self.folder.leave()

    def write(
        self, items: Iterable[tuple[Item, str]], write: Callable[[Item, str], None] | None = None
    ) -> dict[str, str]:
        """Each comes with the version that it replaces, and is then agreed. Returns why some were not."""
        failed = {}
        for item, expected in items:
            try:
                (write or self.folder.write)(item, expected)
                self.agree({item.path: item.version})
            except (HeldError, OSError) as error:
                # The path's next event is then reported, even if it only says that the file was closed.
                failed[item.path] = self.reported[item.path] = versions.held(error)
        return failed
