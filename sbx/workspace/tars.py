"""Tar streams, read and written in constant memory. What is read comes from a guest."""

import contextlib
import io
import os
import tarfile
from collections.abc import Iterator
from typing import IO, BinaryIO, cast

from sbx.text import one_line
from sbx.workspace.guest_scripts import TransferLimit, bad_reply

_CHUNK = 1 << 18
_MAX_HEADER = 1 << 20
# What an entry costs on disk even when it is empty.
_BLOCK = 4096


class Writer:
    """tarfile's own writer keeps every entry in memory, and reports no progress within a file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def header(self, name: str, kind: bytes, mode: int, size: int = 0, time: int = 0, link: str = "") -> None:
        entry = tarfile.TarInfo(name)
        entry.type, entry.mode, entry.size, entry.mtime, entry.linkname = kind, mode, size, time, link
        self._stream.write(entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape"))

    def content(self, file: IO[bytes], size: int) -> Iterator[int]:
        """Yields the size of each piece as it goes."""
        left = size
        while left:
            if not (chunk := file.read(min(left, _CHUNK))):
                raise EOFError
            self._stream.write(chunk)
            left -= len(chunk)
            yield len(chunk)
        self._stream.write(bytes(-size % tarfile.BLOCKSIZE))

    def add(self, name: str, source: bytes | IO[bytes]) -> None:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.header(name, tarfile.REGTYPE, 0o644, size)
        sum(self.content(file, size))

    def finish(self) -> None:
        self._stream.write(bytes(tarfile.RECORDSIZE))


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


def entries(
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
