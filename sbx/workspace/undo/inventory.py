"""Taking a checkpoint of a project's files and repositories."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator

from sbx.base import events, files
from sbx.base.errors import ConfirmationNeededError, SbxError, explain
from sbx.base.files import write_atomic
from sbx.base.text import some
from sbx.config.settings import FileSettings, load_settings
from sbx.sandbox import store as sandboxes
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.tree import nofollow, versions
from sbx.tree.git_values import GitError
from sbx.tree.versions import ABSENT, OWN, HeldError
from sbx.tree.writing import Folder
from sbx.vm.calls import user_programs
from sbx.workspace import git, scan
from sbx.workspace.checkpoints import Checkpoint, SavedRepository, Store
from sbx.workspace.journal import Journal
from sbx.workspace.record import Workspace
from sbx.workspace.secret_files import SecretFilter, plainly_public
from sbx.workspace.writer import TAG, open_folder, open_repository

NO_ROOM = "there is no room; see files.checkpoint_size"
_CACHE_FORMAT = 1


def read_repository(project: str, place: str) -> SavedRepository | None:
    """None if git cannot read it."""
    if not (repository := open_repository(project, place)):
        return None
    try:
        state = repository.read()
    except GitError:
        return None
    refs = {os.fsencode(k): os.fsencode(v) for k, v in state.refs.items()}
    staged = None if state.busy else {os.fsencode(path): entry for path, entry in state.staged.items()}
    stashes = {commit: os.fsencode(message) for commit, message in state.stashes.items()}
    git_dir = nofollow.below(repository.git_dir, project)
    return SavedRepository(os.fsencode(git_dir or ""), refs, staged, stashes)


class Inventory:
    """Use it under the store's lock."""

    def __init__(
        self,
        store: Store,
        settings: FileSettings,
        hide: list[str],
        dependencies: Collection[str] = (),
        not_secret: Collection[str] = (),
    ) -> None:
        """`dependencies` are the paths of further folders to leave out. The guest sees `not_secret`."""
        self._store, self._settings, self._hide = store, settings, hide
        self._filter = SecretFilter(store.project, hide, settings.show)
        self._dependencies = set(dependencies)
        self._dependency_names = scan.DEPENDENCIES.union(settings.guest_only)
        self._cache = store.folder / "digests.json"
        self._ignored: set[str] = set()
        self._tracked = set(not_secret)
        # Files that are hidden because a link with a secret's name leads to them.
        self._linked: set[str] = set()
        self._stored: set[str] = set()
        self._room = 0
        # The reason for each file that users would expect in the checkpoint, and that is not.
        self.missed: dict[str, str] = {}
        # Why it cannot stand for the project, if its refs or files that git sees could not be stored.
        self.failure = ""

    def take(self, room: int, spare: int) -> Checkpoint:
        """It stores at most `room` bytes. Ignored files come last, and leave `spare` bytes free."""
        # Format 1 linked git's objects. That is no safe copy where a guest can write into them.
        self._stored = {each.name for each in self._store.contents.iterdir() if each.stat().st_nlink == 1}
        self._room = room
        found = self.look((), spare)
        if self._room != room:
            with contextlib.closing(Folder(str(self._store.folder.resolve()), "", TAG)) as own:
                own.flush()
        return found

    def look(self, earlier: Collection[str], spare: int | None = None) -> Checkpoint:
        """No rule or limit leaves out the `earlier` paths. Without `spare`, no content is stored."""
        found = Checkpoint(format=Checkpoint.FORMAT, hide=self._hide)
        with open_folder(self._store.project, str(self._store.folder)) as folder:
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (cache := json.loads(self._cache.read_bytes()))["format"] == _CACHE_FORMAT:
                    folder.known = cache["known"]
            known = dict(folder.known)
            for is_ignored, path, is_wanted in sorted(self._walk(folder, earlier, found)):
                if not is_wanted or (path in self._linked and path not in earlier):
                    version = OWN
                else:
                    version = self._version(folder, path, path in earlier)
                if spare is not None and not versions.is_held(version):
                    version = self._keep(folder, path, version, spare if is_ignored else None)
                if versions.is_held(version):
                    found.left_out.append(os.fsencode(path))
                    self.missed |= {path: version[1:]} if version != OWN else {}
                elif version != ABSENT:
                    found.files[os.fsencode(path)] = version
            if folder.known != known:
                kept = {path: each for path, each in folder.known.items() if os.fsencode(path) in found.files}
                write_atomic(self._cache, json.dumps({"format": _CACHE_FORMAT, "known": kept}).encode())
        found.ignored = sorted(map(os.fsencode, self._ignored))
        return found

    def _walk(
        self, folder: Folder, earlier: Collection[str], found: Checkpoint
    ) -> Iterator[tuple[bool, str, bool]]:
        """Each path, between whether git ignores it and whether it is wanted."""
        waiting = [("", False, False)]
        while waiting:
            top, is_ignored, is_excluded = waiting.pop()
            try:
                entries = folder.entries(top)
            except (OSError, HeldError):
                if not top:
                    raise
                yield is_ignored, top, False
                continue
            if not versions.in_git_dir(top) and any(name == ".git" for name, _ in entries):
                self._ask_git(top, found)
                if not (top or found.repositories):
                    self.failure = "the system's git cannot read the repository"
            for name, is_folder in entries:
                path = f"{top}/{name}" if top else name
                ignored = is_ignored or path in self._ignored
                excluded = is_excluded or self._is_excluded(path, name, is_folder)
                is_wanted = not excluded or path in earlier
                yield ignored, path, is_wanted
                if is_wanted and is_folder:
                    waiting.append((path, ignored, excluded))

    def _is_excluded(self, path: str, name: str, is_folder: bool) -> bool:
        if versions.in_git_dir(path):
            return name.endswith(".lock")
        if path in self._tracked:
            return False
        # No copy is made of a secret, which the guest cannot reach anyway.
        if self._filter.hidden_by_glob(path, is_folder):
            return True
        if is_folder:
            return name in self._dependency_names or path in self._dependencies
        if not self._filter.secret_unless_tracked(path):
            return False
        actual = os.path.realpath(f"{self._store.project}/{path}")
        if plainly_public(name, nofollow.read(actual)):
            return False
        if (target := nofollow.below(actual, self._store.project)) and os.path.isfile(actual):
            self._linked |= {target} - self._tracked
        return True

    def _ask_git(self, top: str, found: Checkpoint) -> None:
        work_tree = os.path.join(self._store.project, top).rstrip("/")
        with contextlib.suppress(SbxError, OSError):
            if git_dir := git.locate(work_tree):
                if top and git.common_dir(git_dir) != git_dir:
                    found.worktrees.append(os.fsencode(top))
                elif saved := read_repository(self._store.project, top):
                    found.repositories[os.fsencode(top)] = saved
                repository = git.Git(git_dir, work_tree)
                listed = repository("ls-files", "-z", "-oi", "--exclude-standard", "--directory", timeout=120)
                self._ignored.update(os.path.join(top, path).rstrip("/") for path in git.split(listed))
                for path in git.split(repository("ls-files", "-z", timeout=120)):
                    path = os.path.join(top, path)
                    self._tracked.update((path, *nofollow.parents(path)))

    def _version(self, folder: Folder, path: str, any_size: bool) -> str:
        found = None if any_size or versions.in_git_dir(path) else folder.stat(path)
        if found and found.st_size > self._settings.checkpoint_file_size:
            return "?it is larger than files.checkpoint_file_size"
        return folder.version(path)

    def _keep(self, folder: Folder, path: str, version: str, spare: int | None) -> str:
        """Store the content. Returns the version, which is a held one if that is not possible."""
        if not version or versions.is_folder(version) or versions.digest_of(version) in self._stored:
            return version
        try:
            size = found.st_size if (found := folder.stat(path)) else 0
            if size > self._room - (spare or 0):
                raise HeldError(NO_ROOM)
            item = folder.read(path)
            if not item.content:
                return item.version
            with item.content:
                self._store.put(item)
        except (HeldError, OSError) as error:
            if spare is None:
                self.failure = versions.held(error)[1:]
            return versions.held(error)
        self._room -= size + 1
        self._stored.add(versions.digest_of(item.version))
        return item.version


def before_run(sandbox: SandboxRecord, program: str = "", confirmed: bool = False) -> None:
    """Get ready to undo a run. A mount has no journal, so it needs a checkpoint.

    Raises ConfirmationNeededError if a mount gets no checkpoint, or one that lacks files git sees.
    """
    if sandbox.host or not sandbox.is_live:
        return
    journal = Journal(sandbox.project)
    needs_checkpoint = sandbox.workspace == "mount" and load_settings().files.checkpoints
    try:
        journal.note_run()
        why = _take(sandbox, journal.checkpoints, program) if needs_checkpoint else ""
    except (SbxError, OSError) as error:
        why = str(explain(error) or error)
    if why and needs_checkpoint and not confirmed:
        raise ConfirmationNeededError(
            f"`sbx undo` could not take this run back, since its checkpoint failed: {why}. Run it anyway?",
            "`sbx df` shows what uses the space; `files.checkpoints = false` runs without checkpoints",
        )
    if why:
        events.warn(f"`sbx undo` and `sbx diff --run` may not cover this run: {why}")


def _take(sandbox: SandboxRecord, store: Store, program: str) -> str:
    """Returns why the checkpoint is not whole."""
    settings, workspace = load_settings(), Workspace.of(sandbox)
    dependencies = [os.path.relpath(path, sandbox.project) for path in Booted.of(sandbox).dependencies]
    inventory = Inventory(store, settings.files, sandbox.hide, dependencies, workspace.tracked_secrets)
    with store.locked():
        store.expire(lambda: running_since(sandbox.project))
        used = files.own_size([store.contents])
        free = shutil.disk_usage(store.folder).free - 2 * settings.limits.host_reserve
        room = min(free, settings.files.checkpoint_size - used)
        checkpoint = inventory.take(room, spare=(room + used) // 2)
        checkpoint.sandbox, checkpoint.program = sandbox.name, program
        last = store.numbers()[-1:] if inventory.missed else []
        earlier = {path for number in last for path in store.load(number).left_out}
        store.add(checkpoint)
    news = [f"{path} ({why})" for path, why in inventory.missed.items() if os.fsencode(path) not in earlier]
    if news:
        events.warn(f"`sbx undo` cannot bring back {some(news, 3)}")
    return inventory.failure


def running_since(project: str) -> list[float]:
    """When each program began that is running in a mount of the project."""
    made = (each for each in sandboxes.scan()[0] if each.created and each.project == project)
    mounts = (each for each in made if each.workspace == "mount")
    return [each.started for mount in mounts for each in user_programs(mount) if not each.exit]
