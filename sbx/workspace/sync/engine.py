"""Bringing both sides into step, a round at a time.

Each path is merged three ways: the host's version, the guest's, and the last one that they agreed on. If both
changed, the host's keeps the name and the guest's is kept beside it. A change wins over a deletion, and a
folder over a file.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

from sbx.errors import SbxError
from sbx.tree import versions
from sbx.tree.replica import Replica
from sbx.tree.versions import ABSENT, FOLDER, OWN, Item
from sbx.tree.wire import MAX_PATHS, WireError
from sbx.tree.writing import CHANGED
from sbx.workspace import git
from sbx.workspace.secret_files import named_like_a_secret
from sbx.workspace.sync import git_files, git_settings
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.sync.rules import Rules

_RETRY_PERIOD = 2
_MAX_INDEX, _MAX_UNTRACKED = 64 << 20, 1000
_EMPTY = versions.of("644", [])
_AFTER_OBJECTS = "git's objects have to cross first"
# The order of a round. Nothing refers to what has not arrived, and deletions come after what replaces them.
_FOLDERS, _OBJECTS, _PACK_INDEXES, _FILES, _REFS, _DELETIONS, _OVER_FOLDERS = range(7)


class Engine:
    def __init__(self, host: Replica, guest: RemoteReplica, rules: Rules, after_crash: bool) -> None:
        """After a crash of the guest, what looks like its edit or deletion may be a write that it lost."""
        self.host, self.guest, self._rules, self._doubting = host, guest, rules, after_crash
        # Takes the path, and that of the copy.
        self.on_conflict: Callable[[str, str], None] = lambda path, copy: None
        # Why each of these paths differs. Empty if that goes without saying.
        self.waiting: dict[str, str] = {}
        self.unsaved = self._moved = self._index_moved = self._copied = False
        # Files with the names of secrets. They cross once git tracks them.
        self._untracked: set[str] = set()
        self._retried = 0.0
        # Paths that were known to differ before the crash, such as a database that was in use.
        self.undoubted: set[str] = set()
        self._doubted: set[str] = set()
        # The last agreed content of each of git's indexes.
        self._indexes: dict[str, bytes] = {}
        self._ours: dict[str, str] = {}
        self._theirs: dict[str, str] = {}

    @property
    def is_dirty(self) -> bool:
        return self.host.is_dirty or self.guest.is_dirty

    def step(self, retry: bool = False) -> bool:
        """Returns whether this round may have made work for another."""
        retry |= time.monotonic() > self._retried + _RETRY_PERIOD
        self._retried = time.monotonic() if retry else self._retried
        self._ours = self.host.changes()
        self._rules.update(self._ours)
        again = {
            path for path, why in self.waiting.items() if retry or why == _AFTER_OBJECTS or path in self._ours
        }
        if self._index_moved or any(path.endswith("/index") for path in self._ours):
            again, self._untracked = again | self._untracked, set()
        self._index_moved = self._moved = self._copied = False
        self._theirs = self.guest.changes(again)
        if self._doubting:
            self._doubting, self._doubted = False, set(self._theirs) - self.undoubted
        if ".git/index" not in self._indexes and ".git/index" not in self._ours:
            self._remember(self.host.folder.read(".git/index"))
        phases: list[list[str]] = [[] for _ in range(_OVER_FOLDERS + 1)]
        agreed, settings = dict[str, str](), list[str]()
        for path in sorted({*self._ours, *self._theirs}):
            self.waiting.pop(path, None)
            host = self._ours[path] = self._ours.get(path) or self.host.folder.version(path)
            guest = self._theirs.setdefault(path, self._base(path))
            if git_files.is_gits(path) and git_files.kind(path, host, guest) == "settings":
                settings.append(path)
            elif self._is_own(path, host, guest):
                # Should it ever cross again, what happened to it meanwhile must not pass for an edit.
                agreed |= {path: ABSENT} if self._base(path) else {}
            elif self._is_held(path, host, guest):
                continue
            elif host != guest:
                phases[self._phase(path)].append(path)
            elif host != self._base(path):
                agreed[path] = host
        self.host.folder.leave()
        self._agree(agreed)
        for phase, paths in enumerate(phases):
            if phase == _REFS:
                for path in settings:
                    self._merge_settings(path)
            paths = self._unblocked(paths[::-1] if phase == _DELETIONS else paths, phase)
            self._transfer(paths)
        self._doubted.intersection_update(self.waiting)
        self._ours, self._theirs = {}, {}
        if len(self.host.base) + len(self.waiting) > MAX_PATHS:
            raise WireError(f"it has more than {MAX_PATHS:,} files and folders")
        self.unsaved |= self._moved
        return (
            self._copied or bool(self._moved and self.waiting) or bool(self._index_moved and self._untracked)
        )

    def _base(self, path: str) -> str:
        return self.host.base.get(path, ABSENT)

    def _agree(self, agreed: dict[str, str]) -> None:
        self._moved |= any(self._base(path) != version for path, version in agreed.items())
        self.host.agree(agreed)
        self.guest.agree(agreed)

    def withdraw(self, paths: list[str]) -> None:
        """Take from the guest the copies of files that are hidden now, unless it has changed them."""
        if paths:
            self.guest.write((Item(path, ABSENT), self._base(path)) for path in sorted(paths, reverse=True))
            self._agree(dict.fromkeys(paths, ABSENT))
            self.unsaved = True

    def _is_own(self, path: str, host: str, guest: str) -> bool:
        if OWN in (host, guest):
            return True
        if git_files.is_gits(path):
            return (host, guest) != (ABSENT, ABSENT) and git_files.kind(path, host, guest) is None
        if is_secret := self._rules.is_secret(path, host, guest):
            self._note_untracked(path)
        return is_secret

    def _is_held(self, path: str, host: str, guest: str) -> bool:
        for side, version in (("in the sandbox", guest), ("on the host", host)):
            if versions.is_held(version):
                # A folder stands for all that is in it.
                self.waiting[path] = "" if os.path.dirname(path) in self.waiting else f"{side}, {version[1:]}"
                return True
        return False

    def _note_untracked(self, path: str) -> None:
        if named_like_a_secret(os.path.basename(path)) and len(self._untracked) < _MAX_UNTRACKED:
            self._untracked.add(path)

    def _winner(self, path: str) -> tuple[str, bool]:
        """The version that will have the name, and whether the other one has to be kept."""
        host, guest, base = self._ours[path], self._theirs[path], self._base(path)
        if guest == base:
            return host, False
        is_object = git_files.is_gits(path) and git_files.kind(path, host, guest) == "object"
        # An object never changes, and the user's repository never loses one.
        if is_object and host != ABSENT and (guest != ABSENT or path.startswith(".git/")):
            return host, False
        if host == ABSENT or (host == base and path not in self._doubted):
            return guest, False
        if guest == ABSENT or versions.same_bytes(host, guest) or versions.same_bytes(guest, _EMPTY):
            return host, False
        return (guest if guest == FOLDER else host), True

    def _phase(self, path: str) -> int:
        winner, _ = self._winner(path)
        if winner in (FOLDER, ABSENT):
            return _FOLDERS if winner == FOLDER else _DELETIONS
        if FOLDER in (self._ours[path], self._theirs[path]):
            return _OVER_FOLDERS
        if not git_files.is_gits(path):
            return _FILES
        if git_files.kind(path, winner) != "object":
            return _REFS
        return _PACK_INDEXES if path.endswith(".idx") else _OBJECTS

    def _unblocked(self, paths: list[str], phase: int) -> list[str]:
        blocking = ("object", "packed") if phase >= _DELETIONS else ("object",) if phase == _REFS else ()
        late = (
            path
            for path, why in self.waiting.items()
            if why and why != _AFTER_OBJECTS and git_files.is_gits(path)
        )
        if not paths or not any(git_files.kind(path) in blocking for path in late):
            return paths
        self.waiting |= dict.fromkeys(filter(git_files.is_gits, paths), _AFTER_OBJECTS)
        return [path for path in paths if path not in self.waiting]

    def _transfer(self, paths: list[str]) -> None:
        sending, taking, conflicts = list[str](), list[str](), list[str]()
        for path in paths:
            winner, keep_both = self._winner(path)
            if keep_both and winner == self._ours[path]:
                conflicts.append(path)
            elif not keep_both or self._keep_copy(self.host.folder.read(path), from_guest=False):
                (sending if winner == self._ours[path] else taking).append(path)
        for item in self.guest.read(conflicts):
            if item.version != self._theirs[item.path]:
                self.waiting[item.path] = CHANGED
            elif (newer := self._newer_index(item)) == "guest":
                taking.append(item.path)
            elif newer == "host" or self._keep_copy(item, from_guest=True):
                sending.append(item.path)
        self._take(taking)
        self._send(sending)

    def _keep_copy(self, item: Item, from_guest: bool) -> bool:
        """The copy is made on the host, and so reaches the guest like any new file."""
        why = CHANGED if item.version != (self._theirs if from_guest else self._ours)[item.path] else None
        if why is None and from_guest:
            why = self._rules.objection(item, self._ours[item.path])
        elif why is None:
            why = self._rules.objection(Item(item.path, FOLDER), item.version)
        if why is None:
            copy = versions.conflict_name(item.path)
            try:
                self.host.folder.write(item._replace(path=copy), ABSENT)
            except (versions.HeldError, OSError) as error:
                why = f"on the host, {versions.held(error)[1:]}"
        if why is not None:
            self.waiting[item.path] = why
            return False
        self.on_conflict(item.path, copy)
        self._copied = True
        return True

    def _current(self, items: Iterable[Item], listed: dict[str, str]) -> Iterator[Item]:
        """A working file that has changed again goes as it is now, or a busy log would never go."""
        for item in items:
            both = versions.is_file(item.version) and versions.is_file(listed[item.path])
            if item.version == listed[item.path] or (both and not git_files.is_gits(item.path)):
                yield item
            else:
                self.waiting[item.path] = CHANGED

    def _take(self, paths: list[str]) -> None:
        taken = {}
        for item in self._current(self.guest.read(paths), self._theirs):
            path, host = item.path, self._ours[item.path]
            if (why := self._rules.objection(item, host)) is not None:
                self.waiting |= {path: why} if why else {}
                self._note_untracked(path)
            elif failed := self.host.write([(item, host)]):
                self._failed("on the host", item.path, item.version, failed[path])
            else:
                taken[path] = item.version
                self._index_moved |= path.endswith("/index")
                self._remember(item)
        self._moved |= bool(taken)
        self.guest.agree(taken)

    def _send(self, paths: list[str]) -> None:
        sent = {}

        def items() -> Iterator[tuple[Item, str]]:
            for item in self._current(self.host.read(paths), self._ours):
                if self._rules.may_send(item, self._theirs[item.path]):
                    sent[item.path] = item.version
                    self._remember(item)
                    yield item, self._theirs[item.path]

        for path, why in self.guest.write(items()).items() if paths else ():
            if path in sent:
                self._failed("in the sandbox", path, sent.pop(path), why)
        self._moved |= bool(sent)
        self.host.agree(sent)

    def _failed(self, side: str, path: str, version: str, why: str) -> None:
        # A deleted folder stays on the side that has files of its own in it.
        stays = version == ABSENT and FOLDER in (self._ours[path], self._theirs[path])
        self.waiting[path] = "" if stays else f"{side}, {why[1:]}"

    def _merge_settings(self, path: str) -> None:
        folder = self.host.folder
        host, guest = folder.read(path), Item(path, OWN)
        for item in self.guest.read([path]):
            guest = item._replace(content=io.BytesIO(item.data(git_settings.MAX_SIZE + 1)))
        if not all(each.version == ABSENT or versions.is_file(each.version) for each in (host, guest)):
            return
        read_only = self._rules.objection(Item(path, ABSENT), host.version) is not None
        try:
            ours, theirs, base = git_settings.merge(
                host, guest, self._base(path), folder.top, folder.spool, read_only
            )
        except (SbxError, OSError):
            self.waiting[path] = "git cannot change it"
            return
        before = self._base(path)
        failed = self.host.write([(ours, host.version)] if ours else [])
        failed = failed or (self.guest.write([(theirs, guest.version)]) if theirs else {})
        if failed:
            self.waiting[path] = failed.get(path, OWN)[1:]
        self._agree({path: before if failed else base})

    def _remember(self, item: Item) -> None:
        if item.path.endswith("/index") and git_files.is_gits(item.path) and item.size() <= _MAX_INDEX:
            self._indexes[item.path] = item.data()

    def _newer_index(self, theirs: Item) -> str | None:
        """`git status` rewrites the index without staging anything, and editors run it all the time."""
        path = theirs.path
        if not git_files.is_gits(path) or git_files.kind(path, theirs.version) != "index":
            return None
        ours = self.host.folder.read(path)
        host, guest = (self._staged(path, each.data(_MAX_INDEX)) for each in (ours, theirs))
        agreed = self._indexes.get(path, b"")
        is_base = versions.same_bytes(versions.of("644", [agreed]), self._base(path))
        base = self._staged(path, agreed) if is_base else None
        if host is None or guest is None:
            return None
        return "host" if guest in (host, base) else "guest" if host == base else None

    def _staged(self, path: str, index: bytes) -> bytes | None:
        folder = self.host.folder
        with tempfile.NamedTemporaryFile(dir=folder.spool) as file, contextlib.suppress(SbxError):
            file.write(index)
            file.flush()
            repository = git.Git(
                os.path.dirname(f"{folder.top}/{path}"), folder.top, GIT_INDEX_FILE=file.name
            )
            return repository("ls-files", "-s", "-t", "-z", timeout=60)
        return None
