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

from sbx.base.files import write_atomic
from sbx.config.settings import FileSettings
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.tree import nofollow, versions
from sbx.tree.git_values import HEAD, GitError
from sbx.tree.replica import Replica, rebase
from sbx.tree.versions import IGNORED, IGNORED_FOLDER, HeldError
from sbx.tree.wire import MAX_PATHS, Wire, WireError
from sbx.tree.writing import Folder
from sbx.workspace import discovery, identity, mounts, secret_files
from sbx.workspace.journal import Journal, Turn
from sbx.workspace.record import Workspace
from sbx.workspace.scan import Inotify
from sbx.workspace.sync import project_paths, support
from sbx.workspace.sync.files import FileSync, bare_repository_test
from sbx.workspace.sync.git_pair import Objects, Tools
from sbx.workspace.sync.record import Conflict, HeldChange, HeldChanges, RecentAgreements, SyncState
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.sync.repositories import Repositories
from sbx.workspace.treatment import Treatment
from sbx.workspace.writer import Writer

# Seconds between tries of what could not cross. The pause doubles while the same paths wait.
_RETRY, _MAX_PAUSE = 1, 16
# The guest's git does not see these unless it tracks them.
_UNSEEN = (Treatment.IGNORED, Treatment.SECRET, Treatment.INSTRUCTIONS)
# What a move of the guest's may do to a synced path. Anything else is judged file by file.
_MOVABLE = (Treatment.SHARED, *_UNSEEN)


class Engine:
    """Runs the rounds of a sync. Each has folders that were moved, then the working files, then git."""

    def __init__(
        self, files: FileSync, repositories: Repositories, recent: RecentAgreements, after_crash: bool
    ) -> None:
        """After a crash of the guest, what looks like its edit or deletion may be a write that it lost."""
        self.files, self.repositories, self._doubting = files, repositories, after_crash
        self.host, self.guest, self.paths, self._writer = files.host, files.guest, files.paths, files.writer
        self._recent, self.host.on_agreed = recent, recent.note
        # Whether something has been agreed that the guest has yet to store.
        self.unsaved = False
        # Paths that were known to differ before the crash, such as a database that was in use.
        self.undoubted: set[str] = set()
        # When each of the guest's ignored files and folders was first reported.
        self.ignored: dict[str, float] = {}
        self._retried, self._pause, self._passing = 0.0, _RETRY, set[str]()
        # The tracked paths that the guest has been told of.
        self._told: set[str] = set()

    @property
    def next_due(self) -> float | None:
        """When there is work even without news, by the monotonic clock."""
        if self.files.has_more or self.repositories.has_more:
            return 0
        times = (self.repositories.next_due, self._retried + self._pause if self._passing else None)
        return min((each for each in times if each is not None), default=None)

    @property
    def is_dirty(self) -> bool:
        due = self.next_due
        return self.host.is_dirty or self.guest.is_dirty or (due is not None and due <= time.monotonic())

    def step(self, flush: bool = False) -> bool:
        """With `flush`, nothing is put off. Returns whether this round has made work for another."""
        files, repositories, paths = self.files, self.repositories, self.paths
        files.moved = files.has_more = repositories.moved = repositories.has_more = False
        self._writer.notice_undo()
        paths.refresh()
        readings = repositories.read(flush)
        moves = self.host.moves(), self.guest.moves()
        for new, old in moves[0].items():
            self._follow_host(old, new)
        for new, old in () if self._doubting else moves[1].items():
            self._follow_guest(old, new)
        if any(moves):  # a repository may be somewhere else now
            self.host.changed_repositories.update(readings)
            readings = {path: each for path, each in readings.items() if not path}
        again, reconsidered = self._to_retry(flush), self._apply_new_facts()
        ours = self.host.changes(again)
        wanted, files.wanted = files.wanted, set()
        wanted.update(path for path in again if _is_unclear(self.guest.version(path)))
        theirs = self.guest.changes(wanted)
        self._note_reports(theirs)
        paths.refresh()
        paths.find_filtered([*ours, *theirs])
        paths.is_first = False
        touched = {*ours, *theirs, *again, *reconsidered, *filter(paths.is_filtered, paths.changed)}
        touched |= paths.withheld
        paths.withheld = set()
        files.run(touched)
        if (passing := {path for path, each in files.waiting.items() if each.passing}) - self._passing:
            self._pause = _RETRY
        self._passing = passing
        self._note_unsent()
        repositories.run(readings, flush)
        paths.refresh()
        paths.save()
        self._recent.write()
        self._tell_tracked(touched | paths.changed)
        if len(self.host.base) + len(files.waiting) > MAX_PATHS:
            raise WireError(f"it has more than {MAX_PATHS:,} files and folders")
        self.unsaved |= files.moved or repositories.moved
        has_rules = any(os.path.basename(path) == ".gitignore" for path in touched)
        files.has_more |= bool(paths.changed or paths.changed_trees) or (has_rules and files.moved)
        return files.has_more or repositories.has_more

    def _to_retry(self, flush: bool) -> set[str]:
        is_due = flush or time.monotonic() >= self._retried + self._pause
        is_everything, self.host.has_new_rules = flush or self.host.has_new_rules, False
        if is_due:
            self._retried, self._pause = time.monotonic(), min(self._pause * (1 if flush else 2), _MAX_PAUSE)
        waiting = self.files.waiting.items()
        return {
            path
            for path, each in waiting
            if (is_due and each.passing) or (is_everything and (each.why or each.unsaved))
        }

    def _apply_new_facts(self) -> set[str]:
        """Returns the paths to decide on again, though neither side may report them."""
        paths, host = self.paths, self.host
        changed, trees, paths.changed, paths.changed_trees = paths.changed, paths.changed_trees, set(), set()
        closed = (path for path in changed if host.reported.get(path) == IGNORED_FOLDER)
        host.look_again(
            (path for path in changed if path not in host.base or path not in paths or path in host.reported),
            [*trees, *closed],
        )
        if changed:
            host.places.forget()
        known = (self.files.waiting, self.guest.reported)
        return {path for path in changed if paths.is_filtered(path) or any(path in each for each in known)}

    def _note_reports(self, theirs: dict[str, str]) -> None:
        if self._doubting:
            self._doubting, self.files.doubted = False, set(theirs) - self.undoubted
            had = {path: each for path, each in theirs.items() if self._recent.had(path, each)}
            self.files.agree_again(had)
        for path, version in theirs.items():
            if version in (IGNORED, IGNORED_FOLDER):
                self.ignored.setdefault(path, time.time())
            else:
                self.ignored.pop(path, None)

    def _note_unsent(self) -> None:
        host, paths = self.host, self.paths
        new = (path for path in self.files.waiting if path not in host.base and path in paths)
        unsent = sorted(path for path in new if _is_unclear(host.reported.get(path, "")))
        if unsent != paths.unsent:
            paths.unsent, self.files.has_more = unsent, True
            host.changed_repositories.update(host.places.repositories)

    def _tell_tracked(self, candidates: set[str]) -> None:
        """The guest passes over what its rules ignore. It learns the exceptions here, not from its index."""
        paths, changes = self.paths, {}
        for path in candidates:
            if path in self._told and path not in paths:
                changes[path] = False
            elif path not in self._told and path not in self.host.base and path in paths:
                changes |= {path: True} if paths.if_untracked(path) in _UNSEEN else {}
        self._told ^= changes.keys()
        self.guest.track(changes)
        self.files.has_more |= bool(changes)

    def _is_move(self, old: str, new: str) -> bool:
        base = self.host.base
        is_nested = nofollow.is_within(new, [old]) or nofollow.is_within(old, [new])
        is_free = not (new in base or is_nested or versions.in_git_dir(new))
        return versions.is_folder(base.get(old, "")) and is_free

    def _follow_host(self, old: str, new: str) -> None:
        if self._is_move(old, new):
            project_paths.pin_moved(self.paths, old, new, now_at=new)
            if versions.is_folder(version := self.guest.version(old)) and self.guest.move(old, new, version):
                self._moved(old, new)

    def _follow_guest(self, old: str, new: str) -> None:
        if not (self._is_move(old, new) and self._may_move(old, new)):
            return
        missing = [each for each in nofollow.parents(new) if not self.host.folder.stat(each)]
        try:
            project_paths.pin_moved(self.paths, old, new, now_at=old)
            self._writer.move_folder(old, new)
        except (HeldError, OSError):
            return
        self.guest.move(old, new, None)
        # The move made these. As agreed, they take the guest's permissions in this round.
        made = {each: self.host.version(each) for each in missing}
        for side in (self.host, self.guest):
            side.agree({each: version for each, version in made.items() if versions.is_folder(version)})
        self._moved(old, new)

    def _may_move(self, old: str, new: str) -> bool:
        paths, is_in_bare, prefix = self.paths, bare_repository_test(self.host.folder), f"{old}/"
        if any(
            paths.treatment(each, True) != Treatment.SHARED or paths.is_fixed(each) or is_in_bare(each)
            for each in (old, new)
        ):
            return False
        # A repository's settings mean the same wherever it is.
        repositories = {each for each in paths.places.repositories if nofollow.is_within(each, [old])}
        inner = [(path, version) for path, version in self.host.base.items() if path.startswith(prefix)]
        paths.find_filtered([new + path[len(old) :] for path, _ in inner])
        for path, version in inner:
            is_folder, is_link = versions.is_folder(version), versions.is_link(version)
            both = path, new + path[len(old) :]
            how = {paths.treatment(each, is_folder, is_link=is_link) for each in both}
            how -= {Treatment.GUARDED} if nofollow.is_within(path, repositories) else set()
            if not how.issubset(_MOVABLE) or (path.endswith("/HEAD") and is_in_bare(path)):
                return False
        is_doubted = any(path.startswith(prefix) for path in self.files.doubted)
        return not (project_paths.move_exposes(paths, old, new) or is_doubted)

    def _moved(self, old: str, new: str) -> None:
        self.host.moved(old, new)
        rebase(old, new, self.repositories.stored, self.files.waiting, self.ignored)
        self.files.moved = True


def _is_unclear(version: str) -> bool:
    return versions.is_held(version) and not versions.is_own(version)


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
        self._saver: threading.Thread | None = None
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
            self._held.on_new = self.on_held
            self._engine = self._connect(folder, settings, after_crash, state)
            self._engine.files.is_inherited = bool(state.inherits_from and not state.identity)
            self._engine.undoubted = set(state.unsaved)
            self._engine.files.copies.on_new = self._conflict
            self._engine.files.wanted.update(self._held.changes)
            self._engine.unsaved = state.starts_over
            self._conflicts, self._worktrees = state.conflicts, state.worktrees
            self._ignored_before: dict[str, float] | None = state.ignored
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (cache := json.loads(self._cache.read_bytes()))["format"] == _CACHE_FORMAT:
                    folder.known, self._engine.host.identities = cache["known"], cache["identities"]

    def _connect(self, folder: Folder, settings: FileSettings, after_crash: bool, state: SyncState) -> Engine:
        sandbox, ignore, keeps_base = self._sandbox, identity.global_ignore(), not state.starts_over
        self._own_names, included = own_names(sandbox), project_paths.included(sandbox, settings)
        shown = [f"!{secret_files.normal_glob(each, sandbox.project)}" for each in settings.show]
        hidden = secret_files.SecretFilter(sandbox.project, sandbox.hide).globs
        in_guest = "\n".join([*secret_files.IGNORE_RULES, *shown, *hidden, ignore])
        scope = {"tag": sandbox.id[:8], "max_size": folder.max_size, "keeps_base": keeps_base}
        scope |= {"own_names": self._own_names, "ignore": in_guest, "include": included.rules}
        scope |= {"after_crash": after_crash, "inherits_from": state.inherits_from}
        guest = RemoteReplica(self._wire, folder, scope)
        paths = project_paths.ProjectPaths(sandbox, settings, folder, guest.base, self._own_names, ignore)
        host = Replica(folder, guest.base, self.watches, paths.places, paths.sees)
        host.on_listing = lambda path, names: mounts.require_case_sensitive(f"{folder.top}/{path}", names)
        objects, task = Objects(guest, self._writer, sandbox.folder), sandbox.task
        # A check runs the agent's code after the commit was chosen, and must not move the task's branch.
        is_read_only = sandbox.git == "ro" or bool(task and task.is_check)
        tools = Tools(
            guest,
            objects,
            paths,
            self._writer,
            in_guest,
            is_read_only,
            self._conflict,
            task.name if task else None,
        )
        files = FileSync(host, guest, paths, self._writer, self._held)
        recent = self._recent = RecentAgreements(sandbox.folder, after_crash and keeps_base)
        return Engine(files, Repositories(host, tools, recent, after_crash), recent, after_crash)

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
        if repository is not None:
            self._engine.repositories.host_refs.pop(repository, None)
        conflict = Conflict(time.time(), path, copy, repository)
        self._conflicts = [*self._conflicts[1 - _MAX_LISTED :], conflict]
        self._on_conflict(conflict)

    def step(self) -> None:
        with self._lock:
            self._check_project()
            if self._engine.is_dirty:
                self._engine.step()
                self._store(armed=True)
            self._save_in_background()

    def flush(
        self, save: bool = False, at_rest: bool = False, survey: bool = False, rescan: bool = False
    ) -> None:
        """Carry over all that has changed so far. `survey` also looks for work in the guest's worktrees."""
        with self._lock:
            self._check_project()
            if rescan:
                self._engine.guest.tell("rescan")
            for _ in range(_MAX_ROUNDS):
                if not self._engine.step(flush=True):
                    break
            self._engine.files.is_inherited = False
            if survey or at_rest:
                with contextlib.suppress(GitError):
                    self._worktrees = self._engine.guest.git("worktrees_with_work", list[str])[:_MAX_LISTED]
            is_saved = (save or at_rest) and self._save()
            done = {"crashed": False, "starts_over": False} if is_saved else {}
            self._store(armed=not (is_saved and at_rest), **done)

    def synced_versions(self) -> dict[str, str]:
        """By relative path: what both sides have, and the host does not now keep to itself."""
        if self.idle_time() == 0:
            self.flush()
        with self._lock:
            host = self._engine.host
            own = {path for path, version in host.reported.items() if versions.is_own(version)}
            return {path: version for path, version in host.base.items() if path not in own}

    def unsynced_paths(self) -> list[str]:
        """Absolute paths. A folder stands for all that is in it. Git's own folders are among them."""
        if self.idle_time() == 0:
            self.flush()
        with self._lock:
            reported, own = self._engine.host.reported, (IGNORED, IGNORED_FOLDER)
            found = [path for path, version in reported.items() if version in own]
            found += [os.path.join(each, ".git") for each in self._engine.host.places.repositories]
        common = Workspace.of(self._sandbox).common_dir
        return [os.path.join(self._sandbox.project, each) for each in (*found, *filter(None, [common]))]

    def _check_project(self) -> None:
        """A project that was moved, replaced or unmounted must not pass for one whose files were deleted."""
        found = discovery.identity_at(self._sandbox.project, self._had_repository)
        if found != self._identity and not discovery.is_same(self._sandbox, self._identity, found):
            raise support.replaced(self._sandbox)
        self._identity = found

    def _save_in_background(self) -> None:
        """Takes one step. Flushing a disk can take seconds, and an edit must not wait for that."""
        engine = self._engine
        if self._saver and not self._saver.is_alive():
            self._saver = None
            engine.guest.tell("commit")
        elif not self._saver and engine.unsaved and time.monotonic() > self._saved + SAVE_PERIOD:
            engine.unsaved, self._unconfirmed, self._saved = False, True, time.monotonic()
            engine.guest.tell("draft")  # what it saves counts only after "commit"
            self._recent.age()
            self._saver = threading.Thread(target=self._write_to_disk, args=[self._cached()])
            self._saver.start()

    def _join_saver(self) -> None:
        if self._saver:
            self._saver.join()
        self._saver = None

    def _cached(self) -> dict[str, object]:
        known, identities = self._engine.host.folder.known, self._engine.host.identities
        return {"format": _CACHE_FORMAT, "known": dict(known), "identities": dict(identities)}

    def _write_to_disk(self, cached: Mapping[str, object]) -> None:
        """The host's files go to disk first. The guest must never count on what a power cut can take back."""
        self._engine.host.folder.flush()
        with contextlib.suppress(OSError):
            write_atomic(self._cache, json.dumps(cached).encode())

    def _save(self) -> bool:
        engine, self._saved = self._engine, time.monotonic()
        self._join_saver()
        if engine.unsaved or self._unconfirmed:
            self._write_to_disk(self._cached())
            engine.unsaved, self._unconfirmed = not engine.guest.save(), False
        if not engine.unsaved:
            self._recent.clear()
        return not engine.unsaved

    def _waiting(self) -> list[tuple[str, str, bool]]:
        """Each path or ref, why it differs, and whether the guest has the only copy."""
        found = [(path, each.why, each.unsaved) for path, each in self._engine.files.waiting.items()]
        for place, refs in self._engine.repositories.waiting.items():
            where = f" in {place}" if place else ""
            for name, each in refs.items():
                # HEAD waits with its branch, which says the same.
                is_said = name == HEAD and each.why in (refs[other].why for other in refs if other != HEAD)
                what = "git's HEAD and index" if name == HEAD else name
                found.append((what + where, "" if is_said else each.why, each.unsaved))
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
            (f"{path}/" if engine.guest.version(path) == IGNORED_FOLDER else path, when)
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
            self._join_saver()
            self._closing.close()
