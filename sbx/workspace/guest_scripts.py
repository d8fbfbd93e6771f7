"""Running the jobs of `scripts/` in a guest, with archives and packs streamed to and from them.

Archives are read and written in constant memory. What is read comes from a guest, and is not trusted.
"""

import contextlib
import io
import os
import tarfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, BinaryIO, cast

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.config.settings import load_settings

# Takes a job's name, a command, its input and where its output goes. Returns status, output and errors.
Run = Callable[[str, list[str], bytes | BinaryIO, BinaryIO | None], tuple[int, bytes, bytes]]

COPY_JOBS = ("copy_in", "copy_out")
_SCRIPTS = Path(__file__).with_name("scripts")
_CHUNK = 1 << 18
# Seconds to wait for the error message of a job whose output ended early.
_ERROR_TIMEOUT = 30
_MAX_HEADER = 1 << 20
# What an entry costs on disk even when it is empty.
_BLOCK = 4096
TAR_END = bytes(tarfile.RECORDSIZE)


def bad_reply(what: str) -> SbxError:
    return SbxError(f"the sandbox sent {what}", "sbx stopped there; look at it with `sbx run shell`")


class TransferLimit:
    """A limit on the bytes that a guest may send. By default it is the user's setting."""

    def __init__(
        self, limit: int | None = None, hint: str = "raise max_transfer under [files] in config.toml"
    ) -> None:
        self.limit = self.left = load_settings().files.max_transfer if limit is None else limit
        self._hint = hint

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise SbxError(
                f"the sandbox has more to send than the limit of {show_size(self.limit)}", self._hint
            )

    def copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while chunk := source.read(_CHUNK):
            self.spend(len(chunk))
            target.write(chunk)


class GuestScripts:
    def __init__(self, run: Run, root: str) -> None:
        self._run, self._root = run, root
        # For all that one command fetches.
        self.limit = TransferLimit()
        # For the error of a job that fails.
        self.hint = "look at it with `sbx run shell`"

    def guest_path(self, inside: str) -> str:
        return f"{self._root}/{inside}" if inside else self._root

    def call(
        self, job: str, *args: str, stdin: bytes | BinaryIO = b"", stdout: BinaryIO | None = None
    ) -> bytes:
        script = "copy" if job in COPY_JOBS else "clone"
        text = "".join((_SCRIPTS / f"{name}.sh").read_text() for name in ("common", script))
        argv = ["bash", "-c", text + '"job_$0" "$@"', job, *args]
        status, printed, said = self._run(job, argv, stdin, stdout)
        if status:
            if b"No space left on device" in said:
                raise SbxError(
                    "the sandbox's disk is full", "give it more with --disk, or `sbx resize --disk`"
                )
            last = " ".join(said[-2000:].decode(errors="replace").splitlines()[-3:])
            raise SbxError(f"in the sandbox: {one_line(last) or f'status {status}'}", self.hint)
        return printed

    def send(self, job: str, *args: str, write: Callable[[BinaryIO], object]) -> bytes:
        """Run a job on what `write` produces."""
        theirs, ours = _pipe()
        outcome = _in_thread(theirs, lambda: self.call(job, *args, stdin=theirs))
        # If the job stops reading, its own error says why.
        with contextlib.suppress(BrokenPipeError), ours:
            write(ours)
        return outcome.result()

    @contextlib.contextmanager
    def receive(self, job: str, *args: str, stdin: bytes = b"") -> Iterator[BinaryIO]:
        ours, theirs = _pipe()
        outcome = _in_thread(theirs, lambda: self.call(job, *args, stdin=stdin, stdout=theirs))
        with ours:
            try:
                yield ours
            except EOFError:
                with contextlib.suppress(TimeoutError):
                    outcome.result(_ERROR_TIMEOUT)
                raise bad_reply("an answer that ends early") from None
            if len(ours.read(_CHUNK)) == _CHUNK:  # an archive is padded, but by less
                raise bad_reply("more than was asked for")
        outcome.result()


def _in_thread(end: BinaryIO, work: Callable[[], bytes]) -> Future[bytes]:
    """A daemon thread, because an executor would wait at exit for a job that hangs."""
    outcome: Future[bytes] = Future()

    def run() -> None:
        try:
            with end:
                printed = work()
            outcome.set_result(printed)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def write_tar_entry(
    stream: BinaryIO,
    name: str,
    content: bytes | BinaryIO = b"",
    mode: int = 0o644,
    time: int = 0,
    kind: bytes = tarfile.REGTYPE,
    link: str = "",
    progress: Callable[[int], object] = lambda size: None,
) -> None:
    """tarfile's own writer keeps every entry in memory, and reports no progress within a file."""
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    left = len(content) if isinstance(content, bytes) else os.fstat(content.fileno()).st_size
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.size, entry.mtime, entry.linkname = kind, mode, left, time, link
    stream.write(entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape"))
    while left:
        if not (chunk := file.read(min(left, _CHUNK))):
            raise EOFError
        stream.write(chunk)
        left -= len(chunk)
        progress(len(chunk))
    stream.write(bytes(-entry.size % tarfile.BLOCKSIZE))


class _LimitedReader(io.RawIOBase):
    """Limits how much tarfile may read, because it loads a header of any stated length into memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.remaining = _MAX_HEADER

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.remaining -= len(data)
        if self.remaining < 0:
            raise bad_reply("an archive with an overlong header")
        return data


def tar_entries(
    stream: BinaryIO, transfer_limit: TransferLimit
) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
    """Each entry with its content. Raises EOFError if the archive ends early."""
    metered = _LimitedReader(stream)
    with _parsing():
        archive = tarfile.open(fileobj=cast(BinaryIO, metered), mode="r|", encoding="utf-8")  # noqa: SIM115
    while True:
        with _parsing():
            entry = archive.next()
        if entry is None:
            return
        archive.members.clear()  # type: ignore[attr-defined]
        if entry.size < 0 or entry.issparse() or archive.pax_headers:
            raise bad_reply(f"an archive with a strange entry, {one_line(entry.name, 200)}")
        transfer_limit.spend(max(entry.size, _BLOCK))
        metered.remaining = entry.size + _MAX_HEADER
        pieces = _pieces(archive, entry)
        yield entry, pieces
        for _ in pieces:
            pass
        metered.remaining = _MAX_HEADER


def _pieces(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Iterator[bytes]:
    if entry.isreg() and (file := archive.extractfile(entry)):
        with _parsing():
            yield from iter(lambda: file.read(_CHUNK), b"")


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
        raise EOFError from None
