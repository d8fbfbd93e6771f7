"""The record of what sbx has changed in a project, a file for each turn. No guest can reach it.

A turn's file only grows. Its first line is a `Turn`, and each further one a JSON list:

    [TIME, KIND, PATH, NAME, OLD, NEW]   an `Entry`, written before the change is made
    ["failed", KIND, PATH, NAME]         the last such entry did not happen
    ["content", DIGEST, SIZE, MODIFIED]  followed by that many bytes: a file, a link's target or a git pack
    ["finished"]                         an undo has done all that it set out to

A kill can leave an entry whose change never happened, and a last record that is cut short.
"""

import contextlib
import fcntl
import io
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar, Literal, NamedTuple

import msgspec

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.base.files import Document, SandboxDocument
from sbx.config.settings import load_settings
from sbx.sandbox import store as sandboxes
from sbx.tree import versions
from sbx.tree.reading import Reader, identity_of
from sbx.tree.versions import CHUNK, HeldError, Item
from sbx.workspace.checkpoints import MAX_AGE, Store

FORMAT = 1
NO_ROOM = "there is no room to keep your version; see files.checkpoint_size and `sbx df`"
# A younger turn is not removed for the sake of room. The new change waits instead.
_MIN_AGE = 86400

Kind = Literal["file", "move", "ref", "staged", "stash", "objects", "repository"]


class Turn(msgspec.Struct, kw_only=True):
    """Turns and checkpoints are numbered together."""

    format: int = FORMAT
    number: int = 0
    time: float = 0
    # What began it. Changes that cross outside any command belong to the turn before.
    cause: Literal["run", "prompt", "exec", "start", "cp", "pull", "approve", "undo"] = "start"
    program: str = ""
    sandbox: str = ""
    sandbox_id: str = ""
    # The id of the program's session, and the number of the prompt in it.
    session: str = ""
    prompt: int = 0
    # For an undo, the turns that it took back whole, or else those of which it took back chosen paths.
    undoes: list[int] = []
    undoes_paths: list[int] = []
    # The project's path, and when that folder was made, if the file system says.
    folder: tuple[str, int] = ("", 0)


class Entry(NamedTuple):
    """One change. An empty `old` or `new` stands for nothing there.

    kind        path        name       old and new
    file        the file    see REPAIR versions, of a link or a folder too
    move        -           -          the paths of a folder, which was moved with all in it
    ref         repository  the ref    values, as in `repository.State`; HEAD too
    staged      repository  the file   entries that differ from HEAD's; AS_COMMITTED if it does not differ
    stash       repository  message    commits
    objects     repository  -          `old` is the digest of a pack of what only the replaced values reached
    repository  its folder  -          `new` is MADE, or `old` names the folder in `attic` that has its .git
    """

    time: float
    kind: Kind
    path: str
    name: str
    old: str
    new: str


AS_COMMITTED, MADE = "=", "made"
# The name of an entry that mends a file of a `.git`. That is never taken back. Other files have no name.
REPAIR = "repair"


class Log:
    """A turn as it was read."""

    def __init__(self, path: Path) -> None:
        self.path, self.entries, self.is_finished = path, list[Entry](), False
        # By digest: where the content starts, its size, and the time at which the file was modified.
        self.contents: dict[str, tuple[int, int, int]] = {}
        with path.open("rb") as file:
            self.turn = _header(file)
            self.end, size = file.tell(), os.fstat(file.fileno()).st_size
            latest, failed = dict[tuple[str, ...], int](), set[int]()
            while (line := file.readline()).endswith(b"\n"):
                try:
                    first, *rest = json.loads(line)
                except ValueError:  # a power cut leaves zeros
                    break
                if first == "content":
                    if (start := file.tell()) + rest[1] > size:
                        break
                    self.contents[rest[0]] = start, rest[1], rest[2]
                    file.seek(rest[1], os.SEEK_CUR)
                elif first == "finished":
                    self.is_finished = True
                elif first == "failed":
                    failed.add(latest.pop(tuple(rest), -1))
                else:
                    latest[tuple(rest[:3])] = len(self.entries)
                    self.entries.append(Entry(first, *rest))
                self.end = file.tell()
        self.entries = [each for at, each in enumerate(self.entries) if at not in failed]

    def has(self, version: str) -> bool:
        return versions.digest_of(version) in self.contents

    @contextlib.contextmanager
    def opened(self, path: str, version: str) -> Iterator[Item]:
        """A content that it has. Raises HeldError if that is damaged."""
        start, size, modified = self.contents[versions.digest_of(version)]
        with (
            self.path.open("rb") as file,
            io.BytesIO() if size <= CHUNK else tempfile.TemporaryFile(dir=self.path.parent) as copy,
        ):
            chunks = (
                os.pread(file.fileno(), min(CHUNK, size - at), start + at) for at in range(0, size, CHUNK)
            )
            if versions.digest_of(versions.of("", chunks, copy)) != versions.digest_of(version):
                raise HeldError("its copy is damaged")
            copy.flush()
            yield Item(path, version, copy, modified)


def _header(file: IO[bytes]) -> Turn:
    try:
        turn = msgspec.convert(json.loads(file.readline()), Turn)
    except ValueError as error:
        raise SbxError(f"{file.name} is damaged: {error}", "move it away") from None
    if turn.format > FORMAT:
        raise SbxError(f"{file.name} was written by a newer sbx (format {turn.format})", "upgrade sbx")
    return turn


class Runs(Document, kw_only=True):
    # When the project's last `sbx run` began, whether or not it changed anything.
    last: float = 0


class Running(SandboxDocument, kw_only=True):
    """The sessions of a sandbox's runs that have yet to end. Their turns never expire."""

    NAME: ClassVar[str] = "running.json"

    sessions: list[str] = []


def _is_running(turn: Turn) -> bool:
    """Whether the program that made the turn has yet to end, even if its sandbox is suspended."""
    try:
        return bool(turn.session) and turn.session in Running.of(sandboxes.by_id(turn.sandbox_id)).sessions
    except FileNotFoundError:
        return False


class Journal:
    def __init__(self, project: str) -> None:
        self.project, self.checkpoints = project, Store(project)
        self.folder = self.checkpoints.turns

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.log"

    def attic(self, number: int) -> Path:
        """For what a turn keeps as a whole folder."""
        return self.folder / f"{number}.attic"

    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.log") if path.stem.isdigit())

    def turn(self, number: int) -> Turn:
        with self.path(number).open("rb") as file:
            return _header(file)

    def logs(self, since: float = 0) -> Iterator[Log]:
        """Those that were written to since that time. The newest is first."""
        for number in reversed(self.numbers()):
            with contextlib.suppress(FileNotFoundError):
                if self.path(number).stat().st_mtime >= since - 1:
                    yield Log(self.path(number))

    def last_run(self) -> float:
        return Runs.load_or_new(self.folder / "runs.json").last

    def note_run(self) -> None:
        Runs(last=time.time()).save(paths.private(self.folder) / "runs.json")
        os.utime(self.checkpoints.folder)

    def create(self, turn: Turn) -> Turn:
        with self.checkpoints.numbering() as last:
            began, folder = turn.time or time.time(), self._folder_mark()
            turn = msgspec.structs.replace(turn, number=last + 1, time=began, folder=folder)
            files.write_atomic(self.path(turn.number), json.dumps(msgspec.to_builtins(turn)).encode() + b"\n")
        os.utime(self.checkpoints.folder)  # `prune` goes by this time
        return turn

    def _folder_mark(self) -> tuple[str, int]:
        born = identity_of(self.project).partition(":")[2] if sys.platform == "linux" else ""
        return self.project, int(born or 0)

    def is_of_other_folder(self, turn: Turn) -> bool:
        """Whether the folder that it changed has been replaced, as by a fresh clone."""
        (then, born), (path, now) = turn.folder, self._folder_mark()
        return then == path and 0 != born != now != 0

    def continued(self, turn: Turn) -> Turn:
        """With its number, if it got one just before its writer was killed."""
        for number in () if turn.number else self.numbers()[-3:]:
            with contextlib.suppress(FileNotFoundError, SbxError):
                found = self.turn(number)
                if (found.sandbox_id, found.time) == (turn.sandbox_id, turn.time):
                    return found
        return turn

    def expire(self, excess: int = 0) -> None:
        """Remove turns that are too old, and the oldest until `excess` bytes are free. The last one stays."""
        for number in self.numbers()[:-1]:
            with contextlib.suppress(FileNotFoundError, SbxError):
                found = self.path(number).stat()
                is_due = time.time() - found.st_mtime > (_MIN_AGE if excess > 0 else MAX_AGE)
                if is_due and not files.is_locked(self.path(number)) and not _is_running(self.turn(number)):
                    excess -= files.total_size([self.path(number), self.attic(number)])
                    shutil.rmtree(self.attic(number), ignore_errors=True)
                    self.path(number).unlink()

    def make_room(self, needed: int) -> int:
        """Returns how many bytes are free then."""
        settings = load_settings()

        def free() -> int:
            on_disk = shutil.disk_usage(self.folder).free - settings.limits.host_reserve
            used = files.total_size([*map(self.path, self.numbers()), *self.folder.glob("*.attic")])
            return min(on_disk, settings.files.checkpoint_size - used)

        self.expire(needed - free())
        return free()


def is_in_use(folder: Path) -> bool:
    """Whether a folder of checkpoints has a turn that is recent, being written, or of a running program."""
    for path in folder.glob("turns/*.log"):
        with contextlib.suppress(FileNotFoundError, SbxError), path.open("rb") as file:
            is_recent = time.time() - path.stat().st_mtime <= MAX_AGE
            if is_recent or files.is_locked(path) or _is_running(_header(file)):
                return True
    return False


class Recorder:
    """Adds to one turn. Its file is made when there is something to say."""

    def __init__(self, journal: Journal, turn: Turn) -> None:
        """A `turn` that has a number is continued."""
        self.journal, self.turn = journal, turn
        self._file: IO[bytes] | None = None
        self._kept: set[str] = set()
        self._room = 0

    def _open(self) -> IO[bytes]:
        if not self._file:
            if not (self.turn.number and self.journal.path(self.turn.number).exists()):
                self.turn = self.journal.create(self.turn)
            self._file = self.journal.path(self.turn.number).open("r+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            log = Log(self.journal.path(self.turn.number))
            self._kept = set(log.contents)
            self._file.truncate(self._file.seek(log.end))
        return self._file

    def attic(self) -> Path:
        self._open()
        return paths.private(self.journal.attic(self.turn.number))

    def _append(self, record: Collection[object], item: Item | None = None) -> None:
        """All or nothing, so that a full disk cannot make later records unreadable."""
        file = self._open()
        start, line, size = file.tell(), json.dumps(record).encode() + b"\n", item.size() if item else 0
        try:
            if item and size > CHUNK:
                file.write(line)
                for chunk in item.chunks():
                    versions.write_sparse(file, chunk)
            else:
                file.write(line + item.data() if item else line)
            if file.tell() != start + len(line) + size:
                raise HeldError(NO_ROOM)
        except BaseException:
            file.truncate(file.seek(start))
            raise

    def add(self, kind: Kind, path: str, name: str, old: str, new: str) -> None:
        self._append(Entry(time.time(), kind, path, name, old, new))

    def cancel(self, kind: Kind, path: str, name: str = "") -> None:
        with contextlib.suppress(OSError, HeldError):
            self._append(("failed", kind, path, name))

    @contextlib.contextmanager
    def attempt(
        self,
        kind: Kind,
        path: str,
        name: str,
        old: str,
        new: str,
        failure: type[BaseException] = BaseException,
    ) -> Iterator[None]:
        """Record the change that the block makes. After a `failure` it counts as not made."""
        self.add(kind, path, name, old, new)
        try:
            yield
        except failure:
            self.cancel(kind, path, name)
            raise

    def finish(self) -> None:
        self._append(("finished",))

    def has(self, version: str) -> bool:
        return versions.digest_of(version) in self._kept

    def keep(self, item: Item) -> None:
        """Raises HeldError or OSError if there is no room."""
        self._open()
        if self.has(item.version):
            return
        if (size := item.size()) > self._room:
            self._room = self.journal.make_room(size)
            if size > self._room:
                raise HeldError(NO_ROOM)
        self._append(("content", versions.digest_of(item.version), size, item.modified), item)
        self._room -= size
        self._kept.add(versions.digest_of(item.version))

    def flush(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


class Contents:
    """Finds a file's content by its version: in the journal, in the checkpoints, or in the project."""

    def __init__(self, logs: Sequence[Log], store: Store, project: Reader | None = None) -> None:
        self.logs, self._store, self._project = logs, store, project

    @contextlib.contextmanager
    def opened(self, path: str, version: str) -> Iterator[Item]:
        """Raises HeldError if there is no sound copy."""
        if not version or versions.is_folder(version):
            yield Item(path, version)
            return
        with contextlib.ExitStack() as held:
            yield self._find(path, version, held)

    def _find(self, path: str, version: str, held: contextlib.ExitStack) -> Item:
        why = "its content was not kept"
        sources: list[Log | Store] = [log for log in self.logs if log.has(version)]
        for source in (*sources, self._store):
            try:
                return held.enter_context(source.opened(path, version))
            except HeldError as error:
                why = str(error)
            except FileNotFoundError:
                continue
        if self._project and (item := self._project.read(path)).content:
            held.enter_context(item.content)
            if versions.digest_of(item.version) == versions.digest_of(version):
                return item._replace(version=version)
        raise HeldError(why)

    def data(self, path: str, version: str, limit: int) -> bytes | None:
        """None if it cannot be had, or is larger."""
        with contextlib.suppress(HeldError, OSError), self.opened(path, version) as item:
            return item.data() if item.size() <= limit else None
        return None
