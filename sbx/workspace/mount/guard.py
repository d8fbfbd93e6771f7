"""Guarding a sandbox's shared folders while its VM runs.

One thread only reads events and masks files, because a new secret is readable until it has done so. A second
thread does the slow work: walking folders, running git and quarantining files.
"""

import contextlib
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, cast

import msgspec

from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.base.text import one_line
from sbx.config.settings import FileSettings
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.tree import nofollow
from sbx.tree.inotify import FileEvent
from sbx.workspace import git, mounts, quarantine, scan
from sbx.workspace.mount.git_guard import GitGuard
from sbx.workspace.mount.share import JailMasks, PathMasks
from sbx.workspace.record import (
    Finding,
    GuardState,
    JailGuardState,
    Workspace,
    as_mounted,
    reached_folders,
    shared_folders,
)
from sbx.workspace.secret_files import SecretFilter, named_like_a_secret, plainly_public
from sbx.workspace.treatment import Facts, treatment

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
    """Edits in the shared folders, gathered for the guest.

    The guest triggers its file watchers by setting a file's time to its current value. The host sees that as
    another edit, so each file's last reported state is kept to break the loop.
    """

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
            quiet = [path for path, when in self._edited.items() if when + QUIET <= time.monotonic()]
            for path in quiet:
                del self._edited[path]
        edited = []
        for path in quiet:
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


def _is_blob(content: bytes, blob: str) -> bool:
    stored = b"blob %d\0%s" % (len(content), content)
    return hashlib.new("sha1" if len(blob) == 40 else "sha256", stored).hexdigest() == blob


class Hider:
    """Keeps secret files hidden in the share.

    A guest must not be able to unhide one, and it can write git's index. So a file counts as tracked only if
    it was tracked when the sandbox was made, or if the index has its exact content, which the guest then
    knows already.
    """

    def __init__(
        self, masks: PathMasks, roots: Sequence[str], secret_filter: SecretFilter, tracked: Collection[str]
    ) -> None:
        self._masks = masks
        self._roots = roots
        self._filter = secret_filter
        self._tracked = tracked
        self._lock = threading.Lock()
        # For each secret path, the path that is masked: itself, or its target if it is a link.
        self._masked: dict[str, str] = {}

    def paths(self) -> list[str]:
        with self._lock:
            return sorted(set(self._masked.values()))

    def _relative(self, path: str) -> list[str]:
        return [inside for root in self._roots if (inside := nofollow.below(path, root))]

    def _by_glob(self, path: str, is_folder: bool) -> bool:
        return any(self._filter.hidden_by_glob(inside, is_folder) for inside in self._relative(path))

    def wants(self, path: str, is_folder: bool) -> bool:
        is_secret = not is_folder and any(map(self._filter.secret_unless_tracked, self._relative(path)))
        facts = Facts(hidden=self._by_glob(path, is_folder), secret=is_secret, tracked=path in self._tracked)
        return not treatment(facts).reaches_guest

    def knows(self, path: str) -> bool:
        return path in self._masked

    def hide(self, paths: Iterable[str]) -> bool:
        """Returns whether any was readable until now. `reconsider` unhides those that prove harmless."""
        with self._lock:
            found = {}
            for path in paths:
                if not os.path.islink(path):
                    found[path] = path
                elif self._relative(target := os.path.realpath(path)) and (
                    os.path.isfile(target) or self._by_glob(path, os.path.isdir(target))
                ):
                    found[path] = target
            unmasked = self._masks.hide(found.values())
            self._masks.pin(path for path, target in found.items() if path != target)
            self._masked |= found
            return bool(unmasked)

    def harmless(self, paths: Iterable[str], places: Collection[str]) -> set[str]:
        """The paths that need not be hidden. `places` are the repositories whose index counts."""
        asked = {path: os.path.realpath(path) for path in paths if not self._by_glob(path, False)}
        indexed, found = git.blobs(places, asked.values()), set()
        for path, actual in asked.items():
            content = nofollow.read(actual)
            in_git = content and actual in indexed and _is_blob(content, indexed[actual])
            if in_git or plainly_public(os.path.basename(path), content):
                found.add(path)
        return found

    def reconsider(self, places: Collection[str]) -> bool:
        """Unhide the files that are harmless now. Returns whether there were any."""
        with self._lock:
            self._masked = {path: at for path, at in self._masked.items() if os.path.lexists(at)}
            before = {path: scan.version(path) for path in self._masked}
        harmless = self.harmless(before, places)
        with self._lock:
            freed = {self._masked.pop(path) for path in harmless if scan.version(path) == before[path]}
            self._masks.show(freed - set(self._masked.values()))
        return bool(freed)


log = logging.getLogger(__name__)

_SWEEP_EVERY = 30
_MAX_FINDINGS = 200
_MAX_NEW_FOLDERS = 500
_GIT_NAMES = frozenset((".git", *quarantine.GIT_DIR_NAMES))
# Where a package manager would make each of these folders, besides at the top.
_BESIDE = {"node_modules": "package.json", ".venv": "pyproject.toml", "target": "Cargo.toml"}


class ShareGuard:
    """The callbacks are called from its threads."""

    def __init__(
        self,
        sandbox: SandboxRecord,
        settings: FileSettings,
        server: Process | None = None,
        for_jails: bool = False,
    ) -> None:
        """With `for_jails` there is no share, and the guest reaches the folders through MCP servers."""
        self._sandbox, self._settings, self._server = sandbox, settings, server
        self.on_finding: Callable[[Finding], object] = lambda finding: None
        self.on_changes: Callable[[], object] = lambda: None
        self.on_masks: Callable[[], object] = lambda: None
        self.on_failure: Callable[[], object] = lambda: None
        booted = Booted(settings={"guest_only": []}) if for_jails else Booted.of(sandbox)
        self._dependencies = frozenset(booted.dependencies)
        self.guest_only = set(self._dependencies)
        self._state, self._saved = (JailGuardState if for_jails else GuardState).of(sandbox), b""
        record, folders = Workspace.of(sandbox), shared_folders(sandbox)
        trees = [each for each in folders if os.path.isdir(each.host) and each.host != record.common_dir]
        self._roots = [each.host for each in trees]
        self.changes = Changes(self._roots)
        self._own: dict[str, str] = {}
        for root in (each.host for each in trees if not each.read_only):
            if root == sandbox.project and sandbox.workspace == "mount":
                self._own.update((root, each.git_dir) for each in record.repositories[:1])
            elif os.path.isdir(f"{root}/.git") and not os.path.islink(f"{root}/.git"):
                self._own[root] = f"{root}/.git"
        names = cast(list[str], booted.settings.get("guest_only", settings.guest_only))
        self._local_names = frozenset(names if sandbox.workspace == "mount" else ())
        secret_filter = SecretFilter(sandbox.project, sandbox.hide, settings.show)
        named = {step for glob in secret_filter.globs for step in glob.split("/")}
        self._skipped = (scan.DEPENDENCIES - named) | self._local_names
        self._masks = JailMasks() if for_jails else PathMasks(server, folders)
        tracked = {f"{sandbox.project}/{path}" for path in record.tracked_secrets}
        self.hider = Hider(self._masks, self._roots, secret_filter, tracked)
        writable = [each.host for each in folders if not each.read_only]
        # A read-only mount of a part of the project would otherwise be writable through the project.
        self._read_only = {each.host for each in folders if each.read_only}.difference(writable)
        whole = sandbox.project if sandbox.git == "ro" else None
        self.git = GitGuard(self._masks, writable, self._own, whole, self._state, self._report)
        self._watch: scan.Inotify | None = None
        self._ignored: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._working, self._queueing = threading.Lock(), threading.Lock()
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._new_folders: set[str] = set()
        self._new_places: set[str] = set()

    def start(self, adopting: bool = False) -> None:
        """Mask secrets and protect git's files, now and until `close`."""
        self._watch = scan.Inotify()
        # Listen first, so that no change is missed between the first scan and the first event.
        self._start(self._listen)
        with self._working:
            for root in self._roots:
                self.scan_folder(root, first=not adopting)
            if adopting:
                self.git.protect(guest_ran=True)
            if self._state.armed:
                self._audit(at_rest=not adopting)
            if not adopting:
                self._state.known.clear()
                self._state.exposed.clear()
                self.git.protect()
                self._audit(trusting=True, at_rest=True)
            self._keep_local_folders()
            self._state.armed = True
            self._save()
        self._start(self._work)

    @property
    def short_of_watches(self) -> bool:
        return bool(self._watch and self._watch.exhausted)

    def sweep(self, at_rest: bool = False) -> None:
        with self._working:
            for root in self._roots:
                self.scan_folder(root)
            self._audit(at_rest=at_rest)
            self._save()

    def flush(self) -> None:
        """Process every event up to now. Returns at once if there are none."""
        deadline = time.monotonic() + 3
        # Twice, because a scan in progress may add watches, which may have events of their own.
        for _ in range(2):
            while (watch := self._watch) and watch.behind and time.monotonic() < deadline:
                time.sleep(0.002)
            self._catch_up()

    def close(self) -> None:
        """Call it once the guest has stopped.

        Makes a last check, and removes sbx's mount points from the project.
        """
        with self._queueing:
            self._closing.set()
            self._wanted.set()
        if self._watch:
            self._watch.interrupt()
        for thread in self._threads:
            thread.join()
        if self._watch:
            self._watch.close()
            self._watch = None
        try:
            if self._state.armed:
                self.sweep(at_rest=True)
                if self.git.undecided:
                    time.sleep(0.3)
                    self._audit(at_rest=True)
                for folder in self._state.mount_points:
                    nofollow.remove_if_empty(os.fsdecode(folder))
                self._state = type(self._state)(findings=self._state.findings)
                self._save()
        finally:
            self._masks.close()

    def scan_folder(self, top: str, first: bool = False) -> None:
        """Hide what is secret below `top`, note its repositories, and watch its folders."""
        began, folders, secrets = time.time(), [], []
        for folder, entries in scan.walk(top, self._skipped):
            if entries is None or not os.access(folder, os.X_OK):
                # It may hold secrets, and the guest could give it back its permissions.
                if first and folder not in self._roots:
                    secrets.append(folder)
                elif not self.hider.knows(folder) and nofollow.allow_owner(folder):
                    self.scan_folder(folder)
                continue
            if first:
                mounts.require_case_sensitive(folder, [entry.name for entry in entries])
            folders.append(folder)
            secrets += self._inspect(folder, entries)
        if fresh := [path for path in secrets if not self.hider.knows(path)]:
            harmless = self.hider.harmless(fresh, self.git.places)
            secrets = [path for path in secrets if path not in harmless]
        self._hide(secrets)
        if self._watch:
            self._watch_folders(self._watch, folders, began)

    def _inspect(self, folder: str, entries: scan.Entries) -> list[str]:
        names = {entry.name for entry in entries}
        if ".git" in names or quarantine.is_git_dir(names):
            self.git.places.add(folder)
        if nofollow.below(folder, self._sandbox.project) is not None:
            for name in self._local_names:
                if name in names or _BESIDE.get(name) in names or folder == self._sandbox.project:
                    self.guest_only.add(f"{folder}/{name}")
        asked = (each for each in entries if self._sandbox.hide or named_like_a_secret(each.name))
        secrets = {entry.path for entry in asked if self.hider.wants(entry.path, scan.is_folder(entry))}
        if secrets:
            entries[:] = [entry for entry in entries if entry.path not in secrets]
        return list(secrets)

    def _watch_folders(self, watch: scan.Inotify, folders: list[str], since: float) -> None:
        """Only the top of an ignored tree is watched. The periodic sweep covers the rest."""
        ignored = self._ignored_among(folders)
        tops = {folder for folder in ignored if os.path.dirname(folder) not in ignored}
        self._ignored = (self._ignored - set(folders)) | tops
        for folder in folders:
            if (folder in tops or folder not in ignored) and watch.add(folder):
                with contextlib.suppress(OSError):
                    if os.stat(folder).st_ctime > since - 0.02:
                        self._queue(folders={folder})

    def _ignored_among(self, folders: list[str]) -> set[str]:
        ignored: set[str] = set()
        for root, git_dir in self._own.items():
            if asked := [inside for folder in folders if (inside := nofollow.below(folder, root))]:
                with contextlib.suppress(SbxError, OSError):
                    ignored.update(f"{root}/{path}" for path in git.Git(git_dir, root).ignored(asked))
        return ignored

    def _hide(self, paths: list[str]) -> None:
        if paths and self.hider.hide(paths):
            self.on_masks()

    def _audit(self, *, trusting: bool = False, at_rest: bool = False) -> None:
        self.git.audit(trusting=trusting, at_rest=at_rest)
        # A folder may have changed between its scan and its new watch, so scan again.
        if self._watch and sum(map(self._watch.add, self.git.folders | self.git.places)):
            self._wanted.set()
        if self.hider.reconsider(self.git.places):
            self.on_masks()

    def _keep_local_folders(self) -> None:
        wanted = self.guest_only | self._dependencies
        self.guest_only = {path for path in wanted if os.path.isdir(os.path.dirname(path))}
        for path in self.guest_only:
            if not os.path.lexists(path):
                self._state.mount_points.add(os.fsencode(path))
                self._save()
                with contextlib.suppress(OSError):
                    nofollow.make_folder(path)
        self.guest_only = {
            path for path in self.guest_only if os.path.isdir(path) and os.path.realpath(path) == path
        }
        self._masks.protect(self._read_only)
        if self._masks.hide(self.guest_only):
            self.on_masks()

    def _report(self, path: str, what: str) -> None:
        finding = Finding(time.time(), one_line(path), one_line(what))
        if all((each.path, each.what) != (finding.path, finding.what) for each in self._state.findings[-20:]):
            self._state.findings = [*self._state.findings[1 - _MAX_FINDINGS :], finding]
            self.on_finding(finding)

    def _save(self) -> None:
        if (encoded := msgspec.json.encode(self._state)) != self._saved:
            self._state.store(self._sandbox)
            self._saved = encoded

    def _start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception:
                # An unguarded share is worse than none. Without its file server the VM is stopped.
                log.exception("the guard of the shared folders failed")
                if self._server:
                    self._server.end()
                self.on_failure()

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def _queue(self, folders: set[str], places: frozenset[str] = frozenset()) -> None:
        with self._queueing:
            self._new_folders |= folders
            self._new_places |= places
            if len(self._new_folders) + len(self._new_places) > _MAX_NEW_FOLDERS:
                self._new_folders, self._new_places = set(self._roots), set()
        self._wanted.set()

    def _listen(self) -> None:
        assert self._watch
        while (events := self._watch.read()) is not None:
            files = [
                event
                for event in events
                if event.path and "/.git/" not in scan.from_root(event.path, self._roots)
            ]
            present = {(event.path, event.is_folder) for event in files if not event.vanished}
            secrets = [path for path, is_folder in present if self.hider.wants(path, is_folder)]
            self._hide(secrets)
            if self.git.handle_events(events):
                self.on_masks()
            self._pass_on(events, bool(secrets))

    def _pass_on(self, events: list[FileEvent], due: bool) -> None:
        folders, places, shown = set(), set(), []
        for event in events:
            parent, name = os.path.split(event.path)
            if event.overflowed:
                folders.update(self._roots)
            elif event.appeared and name in _GIT_NAMES and parent not in self.git.folders:
                places.add(parent)
            due |= name in self._local_names or event.path in self._dependencies
            due |= parent in self.git.folders or self.git.concerns(event.path)
            if event.path and parent not in self._ignored:
                shown.append(event)
                is_new = event.is_folder and event.appeared and name not in self._skipped and name != ".git"
                if is_new and parent not in self.git.folders:
                    folders.add(event.path)
        if due or folders or places:
            self._queue(folders, frozenset(places))
        if shown:
            self.changes.add(shown, self._settings.events)
            self.on_changes()

    def _catch_up(self) -> None:
        with self._working:
            with self._queueing:
                if self._closing.is_set() or not (self._wanted.is_set() or self.git.undecided):
                    return
                self._wanted.clear()
                folders, self._new_folders = self._new_folders, set()
                places, self._new_places = self._new_places, set()
            self.git.places |= places
            for folder in folders:
                if os.path.dirname(folder) not in folders and os.path.realpath(folder) == folder:
                    self.scan_folder(folder)
            self._audit()
            self._keep_local_folders()
            self._save()

    def _work(self) -> None:
        """Sleeps in proportion to its work, so that a large tree or a busy guest costs little CPU."""
        sweep_at = time.monotonic() + _SWEEP_EVERY
        while True:
            self._wanted.wait(0.1 if self.git.undecided else max(sweep_at - time.monotonic(), 0))
            if self._closing.is_set():
                return
            began = time.monotonic()
            if began >= sweep_at:
                self.sweep()
                sweep_at = time.monotonic() + max(_SWEEP_EVERY, 100 * (time.monotonic() - began))
                continue
            self._catch_up()
            self._closing.wait(min(5 * (time.monotonic() - began), 1))


class GuardedPaths(NamedTuple):
    """The host paths that a sandbox's guest is kept from."""

    hidden: list[str]
    read_only: list[str]
    # Dependency folders, of which the guest has its own.
    guest_only: list[str]


def guarded_paths(sandbox: SandboxRecord, settings: FileSettings) -> GuardedPaths:
    guard = ShareGuard(as_mounted(sandbox), settings)
    for folder in reached_folders(sandbox):
        if os.path.isdir(folder.host):
            guard.scan_folder(folder.host, first=True)
    guard.git.protect()
    guest_only = sorted(guard.guest_only) if sandbox.workspace == "mount" else []
    return GuardedPaths(guard.hider.paths(), sorted(guard.git.read_only), guest_only)
