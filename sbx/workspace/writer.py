"""The one way in which sbx changes a project's files and repositories.

What a change replaces is on disk in the journal before the change is made. The change names the version that
it expects, and fails if another is there. So nothing of the user's is lost, even to a kill or a race.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from sbx.config.settings import load_settings
from sbx.errors import SbxError
from sbx.state import files, paths, store
from sbx.tree import git_values, nofollow, versions
from sbx.tree.git_values import HEAD, GitError, Update
from sbx.tree.reading import CHANGED
from sbx.tree.repository import Repository
from sbx.tree.versions import ABSENT, CHUNK, HeldError, Item
from sbx.tree.writing import Folder
from sbx.workspace import git, git_folders, own_files
from sbx.workspace.journal import AS_COMMITTED, MADE, REPAIR, Journal, Kind, Recorder, Running, Turn
from sbx.workspace.own_files import OwnFiles
from sbx.workspace.plain_folder import open_folder
from sbx.workspace.reflogs import Reflogs

# Undo merges with what a turn wrote. Of a file that is written more often, only the last version is added.
_MAX_VERSIONS = 10
# Free space is looked up again after so many bytes.
_GRANT = 1 << 20
# Marks the temporary files of commands. They hold the lock of the checkpoints, so one writes at a time.
TAG = "0" * 8


def is_running(turn: Turn) -> bool:
    """Whether the program that made the turn has yet to end, even if its sandbox is suspended."""
    try:
        return bool(turn.session) and turn.session in Running.of(store.by_id(turn.sandbox_id)).sessions
    except FileNotFoundError:
        return False


def open_repository(project: str, place: str) -> Repository | None:
    """None if the folder has none, or one that does not name it as its work tree."""
    work_tree = os.path.join(project, place).rstrip("/")
    with contextlib.suppress(SbxError, OSError), nofollow.folder(work_tree):
        if git_dir := git.locate(work_tree):
            return git.by_value(work_tree, git_dir, TAG)
    return None


@contextlib.contextmanager
def open_writer(project: str, turn: Turn) -> Iterator["Writer"]:
    """For a command, on any file system. Hold the lock of the project's checkpoints."""
    with (
        files.scratch_folder(paths.private(Journal(project).checkpoints.folder).resolve()) as spool,
        contextlib.closing(open_folder(project, spool, TAG)) as folder,
        contextlib.closing(Writer(folder, turn)) as writer,
    ):
        yield writer


class Writer:
    """Its methods raise HeldError, OSError or GitError for a change that was not made."""

    def __init__(self, folder: Folder, turn: Turn) -> None:
        """`folder` is the project. A `turn` that has a number is continued."""
        self.folder, self.journal = folder, Journal(folder.top)
        self._recorder = Recorder(self.journal, turn, self._room)
        # By path: the version that this turn left, and the change that is recorded and not yet made.
        self._written: dict[str, str] = {}
        self._announced: dict[str, tuple[str, str]] = {}
        self._counts = Counter[str]()
        self._granted = 0

    @property
    def turn(self) -> Turn:
        return self._recorder.turn

    def begin(self, turn: Turn) -> None:
        self.close()
        self._recorder = Recorder(self.journal, turn, self._room)

    def notice_undo(self) -> None:
        """What a program does after an undo is a new turn, since the old one may count as taken back."""
        following = self.turn.number + 1
        places = self.journal.path(following), self.journal.checkpoints.path(following)
        if self.turn.number and any(each.exists() for each in places):
            later = (each for each in self.journal.numbers() if each > self.turn.number)
            with contextlib.suppress(FileNotFoundError, SbxError):
                if any(self.journal.turn(each).cause == "undo" for each in later):
                    self.begin(replace(self.turn, number=0, time=0))

    def close(self) -> None:
        self.withdraw()
        for path, count in self._counts.items():
            if count > _MAX_VERSIONS:
                item = self.folder.read(path)
                with item.content or contextlib.nullcontext():
                    if item.version == self._written[path]:
                        self._keep_for_merging(item)
        self.folder.leave()
        self._recorder.close()
        self._written, self._counts = {}, Counter()

    def finish(self) -> None:
        """Record that an undo is complete."""
        self._recorder.finish()

    def _room(self, needed: int) -> int:
        settings = load_settings()

        def free() -> int:
            on_disk = shutil.disk_usage(self.journal.folder).free - settings.limits.host_reserve
            return min(on_disk, settings.files.checkpoint_size - self.journal.size())

        self.journal.expire(is_running, needed - free())
        return free()

    def require_room(self, size: int, place: str | None = None) -> None:
        """For what a guest adds to the project, or to another `place`.

        A small disk keeps a twentieth free.
        """
        if size > self._granted:
            disk = shutil.disk_usage(place or self.folder.top)
            if size > (room := disk.free - min(load_settings().limits.host_reserve, disk.total // 20)):
                raise HeldError("the disk is too full; see limits.host_reserve")
            self._granted = min(room, max(size, _GRANT))
        self._granted -= size + 4096

    def announce(self, changes: Mapping[str, tuple[str, str]]) -> dict[str, str]:
        """Record changes to files, each as its old and its new version. Returns why some cannot be made.

        Many together cost one flush of the disk. `withdraw` takes back those that are then not made.
        """
        failed, must_flush = {}, False
        for path, (old, new) in changes.items():
            try:
                if _has_content(old) and self._written.get(path) != old:
                    must_flush = True
                    self._keep(path, old)
                self._recorder.add("file", path, "", old, new)
                self._announced[path] = old, new
            except (HeldError, OSError) as error:
                failed[path] = versions.held(error)[1:]
        if must_flush:
            self._recorder.flush()
        return failed

    def _keep(self, path: str, version: str) -> None:
        if not self._recorder.has(version):
            item = self.folder.read(path)
            with item.content or contextlib.nullcontext():
                if item.version != version:
                    raise HeldError(item.version[1:] if versions.is_held(item.version) else CHANGED)
                self._recorder.keep(item)

    def withdraw(self, paths: Iterable[str] | None = None) -> None:
        for path in list(self._announced if paths is None else paths):
            if self._announced.pop(path, None):
                self._recorder.cancel("file", path)

    def _require(self, changes: Mapping[str, tuple[str, str]]) -> None:
        missing = {path: pair for path, pair in changes.items() if self._announced.get(path) != pair}
        self.withdraw(missing)
        for why in self.announce(missing).values():
            self.withdraw(changes)
            raise HeldError(why)

    def write(self, item: Item, expected: str) -> None:
        self._require({item.path: (expected, item.version)})
        try:
            self._note_rules(item.path, item)
            self.folder.write(item, expected)
        except BaseException:
            self.withdraw([item.path])
            raise
        self._made(item.path)
        if self._counts[item.path] <= _MAX_VERSIONS:
            self._keep_for_merging(item)

    def repair(self, item: Item, expected: str) -> None:
        """Put back a file of a `.git`. No undo takes that back, since later commits may need it."""
        if _has_content(expected):
            self._keep(item.path, expected)
            self._recorder.flush()
        self._recorder.add("file", item.path, REPAIR, expected, item.version)
        try:
            self.folder.write(item, expected)
        except BaseException:
            self._recorder.cancel("file", item.path, REPAIR)
            raise

    def _made(self, path: str) -> None:
        self._written[path] = self._announced.pop(path)[1]
        self._counts[path] += 1

    def _keep_for_merging(self, item: Item) -> None:
        if _has_content(item.version) and item.size() <= CHUNK and b"\0" not in item.data(8000):
            with contextlib.suppress(HeldError, OSError):
                self._recorder.keep(item)

    def _note_rules(self, path: str, new: Item) -> None:
        folder, _, name = path.rpartition("/")
        if name == ".gitignore":
            old = nofollow.read(f"{self.folder.top}/{path}") or b""
            is_read = versions.is_file(new.version) and new.size() <= CHUNK
            with OwnFiles.edit(own_files.place(self.folder.top)) as own:
                own.note_rules(folder, os.fsdecode(old), "git" if folder in own.ignore_files else "user")
                author: own_files.Author = "git" if self.turn.cause == "undo" else "guest"
                own.note_rules(folder, os.fsdecode(new.data()) if is_read else "", author)

    def move_file(self, old: str, new: str, version: str) -> None:
        """The journal has it as a deletion and a new file."""
        self._require({old: (version, ABSENT), new: (ABSENT, version)})
        try:
            if ".gitignore" in map(os.path.basename, (old, new)):
                raise HeldError("it holds ignore rules")
            self.folder.move(old, new, version)
        except BaseException:
            self.withdraw([old, new])
            raise
        self._made(old)
        self._made(new)

    def move_folder(self, old: str, new: str) -> None:
        """With all that is in it. A submodule's repository is told of its new place."""
        top, version = self.folder.top, self.folder.version(old)
        if not versions.is_folder(version):
            raise HeldError(CHANGED)
        pointers = git_folders.pointers_in(f"{top}/{old}")
        self._recorder.add("move", "", "", old, new)
        try:
            self.folder.move(old, new, version)
        except BaseException:
            self._recorder.cancel("move", "")
            raise
        # What is kept under the old paths is no longer known to be the turn's own.
        self._written = {
            k: ABSENT if nofollow.is_within(k, (old, new)) else v for k, v in self._written.items()
        }
        git_folders.point_anew(pointers, f"{top}/{old}", f"{top}/{new}")

    def _inside(self, repository: Repository) -> str:
        return nofollow.below(repository.work_tree, self.folder.top) or ""

    def update(self, repository: Repository, update: Update, staying: Iterable[str]) -> dict[str, str]:
        """Returns why some refs were not changed. `staying` are the values of the refs afterwards."""
        place, entries = self._inside(repository), list[tuple[Kind, str, str, str]]()
        entries += [("ref", name, old, new) for name, (old, new) in update.refs.items()]
        replaced = git_values.ids_in(old for old, _ in update.refs.values())
        if update.checkout:
            before, after = update.checkout
            if before.head != after.head:
                entries.append(("ref", HEAD, before.head, after.head))
                replaced |= git_values.ids_in([before.head])
            for path in before.staged.keys() | after.staged.keys():
                old, new = (each.staged.get(path, AS_COMMITTED) for each in (before, after))
                if old != new:
                    entries.append(("staged", path, old, new))
                    replaced |= git_values.blobs_in({old} - {AS_COMMITTED})
        if not (entries or update.checkout):
            return {}
        self._keep_objects(repository, replaced, staying)
        for kind, name, old, new in entries:
            self._recorder.add(kind, place, name, old, new)
        self._recorder.flush()
        reflogs = Reflogs(repository, update.refs, self._recorder)
        failed = repository.apply(update, f"sbx: {self.turn.cause} in {self.turn.sandbox or 'the project'}")
        reflogs.restore(failed)
        for kind, name, _, _ in entries:
            if (name if kind == "ref" else HEAD) in failed:
                self._recorder.cancel(kind, place, name)
        return failed

    def _keep_objects(self, repository: Repository, replaced: set[str], staying: Iterable[str]) -> None:
        """`git gc` may drop what no ref reaches, long before the turn expires."""
        if replaced := replaced - (kept := git_values.ids_in(staying)):
            with tempfile.TemporaryFile(dir=self.folder.spool) as pack:
                repository.pack(replaced, kept, (), pack)
                if os.pread(pack.fileno(), 4, 8) != bytes(4):
                    item = Item("", "", pack)
                    item = item._replace(version=versions.of("pack", item.chunks()))
                    self._recorder.keep(item)
                    self._recorder.add("objects", self._inside(repository), "", item.version, "")

    def push_stash(self, repository: Repository, commit: str, message: str) -> None:
        self._recorder.add("stash", self._inside(repository), message, "", commit)
        try:
            repository.push_stash(commit, message)
        except GitError:
            self._recorder.cancel("stash", self._inside(repository), message)
            raise

    def drop_stash(self, repository: Repository, commit: str, message: str, staying: Iterable[str]) -> None:
        self._keep_objects(repository, {commit}, staying)
        self._recorder.add("stash", self._inside(repository), message, commit, "")
        try:
            repository.drop_stash(commit)
        except GitError:
            self._recorder.cancel("stash", self._inside(repository), message)
            raise

    def make_repository(self, path: str, settings: Mapping[str, str], *how: str) -> None:
        """An empty one, with its folder. `how` is for `git init`. It appears whole or not at all."""
        with contextlib.ExitStack() as held:
            parent = held.enter_context(nofollow.descend(self.folder.root, path, making=True))
            draft = held.enter_context(tempfile.TemporaryDirectory(dir=self.folder.spool))
            made = git.Git(f"{draft}/.git", draft)
            made("init", "-q", "--template=", *how)
            for name in ("hooks", "info"):
                os.mkdir(f"{draft}/.git/{name}")
            for key, value in settings.items():
                made("config", key, value)
            self._move_in(f"{draft}/.git", parent, path)

    def remove_repository(self, path: str) -> None:
        """Its `.git` goes to the turn's attic."""
        name = os.urandom(4).hex()
        with nofollow.descend(self.folder.root, path) as parent:
            kept, place = self._recorder.attic() / name, self._reach(parent, path)
            self._recorder.add("repository", path, "", name, "")
            self._recorder.flush()
            try:
                git_folders.move_out(place, str(kept), self.folder.temporary)
            except BaseException:
                if os.path.lexists(f"{place}/.git"):
                    self._recorder.cancel("repository", path)
                raise
        self.folder.leave()

    def restore_repository(self, path: str, kept: str) -> None:
        """From the folder `kept`, which stays."""
        with (
            nofollow.descend(self.folder.root, path, making=True) as parent,
            tempfile.TemporaryDirectory(dir=self.folder.spool) as draft,
        ):
            git_folders.copy(kept, f"{draft}/.git")
            self._move_in(f"{draft}/.git", parent, path)
        self._note_values(path)

    def note_repository(self, path: str) -> None:
        """Record one that `repair` has made anew."""
        self._recorder.add("repository", path, "", "", MADE)
        self._note_values(path)

    def _note_values(self, path: str) -> None:
        """Undo removes a new repository only if it holds nothing but what the journal has."""
        with contextlib.suppress(GitError):
            if repository := open_repository(self.folder.top, path):
                state = repository.read()
                for name, value in state.refs.items():
                    if name != HEAD:
                        self._recorder.add("ref", path, name, "", value)
                for name, entry in state.staged.items():
                    self._recorder.add("staged", path, name, AS_COMMITTED, entry)
                for commit, message in state.stashes.items():
                    self._recorder.add("stash", path, message, "", commit)

    def _reach(self, handle: int, path: str) -> str:
        """A path to an open folder. Where there is no /proc, no guest shares the project."""
        return f"/proc/self/fd/{handle}" if sys.platform == "linux" else os.path.join(self.folder.top, path)

    def _move_in(self, source: str, parent: int, path: str) -> None:
        """Make it the `.git` of an open folder. It may be on another file system."""
        place = self._reach(parent, path)
        if os.path.lexists(f"{place}/.git"):
            raise HeldError(CHANGED)
        self._recorder.add("repository", path, "", "", MADE)
        try:
            git_folders.move_in(source, place, self.folder.temporary)
        except BaseException:
            self._recorder.cancel("repository", path)
            raise


def _has_content(version: str) -> bool:
    return versions.is_file(version) or versions.is_link(version)
