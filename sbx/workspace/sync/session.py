"""One connection's sync, from the first scan to the last save. Its calls block, and never overlap."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from sbx.config.tables import FileSettings
from sbx.state.booted import Booted
from sbx.state.files import write_atomic
from sbx.state.sandbox import SandboxRecord
from sbx.tree import versions
from sbx.tree.git_values import HEAD, GitError
from sbx.tree.replica import Replica
from sbx.tree.wire import Wire
from sbx.tree.writing import Folder
from sbx.workspace import casing, identity, mounts, project_paths, secret_files
from sbx.workspace.journal import Journal, Turn
from sbx.workspace.project_paths import ProjectPaths
from sbx.workspace.record import Workspace
from sbx.workspace.sync import support
from sbx.workspace.sync.engine import Engine
from sbx.workspace.sync.files import FileSync
from sbx.workspace.sync.git_objects import Objects
from sbx.workspace.sync.git_pair import Tools
from sbx.workspace.sync.held import HeldChanges
from sbx.workspace.sync.recent import RecentAgreements
from sbx.workspace.sync.record import Conflict, HeldChange, SyncState
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.sync.repositories import Repositories
from sbx.workspace.watch import Inotify
from sbx.workspace.writer import Writer

_MAX_LISTED = 200
# A conflict takes a second round for its copy, a folder a third, and a new repository some more.
_MAX_ROUNDS = 8
SAVE_PERIOD = 30
_CACHE_FORMAT = 2


def own_names(sandbox: SandboxRecord) -> list[str]:
    booted = Booted.of(sandbox).settings
    names = booted.get("guest_only")
    usual = support.DEPENDENCIES if booted.get("own_dependencies") else ()
    return [*usual, *(names if isinstance(names, list) else ())]


class Session:
    def __init__(self, sandbox: SandboxRecord, wire: Wire, on_conflict: Callable[[Conflict], object]) -> None:
        self._sandbox, self._wire, self._on_conflict = sandbox, wire, on_conflict
        self.on_held: Callable[[HeldChange], object] = lambda change: None
        self._cache = sandbox.folder / "sync-digests.json"
        self._lock = threading.Lock()
        self._closing = contextlib.ExitStack()
        self._closing.enter_context(wire.connection)
        self._saved = time.monotonic()
        self._flusher: threading.Thread | None = None
        # A save in the background reports no outcome, so only the next full one confirms it.
        self._unconfirmed = False
        self._stored: dict[str, Any] = {}

    def open(self, settings: FileSettings, after_crash: bool) -> None:
        sandbox = self._sandbox
        with self._lock:
            state = SyncState.of(sandbox)
            self._identity = state.identity
            # One that it gets later may go again, as by an undo.
            self._had_repository = bool(Workspace.of(sandbox).repositories)
            self._check_project()
            mounts.check_shareable(sandbox.project)
            folder = Folder(
                sandbox.project, str(sandbox.folder), sandbox.id[:8], None, int(settings.max_transfer)
            )
            self._closing.callback(folder.close)
            self.watches = self._closing.enter_context(contextlib.closing(Inotify()))
            turn = msgspec.convert(state.turn, Turn) if state.turn else self._turn(cause="start")
            turn = Journal(sandbox.project).continued(turn)
            self._writer = self._closing.enter_context(contextlib.closing(Writer(folder, turn)))
            self._held = HeldChanges(sandbox, state.held)
            self._held.on_new = lambda change: self.on_held(change)
            self._engine = self._connect(folder, settings, after_crash, keeps_base=not state.starts_over)
            self._engine.undoubted = set(state.unsaved)
            self._engine.files.copies.on_new = self._conflict
            self._engine.files.wanted.update(self._held.changes)
            self._engine.unsaved = state.starts_over
            self._conflicts, self._worktrees = state.conflicts, state.worktrees
            self._ignored_before: dict[str, float] | None = state.ignored
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (cache := json.loads(self._cache.read_bytes()))["format"] == _CACHE_FORMAT:
                    folder.known, self._engine.host.identities = cache["known"], cache["identities"]

    def _connect(self, folder: Folder, settings: FileSettings, after_crash: bool, keeps_base: bool) -> Engine:
        sandbox, ignore = self._sandbox, identity.global_ignore()
        self._own_names, included = own_names(sandbox), project_paths.included(sandbox, settings)
        shown = [f"!{secret_files.normal_glob(each, sandbox.project)}" for each in settings.show]
        hidden = secret_files.SecretFilter(sandbox.project, sandbox.hide).globs
        in_guest = "\n".join([*secret_files.IGNORE_RULES, *shown, *hidden, ignore])
        scope = {"tag": sandbox.id[:8], "max_size": folder.max_size, "keeps_base": keeps_base}
        scope |= {"own_names": self._own_names, "ignore": in_guest, "include": included.rules}
        scope["after_crash"] = after_crash
        guest = RemoteReplica(self._wire, folder, scope)
        paths = ProjectPaths(sandbox, settings, folder, guest.base, self._own_names, ignore)
        host = Replica(folder, guest.base, self.watches, paths.places, paths.sees)
        host.on_listing = lambda path, names: casing.require_case_sensitive(f"{folder.top}/{path}", names)
        objects, is_read_only = Objects(guest, self._writer, sandbox.folder), sandbox.git == "ro"
        tools = Tools(guest, objects, paths, self._writer, in_guest, is_read_only, self._ref_conflict)
        files = FileSync(host, guest, paths, self._writer, self._held)
        recent = self._recent = RecentAgreements(sandbox.folder, after_crash and keeps_base)
        repositories = Repositories(host, tools, recent, after_crash)
        return Engine(files, repositories, paths, self._writer, recent, after_crash)

    @property
    def is_first(self) -> bool:
        return not self._engine.host.base

    def idle_time(self) -> float | None:
        """Seconds until there is work, unless news come first. None if only news can make any."""
        with self._lock:
            due = 0 if self._engine.is_dirty else self._engine.next_due
            return None if due is None else max(due - time.monotonic(), 0)

    def _turn(self, **about: Any) -> Turn:
        return Turn(time=time.time(), sandbox=self._sandbox.name, sandbox_id=self._sandbox.id, **about)

    def begin_turn(self, program: str, cause: str = "exec", session: str = "", prompt: int = 0) -> None:
        """What the guest changes from now on is taken back together. Flush first."""
        with self._lock:
            self._writer.begin(self._turn(program=program, cause=cause, session=session, prompt=prompt))
            if cause != "exec":  # that is stored once it has changed something
                self._store()

    def _conflict(self, path: str, copy: str, repository: str | None = None) -> None:
        conflict = Conflict(time.time(), path, copy, repository)
        self._conflicts = [*self._conflicts[1 - _MAX_LISTED :], conflict]
        self._on_conflict(conflict)

    def _ref_conflict(self, repository: str, name: str, copy: str) -> None:
        self._engine.repositories.host_refs.pop(repository, None)
        self._conflict(name, copy, repository)

    def step(self) -> None:
        with self._lock:
            self._check_project()
            if self._engine.is_dirty:
                self._engine.step()
                self._store(armed=True)
            self._save_in_background()

    def settle(
        self, save: bool = False, at_rest: bool = False, survey: bool = False, rescan: bool = False
    ) -> None:
        """Carry over all that has changed so far. `survey` also looks for work in the guest's worktrees."""
        with self._lock:
            self._check_project()
            if rescan:
                self._engine.guest.rescan()
            for _ in range(_MAX_ROUNDS):
                if not self._engine.step(flush=True):
                    break
            if survey or at_rest:
                with contextlib.suppress(GitError):
                    self._worktrees = self._engine.guest.git("worktrees_with_work", list[str])[:_MAX_LISTED]
            is_saved = (save or at_rest) and self._save()
            done = {"crashed": False, "starts_over": False} if is_saved else {}
            self._store(armed=not (is_saved and at_rest), **done)

    def synced_versions(self) -> dict[str, str]:
        """By relative path: what both sides have, and the host does not now keep to itself."""
        if self.idle_time() == 0:
            self.settle()
        with self._lock:
            host = self._engine.host
            own = {path for path, version in host.reported.items() if versions.is_own(version)}
            return {path: version for path, version in host.base.items() if path not in own}

    def unsynced_paths(self) -> list[str]:
        """Absolute paths. A folder stands for all that is in it. Git's own folders are among them."""
        if self.idle_time() == 0:
            self.settle()
        with self._lock:
            reported, own = self._engine.host.reported, (versions.IGNORED, versions.IGNORED_FOLDER)
            found = [path for path, version in reported.items() if version in own]
            found += [os.path.join(each, ".git") for each in self._engine.host.places.repositories]
        common = Workspace.of(self._sandbox).common_dir
        return [os.path.join(self._sandbox.project, each) for each in (*found, *filter(None, [common]))]

    def _check_project(self) -> None:
        """A project that was moved, replaced or unmounted must not pass for one whose files were deleted."""
        found = support.identity_at(self._sandbox.project, self._had_repository)
        if found != self._identity and not support.is_same(self._sandbox, self._identity, found):
            raise support.replaced(self._sandbox)
        self._identity = found

    def _save_in_background(self) -> None:
        """Takes one step. Flushing a disk can take seconds, and an edit must not wait for that."""
        engine = self._engine
        if self._flusher and not self._flusher.is_alive():
            self._flusher = None
            engine.guest.commit()
        elif not self._flusher and engine.unsaved and time.monotonic() > self._saved + SAVE_PERIOD:
            engine.unsaved, self._unconfirmed, self._saved = False, True, time.monotonic()
            engine.guest.draft()
            self._recent.age()
            self._flusher = threading.Thread(target=self._flush, args=[self._cached()])
            self._flusher.start()

    def _join_flusher(self) -> None:
        if self._flusher:
            self._flusher.join()
        self._flusher = None

    def _cached(self) -> dict[str, object]:
        host = self._engine.host
        return {
            "format": _CACHE_FORMAT,
            "known": dict(host.folder.known),
            "identities": dict(host.identities),
        }

    def _flush(self, cached: Mapping[str, object]) -> None:
        """The host's files go to disk first. The guest must never count on what a power cut can take back."""
        self._engine.host.folder.flush()
        with contextlib.suppress(OSError):
            write_atomic(self._cache, json.dumps(cached).encode())

    def _save(self) -> bool:
        engine, self._saved = self._engine, time.monotonic()
        self._join_flusher()
        if engine.unsaved or self._unconfirmed:
            self._flush(self._cached())
            engine.unsaved, self._unconfirmed = not engine.guest.save(), False
        if not engine.unsaved:
            self._recent.clear()
        return not engine.unsaved

    def _waiting(self) -> list[tuple[str, str, bool]]:
        """Each path or ref, why it differs, and whether the guest has the only copy."""
        found = [(path, each.why, each.unsaved) for path, each in self._engine.files.waiting.items()]
        for place, refs in self._engine.repositories.waiting.items():
            for name, each in refs.items():
                # HEAD waits with its branch, which says the same.
                is_said = name == HEAD and any(
                    key != HEAD and other.why == each.why for key, other in refs.items()
                )
                what = "git's HEAD and index" if name == HEAD else name
                found.append(
                    (what + (f" in {place}" if place else ""), "" if is_said else each.why, each.unsaved)
                )
        return found

    def _open_conflicts(self) -> list[Conflict]:
        refs = self._engine.repositories.host_refs
        return [
            each
            for each in self._conflicts
            if each.is_open(self._sandbox.project)
            and (each.repository is None or each.copy in refs.get(each.repository, [each.copy]))
        ]

    def _ignored(self) -> dict[str, float]:
        engine = self._engine
        if self._ignored_before is not None and engine.ignored:  # the first report has the old ones too
            earlier = {path.rstrip("/"): when for path, when in self._ignored_before.items()}
            engine.ignored = {path: earlier.get(path, 0) for path in engine.ignored}
        self._ignored_before = None
        named = (
            (path + "/" * (engine.guest.version(path) == versions.IGNORED_FOLDER), when)
            for path, when in reversed(engine.ignored.items())
            if when
            and versions.is_own(engine.guest.version(path))
            and os.path.basename(path) not in self._own_names
        )
        return dict(itertools.islice(named, _MAX_LISTED))

    def _store(self, **more: object) -> None:
        waiting, turn = self._waiting(), self._writer.turn
        self._conflicts = self._open_conflicts()
        values = self._stored | more
        values |= {
            "problem": None,
            "identity": self._identity,
            "waiting": dict(itertools.islice(((path, why) for path, why, _ in waiting if why), _MAX_LISTED)),
            "unsaved": [path for path, _, is_unsaved in waiting if is_unsaved][:_MAX_LISTED],
            "worktrees": self._worktrees,
            "conflicts": self._conflicts,
            "held": list(self._held.changes.values()),
            "ignored": self._ignored(),
        }
        if turn.number or turn.cause != "exec":
            values["turn"] = msgspec.to_builtins(turn)
        if values != self._stored:
            with contextlib.suppress(OSError), SyncState.editing(self._sandbox) as state:
                for key, value in values.items():
                    setattr(state, key, value)
                self._stored = values

    def close(self) -> None:
        """Waits for a call in another thread. Shut the socket down first, so that it ends."""
        with self._lock:
            self._join_flusher()
            self._closing.close()
