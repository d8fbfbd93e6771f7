"""Stored files: atomic writes, lock files, JSON documents with a version, disk space and the log of bugs."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar, Protocol, Self, TypeVar

import msgspec

from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.version import __version__

T = TypeVar("T")


@contextlib.contextmanager
def staging(target: Path, unique: bool = False) -> Iterator[Path]:
    """A temporary path for a file or folder, renamed to `target` if the block succeeds and removed if not.

    The name is fixed, so that the next writer or `sbx prune` removes what a killed one left. Writers that
    hold no lock on `target` need a `unique` name.
    """
    suffix = f"{os.urandom(4).hex()}.tmp" if unique else "draft"
    temporary = target.with_name(f".{target.name}.{suffix}")
    _remove(temporary)
    try:
        yield temporary
        temporary.replace(target)
    finally:
        _remove(temporary)


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """Like `staging`, with the folder already made, and the rename flushed to disk."""
    paths.private(target.parent)
    with staging(target) as temporary:
        temporary.mkdir(mode=0o700)
        yield temporary
    sync(target.parent)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[str]:
    """A temporary folder. Those that killed processes left are removed first, unless one is in use."""
    import tempfile

    with (parent / "scratch.lock").open("ab") as lock:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for left in parent.glob("scratch-*"):
                _remove(left)
        fcntl.flock(lock, fcntl.LOCK_SH)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as folder:
            yield folder


def _remove(path: Path) -> None:
    if os.path.isdir(path) and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes, mode: int = 0o600) -> None:
    try:
        with (
            staging(path, unique=True) as temporary,
            open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
        ):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    sync(path.parent)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def share(source: Path | str, target: Path | str) -> None:
    """Hard-link a file that never changes, or copy it where a link is not possible."""
    try:
        os.link(source, target)
    except FileExistsError:
        return
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        with staging(Path(target)) as temporary:
            shutil.copy2(source, temporary)
            sync(temporary)


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Hold a lock file. The kernel releases it when the process dies, so it is never stale."""
    while True:
        handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if on_wait:
                    on_wait()
                fcntl.flock(handle, fcntl.LOCK_EX)
            # The previous holder may have removed the file, and a lock on a removed file excludes nobody.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(handle)):
                yield
                return
        finally:
            os.close(handle)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class _Header(msgspec.Struct):
    format: int


class Document(msgspec.Struct, kw_only=True):
    """A JSON file. Subclasses raise FORMAT, and add a migration, when old readers would misread it."""

    FORMAT: ClassVar[int] = 1
    format: int = 1

    @classmethod
    def load(cls, path: Path) -> Self:
        """Raises FileNotFoundError when absent. A newer or damaged file is reported and left alone."""
        return cls.decode(path.read_bytes(), path)

    @classmethod
    def decode(cls, data: bytes, source: Path | str) -> Self:
        try:
            found = cls._decode(data, _Header).format
            if found > cls.FORMAT:
                raise SbxError(f"{source} was written by a newer sbx (format {found})", "upgrade sbx")
            return cls._decode(data, cls)
        except (msgspec.DecodeError, ValueError) as error:
            raise SbxError(f"{source} is damaged: {error}", "repair it, or move it away") from None

    @staticmethod
    def _decode(data: bytes, kind: type[T]) -> T:
        return msgspec.json.decode(data, type=kind)

    def _encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self))

    @classmethod
    def load_or_new(cls, path: Path) -> Self:
        try:
            return cls.load(path)
        except FileNotFoundError:
            return cls()

    @classmethod
    def load_each(cls, found: Iterable[Path]) -> Iterator[Self]:
        """For a listing, which one damaged file must not end. One that was removed meanwhile is skipped."""
        for path in found:
            try:
                yield cls.load(path)
            except FileNotFoundError:
                continue
            except SbxError as error:
                events.warn(error)

    def save(self, path: Path) -> None:
        self.format = self.FORMAT
        write_atomic(path, self._encode() + b"\n")

    @classmethod
    @contextlib.contextmanager
    def edit(cls, path: Path) -> Iterator[Self]:
        """Read, change and write back under a lock. Nothing is written if the block fails."""
        with locked(path.with_name(f".{path.name}.lock")):
            document = cls.load_or_new(path)
            yield document
            document.save(path)


class NamesDocument(Document, kw_only=True):
    """One that holds names of files. They need not be UTF-8, which only the json module can carry."""

    @staticmethod
    def _decode(data: bytes, kind: type[T]) -> T:
        return msgspec.convert(json.loads(data), kind)

    def _encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=2).encode()


class HasFolder(Protocol):
    """A sandbox. Its own class cannot be named here, since it is a Document."""

    @property
    def folder(self) -> Path: ...


class SandboxDocument(Document, kw_only=True):
    """A document that is stored as NAME in a sandbox's folder."""

    NAME: ClassVar[str]

    @classmethod
    def file(cls, sandbox: HasFolder) -> Path:
        return sandbox.folder / cls.NAME

    @classmethod
    def of(cls, sandbox: HasFolder) -> Self:
        return cls.load_or_new(cls.file(sandbox))

    @classmethod
    def editing(cls, sandbox: HasFolder) -> contextlib.AbstractContextManager[Self]:
        return cls.edit(cls.file(sandbox))

    def store(self, sandbox: HasFolder) -> None:
        self.save(self.file(sandbox))


# The device and inode of each file, since many names may share one.
Counted = set[tuple[int, int]]


def _files(folder: str | Path) -> Iterator[os.stat_result]:
    try:
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode):
            yield found
            return
        names = os.listdir(folder)
    except OSError:
        return  # it went while it was being counted
    for name in names:
        yield from _files(f"{folder}/{name}")


def total_size(places: Iterable[Path], counted: Counted | None = None) -> int:
    """Each file counts once. `counted` are those that earlier calls have had."""
    counted = set() if counted is None else counted
    size = 0
    for each in (each for place in places for each in _files(place)):
        if (key := (each.st_dev, each.st_ino)) not in counted:
            counted.add(key)
            size += each.st_blocks * 512
    return size


def own_size(places: Iterable[Path]) -> int:
    """What removing these would free."""
    return max(own_size_so_far(places), default=0)


def own_size_so_far(places: Iterable[Path]) -> Iterator[int]:
    """What removing the first would free, then the first two, and so on."""
    seen: dict[tuple[int, int], int] = {}
    freed = 0
    for place in places:
        for each in _files(place):
            key = each.st_dev, each.st_ino
            seen[key] = seen.get(key, 0) + 1
            if seen[key] == each.st_nlink:
                freed += each.st_blocks * 512
        yield freed


def report_bug(error: BaseException) -> SbxError:
    """Log an unexpected error with its traceback, and return what to tell the user."""
    import traceback

    bug = f"unexpected {type(error).__name__}: {error}"
    try:
        path = paths.log_dir() / "errors.log"
        with path.open("a") as log:
            log.write(f"{time.ctime()} sbx {__version__}\n{''.join(traceback.format_exception(error))}\n")
    except (OSError, SbxError):
        return SbxError(bug, "this is a bug in sbx; please report it")
    return SbxError(bug, f"this is a bug in sbx; please report it with the end of {path}")
