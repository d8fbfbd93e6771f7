"""The one way in which sbx changes a project's files and repositories.

What a change replaces is on disk in the journal before the change is made. The change names the version that
it expects, and fails if another is there. So nothing of the user's is lost, even to a kill or a race.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec.structs import replace

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.tree import git_values, nofollow, reading, versions
from sbx.tree.git_values import BRANCHES, HEAD, GitError, Update, lines
from sbx.tree.reading import CHANGED, stamp
from sbx.tree.repository import Repository
from sbx.tree.versions import ABSENT, CHUNK, HeldError, Item
from sbx.tree.writing import Folder, exchange
from sbx.workspace import git, own_files, scan
from sbx.workspace.journal import AS_COMMITTED, MADE, REPAIR, Journal, Kind, Recorder, Turn
from sbx.workspace.own_files import OwnFiles

_MAX_SIZE = 64 << 20
# With more deleted or new branches, none is taken for renamed.
_MAX_RENAMED = 10


class Reflogs:
    """Keeps the reflog of a branch that sbx deletes, for its new name or for an undo.

    Git has no command that writes a reflog, so this uses its files. With a reftable there are none. Make it
    before the refs are changed. `refs` has their old values and their new ones.
    """

    def __init__(self, repository: Repository, refs: Mapping[str, tuple[str, str]], recorder: Recorder):
        self._repository, self._recorder = repository, recorder
        branches = {name: pair for name, pair in refs.items() if name.startswith(BRANCHES)}
        self._made = {name: new for name, (old, new) in branches.items() if not old}
        self._deleted: dict[str, bytes] = {}
        for name, (old, new) in branches.items():
            if not new and (log := nofollow.read(self._path(name), _MAX_SIZE)):
                (recorder.attic() / self._kept_as(name, old)).write_bytes(log)
                self._deleted[old] = log

    def _path(self, name: str) -> str:
        return f"{self._repository.common}/logs/{name}"

    def _kept_as(self, name: str, value: str) -> str:
        return f"reflog-{hashlib.sha256(lines([self._repository.common, name, value])).hexdigest()[:16]}"

    def restore(self, failed: Container[str]) -> None:
        """Put the earlier entries before those of each branch that was made."""
        for name, value in self._made.items():
            with contextlib.suppress(OSError, GitError):
                earlier = None if name in failed else self._earlier(name, value)
                if earlier and (own := nofollow.read(self._path(name))):
                    nofollow.write(self._path(name), self._still_readable(earlier) + own)

    def _earlier(self, name: str, value: str) -> bytes | None:
        if self._recorder.turn.cause == "undo":
            kept = self._recorder.journal.folder.glob(f"*.attic/{self._kept_as(name, value)}")
            if latest := max(kept, key=os.path.getmtime, default=None):
                return latest.read_bytes()
        if max(len(self._deleted), len(self._made)) > _MAX_RENAMED:
            return None
        behind = (log for old, log in self._deleted.items() if self._repository.is_ancestor(old, value))
        return self._deleted.get(value) or next(behind, None)

    def _still_readable(self, log: bytes) -> bytes:
        """`git gc` may have dropped commits since, and would fail on an entry that names one."""
        found = re.finditer(rb"(?m)^([0-9a-f]+) ([0-9a-f]+) .*\n", log)
        entries = [(each[0], {x.decode() for x in each.groups() if x.strip(b"0")}) for each in found]
        present = self._repository.existing({each for _, ids in entries for each in ids}, "commit")
        if self._repository.attempt("rev-list", "--quiet", "--stdin", input=lines(present)).returncode:
            return b""
        return b"".join(line for line, ids in entries if ids <= present)


_HAS_WORKTREE = "it holds a linked worktree"


def move_out(folder: str, target: str, aside: str) -> None:
    """Across file systems too, a kill never leaves half a `.git`. `aside` is a name that it may use."""
    try:
        os.rename(f"{folder}/.git", target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_git_folder(f"{folder}/.git", target)
        _remove(f"{folder}/{aside}")
        os.rename(f"{folder}/.git", f"{folder}/{aside}")
        _remove(f"{folder}/{aside}")


def copy_git_folder(source: str, target: str) -> None:
    """A submodule's `.git` is a file."""
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def pointers_in(top: str) -> dict[str, str]:
    """By work tree, the git folder of each submodule in a folder. Raises HeldError if it cannot move."""
    pointers = {}
    for place, entries in scan.walk(top):
        if any(each.name == ".git" and not scan.is_folder(each) for each in entries or ()):
            git_dir = git.git_dir_of(place)
            if git_dir and git.common_dir(git_dir) != git_dir:
                raise HeldError(_HAS_WORKTREE)
            if git_dir and git.links_back(git_dir, place):
                pointers[place] = git_dir
        elif os.path.isdir(f"{place}/.git/worktrees"):
            raise HeldError(_HAS_WORKTREE)
    return pointers


def point_anew(pointers: Mapping[str, str], old: str, new: str) -> None:
    """After the folder's move, tell each submodule and its git folder where the other is."""

    def moved(path: str) -> str:
        inside = nofollow.below(path, old)
        return path if inside is None else os.path.join(new, inside).rstrip("/")

    for place, git_dir in ((moved(place), moved(git_dir)) for place, git_dir in pointers.items()):
        nofollow.write(f"{place}/.git", os.fsencode(f"gitdir: {os.path.relpath(git_dir, place)}\n"))
        back = os.path.relpath(place, git_dir)
        git.Git("/dev/null").attempt("config", "-f", f"{git_dir}/config", "core.worktree", back)


class PlainFolder(Folder):
    """A folder with no leases, nameless files or atomic exchange: NFS, FAT, macOS.

    The expected version is checked just before the rename. Only a write in that instant can be missed.
    """

    def examine(self, parent: int, name: str, path: str, found: os.stat_result, copying: bool) -> Item:
        if not stat.S_ISREG(found.st_mode):
            return super().examine(parent, name, path, found, copying)
        with nofollow.open_in(parent, name) as file:
            copy = self.buffer(found.st_size) if copying else None
            version = versions.of(versions.kind_of(found.st_mode), iter(lambda: file.read(CHUNK), b""), copy)
            if stamp(os.fstat(file.fileno())) != stamp(found):
                raise HeldError(CHANGED)
        return Item(path, version, copy, found.st_mtime_ns)

    def write(self, item: Item, expected: str) -> None:
        try:
            parent, name = self.locate(item.path, making=item.version != ABSENT)
        except (FileNotFoundError, NotADirectoryError):
            if item.version == ABSENT:
                return
            raise

        def clear() -> None:
            """Remove what a rename would not replace."""
            self._confirm(parent, name, item.path, expected)
            if versions.is_folder(expected):
                if not versions.is_folder(item.version):
                    os.rmdir(name, dir_fd=parent)
            elif expected and (not item.version or versions.is_folder(item.version)):
                os.unlink(name, dir_fd=parent)

        if versions.is_file(item.version):
            with nofollow.replacing(parent, name, versions.mode_of(item.version), repeatable=True) as file:
                for chunk in item.chunks():
                    versions.write_sparse(file, chunk)
                file.flush()
                os.utime(file.fileno(), ns=(item.modified, item.modified))
                clear()
            return
        clear()
        if versions.is_link(item.version):
            nofollow.put_link(parent, name, os.fsdecode(item.data(4096)))
        elif versions.is_folder(item.version):
            if not versions.is_folder(expected):
                os.mkdir(name, 0o700, dir_fd=parent)
            handle = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                with contextlib.suppress(PermissionError):  # FAT keeps no modes
                    os.fchmod(handle, os.fstat(handle).st_mode & 0o7000 | versions.mode_of(item.version))
            finally:
                os.close(handle)

    def move(self, old: str, new: str, expected: str) -> None:
        with nofollow.descend(self.root, os.path.dirname(old)) as parent:
            self._confirm(parent, os.path.basename(old), old, expected)
            target, name = self.locate(new, making=True)
            if self.stat(new):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), new)
            os.rename(os.path.basename(old), name, src_dir_fd=parent, dst_dir_fd=target)
        self.leave()

    def flush(self) -> None:
        os.sync()


def open_folder(top: str, spool: str) -> contextlib.AbstractContextManager[Folder]:
    """For a command. The careful kind, if the file system has all that it needs."""
    folder = Folder(top, spool, TAG)
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            try_safe_writes(folder.root, folder.temporary, ".sbx-ffffffff.tmp")
            return contextlib.closing(folder)
    folder.close()
    return contextlib.closing(PlainFolder(top, spool, TAG))


def try_safe_writes(parent: int, *names: str) -> None:
    """With two temporary names. Raises OSError on network file systems and some others."""

    def tidy() -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=parent)

    tidy()
    try:
        for name in names:
            with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=parent), "wb") as file:
                os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=parent)
        exchange(parent, *names)
        with nofollow.open_in(parent, names[0]) as probe:
            if not reading.take_lease(probe.fileno()):
                raise OSError(0, "it grants no leases")
    finally:
        tidy()


# Undo merges with what a turn wrote. Of a file that is written more often, only the last version is added.
_MAX_VERSIONS = 10
# Free space is looked up again after so many bytes.
_GRANT = 1 << 20
# Marks the temporary files of commands. They hold the lock of the checkpoints, so one writes at a time.
TAG = "0" * 8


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
        open_folder(project, spool) as folder,
        contextlib.closing(Writer(folder, turn)) as writer,
    ):
        yield writer


class Writer:
    """Its methods raise HeldError, OSError or GitError for a change that was not made."""

    def __init__(self, folder: Folder, turn: Turn) -> None:
        """`folder` is the project. A `turn` that has a number is continued."""
        self.folder, self.journal = folder, Journal(folder.top)
        self._recorder = Recorder(self.journal, turn)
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
        self._recorder = Recorder(self.journal, turn)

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

    @contextlib.contextmanager
    def _changing(self, changes: Mapping[str, tuple[str, str]]) -> Iterator[None]:
        """Announce the changes that the block makes, if that is not done yet."""
        missing = {path: pair for path, pair in changes.items() if self._announced.get(path) != pair}
        self.withdraw(missing)
        for why in self.announce(missing).values():
            self.withdraw(changes)
            raise HeldError(why)
        try:
            yield
        except BaseException:
            self.withdraw(changes)
            raise
        for path in changes:
            self._written[path] = self._announced.pop(path)[1]
            self._counts[path] += 1

    def write(self, item: Item, expected: str) -> None:
        with self._changing({item.path: (expected, item.version)}):
            self._note_rules(item.path, item)
            self.folder.write(item, expected)
        if self._counts[item.path] <= _MAX_VERSIONS:
            self._keep_for_merging(item)

    def repair(self, item: Item, expected: str) -> None:
        """Put back a file of a `.git`. No undo takes that back, since later commits may need it."""
        if _has_content(expected):
            self._keep(item.path, expected)
            self._recorder.flush()
        with self._recorder.attempt("file", item.path, REPAIR, expected, item.version):
            self.folder.write(item, expected)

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
        with self._changing({old: (version, ABSENT), new: (ABSENT, version)}):
            if ".gitignore" in map(os.path.basename, (old, new)):
                raise HeldError("it holds ignore rules")
            self.folder.move(old, new, version)

    def move_folder(self, old: str, new: str) -> None:
        """With all that is in it. A submodule's repository is told of its new place."""
        top, version = self.folder.top, self.folder.version(old)
        if not versions.is_folder(version):
            raise HeldError(CHANGED)
        pointers = pointers_in(f"{top}/{old}")
        with self._recorder.attempt("move", "", "", old, new):
            self.folder.move(old, new, version)
        # What is kept under the old paths is no longer known to be the turn's own.
        self._written |= {path: ABSENT for path in self._written if nofollow.is_within(path, (old, new))}
        point_anew(pointers, f"{top}/{old}", f"{top}/{new}")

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
        with self._recorder.attempt("stash", self._inside(repository), message, "", commit, GitError):
            repository.push_stash(commit, message)

    def drop_stash(self, repository: Repository, commit: str, message: str, staying: Iterable[str]) -> None:
        self._keep_objects(repository, {commit}, staying)
        with self._recorder.attempt("stash", self._inside(repository), message, commit, "", GitError):
            repository.drop_stash(commit)

    def make_repository(self, path: str, settings: Mapping[str, str], *how: str) -> None:
        """An empty one, with its folder. `how` is for `git init`. It appears whole or not at all."""
        with self._new_repository(path) as draft:
            made = git.Git(f"{draft}/.git", draft)
            made("init", "-q", "--template=", *how)
            for name in ("hooks", "info"):
                os.mkdir(f"{draft}/.git/{name}")
            for key, value in settings.items():
                made("config", key, value)

    def remove_repository(self, path: str) -> None:
        """Its `.git` goes to the turn's attic."""
        name = os.urandom(4).hex()
        with nofollow.descend(self.folder.root, path) as parent:
            kept, place = self._recorder.attic() / name, self._reach(parent, path)
            self._recorder.add("repository", path, "", name, "")
            self._recorder.flush()
            try:
                move_out(place, str(kept), self.folder.temporary)
            except BaseException:
                if os.path.lexists(f"{place}/.git"):
                    self._recorder.cancel("repository", path)
                raise
        self.folder.leave()

    def restore_repository(self, path: str, kept: str) -> None:
        """From the folder `kept`, which stays."""
        with self._new_repository(path) as draft:
            copy_git_folder(kept, f"{draft}/.git")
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

    @contextlib.contextmanager
    def _new_repository(self, path: str) -> Iterator[str]:
        """Yields a folder in which to make its `.git`. Across file systems too, a kill leaves no half one."""
        with (
            nofollow.descend(self.folder.root, path, making=True) as parent,
            tempfile.TemporaryDirectory(dir=self.folder.spool) as draft,
        ):
            yield draft
            place = self._reach(parent, path)
            if os.path.lexists(f"{place}/.git"):
                raise HeldError(CHANGED)
            with self._recorder.attempt("repository", path, "", "", MADE):
                _remove(aside := f"{place}/{self.folder.temporary}")
                shutil.move(f"{draft}/.git", aside)
                os.rename(aside, f"{place}/.git")


def _has_content(version: str) -> bool:
    return versions.is_file(version) or versions.is_link(version)
