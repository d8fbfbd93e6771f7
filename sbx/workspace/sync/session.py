"""One connection's sync, from the first scan to the last save. Its calls block, and never overlap."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Mapping

import msgspec

from sbx.config.tables import FileSettings
from sbx.errors import SbxError
from sbx.state.booted import Booted
from sbx.state.files import write_atomic
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line
from sbx.tree import nofollow
from sbx.tree.reading import Scope
from sbx.tree.replica import Replica
from sbx.tree.wire import Wire
from sbx.tree.writing import Folder
from sbx.workspace import git, mounts
from sbx.workspace.record import Workspace
from sbx.workspace.sync.engine import Engine
from sbx.workspace.sync.record import Conflict, SyncState
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.sync.rules import Rules
from sbx.workspace.watch import Inotify

_DEPENDENCIES = ["node_modules", ".venv", ".tox", ".nox", "__pycache__"]
_MAX_LISTED = 200
# A conflict takes a second round for its copy, and a folder may take a third.
_MAX_ROUNDS = 4
_SAVE_PERIOD = 30
_CACHE_FORMAT = 1


def _tracked_folders(sandbox: SandboxRecord) -> list[bytes]:
    """Those that look like dependency folders and hold tracked files, and the folders above them."""
    wanted = [*(f"**/{name}/**" for name in _DEPENDENCIES), "**/pyvenv.cfg", "**/CACHEDIR.TAG"]
    found = set()
    for each in Workspace.of(sandbox).repositories:
        repository = git.Git(each.git_dir, os.path.join(sandbox.project, each.path), GIT_GLOB_PATHSPECS="1")
        with contextlib.suppress(SbxError, OSError):
            for path in git.split(repository("ls-files", "-z", "--", *wanted)):
                path = os.path.join(each.path, path)
                while path := os.path.dirname(path):
                    found.add(os.fsencode(path))
    return sorted(found)


def _scope(sandbox: SandboxRecord, settings: FileSettings) -> Scope:
    with SyncState.editing(sandbox) as state:
        if state.tracked is None:
            state.tracked = _tracked_folders(sandbox)
    booted = Booted.of(sandbox)
    names = booted.settings.get("guest_only")
    own = [
        *_DEPENDENCIES * bool(booted.settings.get("own_dependencies")),
        *(names if isinstance(names, list) else ()),
    ]
    paths = [inside for path in booted.dependencies if (inside := nofollow.below(path, sandbox.project))]
    return Scope(
        own, paths, list(map(os.fsdecode, state.tracked)), int(settings.max_transfer), sandbox.id[:8]
    )


class Session:
    def __init__(self, sandbox: SandboxRecord, wire: Wire, on_conflict: Callable[[Conflict], object]) -> None:
        self._sandbox, self._wire, self._on_conflict = sandbox, wire, on_conflict
        self._cache = sandbox.folder / "sync-digests.json"
        self._lock = threading.Lock()
        self._held = contextlib.ExitStack()
        self._held.enter_context(wire.connection)
        self._saved = time.monotonic()
        self._flusher: threading.Thread | None = None
        # A save in the background reports no outcome, so only the next full one settles it.
        self._unconfirmed = False

    def open(self, settings: FileSettings, after_crash: bool) -> None:
        sandbox = self._sandbox
        with self._lock:
            mounts.check_shareable(sandbox.project)
            folder = Folder(sandbox.project, _scope(sandbox, settings), str(sandbox.folder), os.geteuid())
            self._held.callback(folder.close)
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (cache := json.loads(self._cache.read_bytes()))["format"] == _CACHE_FORMAT:
                    folder.known = cache["known"]
            self.watches = self._held.enter_context(contextlib.closing(Inotify()))
            rules, guest = Rules(sandbox, settings, folder), RemoteReplica(self._wire, folder)
            self._engine = Engine(Replica(folder, guest.base, self.watches), guest, rules, after_crash)
            self._engine.on_conflict = self._conflict
            self._engine.withdraw(rules.hidden_among(guest.base))
            self._state = SyncState.of(sandbox)
            self._stored = SyncState.of(sandbox)
            self._engine.undoubted = set(self._state.waiting)

    @property
    def is_first(self) -> bool:
        return not self._engine.host.base

    def is_dirty(self) -> bool:
        with self._lock:
            return self._engine.is_dirty

    def _conflict(self, path: str, copy: str) -> None:
        if "/logs/" not in path or "/.git/" not in f"/{path}":
            conflict = Conflict(time.time(), one_line(path), one_line(copy))
            self._state.conflicts = [*self._state.conflicts[1 - _MAX_LISTED :], conflict]
            self._on_conflict(conflict)

    def step(self) -> None:
        with self._lock:
            self._check_folder()
            if self._engine.is_dirty:
                self._engine.step()
            self._store(armed=self._state.armed or self._engine.unsaved)
            self._save_in_background()

    def settle(self, save: bool = False, at_rest: bool = False) -> None:
        """Carry over all that has changed so far."""
        with self._lock:
            self._check_folder()
            for _ in range(_MAX_ROUNDS):
                if not self._engine.step(retry=True):
                    break
            self._store(armed=not ((save or at_rest) and self._save() and at_rest))

    def _check_folder(self) -> None:
        """A project that was moved or deleted must not pass for an empty one."""
        project = self._sandbox.project
        if not os.path.isdir(project) or not os.path.samestat(
            os.stat(project), os.fstat(self._engine.host.folder.root)
        ):
            raise SbxError(
                f"{project} was moved or replaced", "put it back, or run `sbx relocate` in its new place"
            )

    def _save_in_background(self) -> None:
        """Takes one step. Flushing a disk can take seconds, and an edit must not wait for that."""
        engine = self._engine
        if self._flusher and not self._flusher.is_alive():
            self._flusher = None
            engine.guest.commit()
        elif not self._flusher and engine.unsaved and time.monotonic() > self._saved + _SAVE_PERIOD:
            engine.unsaved, self._unconfirmed, self._saved = False, True, time.monotonic()
            engine.guest.draft()
            self._flusher = threading.Thread(target=self._flush, args=[dict(engine.host.folder.known)])
            self._flusher.start()

    def _join_flusher(self) -> None:
        if self._flusher:
            self._flusher.join()
        self._flusher = None

    def _flush(self, known: Mapping[str, object]) -> None:
        """The host's files go to disk first. The guest must never count on what a power cut can take back."""
        self._engine.host.folder.flush()
        with contextlib.suppress(OSError):
            write_atomic(self._cache, json.dumps({"format": _CACHE_FORMAT, "known": known}).encode())

    def _save(self) -> bool:
        engine, self._saved = self._engine, time.monotonic()
        self._join_flusher()
        if engine.unsaved or self._unconfirmed:
            self._flush(engine.host.folder.known)
            engine.unsaved, self._unconfirmed = not engine.guest.save(), False
        return not engine.unsaved

    def _store(self, armed: bool) -> None:
        told = ((one_line(path), one_line(why)) for path, why in self._engine.waiting.items() if why)
        state = self._state
        state.armed, state.problem, state.waiting = armed, None, dict(itertools.islice(told, _MAX_LISTED))
        if state != self._stored:
            with contextlib.suppress(OSError):
                state.store(self._sandbox)
                self._stored = msgspec.structs.replace(state)

    def close(self) -> None:
        """Waits for a call in another thread. Shut the socket down first, so that it ends."""
        with self._lock:
            self._join_flusher()
            self._held.close()
