"""An image as one file: a zstd-compressed tar of an index, then the files that it lists, in its order.

An archive holds only what runs inside the guest. The programs that run on the host, and the registry hosts
that the `packages` preset allows, always come from Debian's signed packages.
"""

import contextlib
import hashlib
import io
import re
import shutil
import struct
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, cast

import msgspec
import zstandard

from sbx.base import events, files, paths
from sbx.base.arch import Name
from sbx.base.errors import SbxError, disk_full
from sbx.http import transports
from sbx.images import store
from sbx.images.store import Image, Manifest

FORMAT = 1
INDEX = "sbx-image.json"
_BOOT_FILES = ["vmlinuz", "boot.cpio"]
_MAX_INDEX = 64 * 1024
_MAX_LAYERS = 32
_CHUNK = 1 << 20

_QCOW2 = struct.Struct(">4sIQIIQI24xI8xQ")
_EXTERNAL_DATA = 1 << 2
# Compression type and extended L2 entries. Dirty, corrupt and whatever comes next are refused.
_HARMLESS_FEATURES = 1 << 3 | 1 << 4


def _fault(header: bytes) -> str | None:
    """A qcow2 file can name other files, which QEMU would open on the host and hand to the guest."""
    if len(header) < _QCOW2.size or not header.startswith(b"QFI\xfb"):
        return "is not in qcow2 format"
    _, version, backing_at, backing_length, _, _, cipher, snapshots, features = _QCOW2.unpack_from(header)
    if backing_at or backing_length:
        return "names a backing file"
    if version != 3:
        return f"is qcow2 version {version}, not 3"
    if features & _EXTERNAL_DATA:
        return "names an external data file"
    if cipher or snapshots or features & ~_HARMLESS_FEATURES:
        return "is encrypted, holds snapshots or was not closed cleanly"
    return None


class ArchiveFile(msgspec.Struct):
    name: str
    size: int
    sha256: str


class ArchiveIndex(msgspec.Struct):
    format: int
    name: str = ""
    description: str = ""
    disk_format: str = "qcow2"
    # The kernel's two files, then the disks, the base first.
    files: list[ArchiveFile] = []
    # When its kernel and base system were installed.
    built: float | None = None
    arch: Name = "x86-64"


def _digest(index: bytes) -> str:
    return f"sha256:{hashlib.sha256(index).hexdigest()}"


def export(image: Image, name: str, target: Path) -> str:
    """Returns the digest of the index, which covers every byte of every file."""
    manifest = image.manifest
    sources = [image.folder / each for each in (*_BOOT_FILES, *manifest.layers)]
    names = [*_BOOT_FILES, *(f"disk-{number}.qcow2" for number in range(len(manifest.layers)))]
    entries = [
        ArchiveFile(each, path.stat().st_size, store.file_digest(path))
        for each, path in zip(names, sources, strict=True)
    ]
    index = msgspec.json.encode(
        ArchiveIndex(
            FORMAT, name, manifest.description, files=entries, built=manifest.built, arch=manifest.arch
        )
    )
    with (
        files.staging(target, unique=True) as temporary,
        temporary.open("xb") as file,
        zstandard.ZstdCompressor(threads=-1).stream_writer(file) as packed,
        tarfile.open(fileobj=packed, mode="w|", format=tarfile.GNU_FORMAT, bufsize=_CHUNK) as tar,
    ):
        _add(tar, INDEX, len(index), io.BytesIO(index))
        for entry, path in zip(entries, sources, strict=True):
            with path.open("rb") as source:
                _add(tar, entry.name, entry.size, source)
    return _digest(index)


def _add(tar: tarfile.TarFile, name: str, size: int, source: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    tar.addfile(member, source)


class Reader:
    """Reads the tar headers itself: tarfile would obey extended headers.

    No name in the archive becomes a path.
    """

    def __init__(self, path: Path | str, stream: IO[bytes]) -> None:
        self._path = path
        self._stream = stream
        index = b"".join(self._member(INDEX, range(_MAX_INDEX)))
        self.digest = _digest(index)
        try:
            self.index = msgspec.json.decode(index, type=ArchiveIndex)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._refusal(f"its index is damaged: {error}") from None
        if self.index.format > FORMAT:
            raise SbxError(f"{path} was written by a newer sbx (format {self.index.format})", "upgrade sbx")
        names = [entry.name for entry in self.index.files]
        disks = [f"disk-{number}.qcow2" for number in range(min(len(names) - 2, _MAX_LAYERS))]
        if not disks or names != _BOOT_FILES + disks or self.index.disk_format != "qcow2":
            raise self._refusal("it must hold a kernel, an initramfs and qcow2 disks, and nothing else")

    def check_digest(self, expected: str) -> None:
        digits = expected.strip().lower().removeprefix("sha256:")
        if not re.fullmatch("[0-9a-f]{64}", digits):
            raise SbxError(f"{expected!r} is not a digest", "give all that `sbx image export` printed")
        if self.digest != f"sha256:{digits}":
            raise SbxError(
                f"{self._path} has the digest {self.digest}", "it is not the image that you expect"
            )

    def unpack(self, folder: Path) -> dict[str, Path]:
        """Returns each file by its name in the image: the boot files, then the layers in order."""
        size = sum(max(entry.size, 0) for entry in self.index.files)
        if size > shutil.disk_usage(folder).free:
            raise disk_full(": the image does not fit")
        unpacked: dict[str, Path] = {}
        meter = transports.Meter(size, events.notice)
        for number, entry in enumerate(self.index.files):
            path, digest = folder / str(number), hashlib.sha256()
            with path.open("xb") as file:
                for chunk in self._member(entry.name, range(entry.size, entry.size + 1)):
                    digest.update(chunk)
                    file.write(chunk)
                    meter.add(len(chunk))
            if digest.hexdigest() != entry.sha256:
                raise self._refusal(f"{entry.name} does not match its digest")
            name = entry.name
            if name not in _BOOT_FILES:
                with path.open("rb") as disk:
                    fault = _fault(disk.read(_QCOW2.size))
                if fault:
                    raise SbxError(f"the disk {name} {fault}", "import only what `sbx image export` wrote")
                name = store.layer_name(entry.sha256)
            if name in unpacked:
                raise self._refusal("it holds the same disk twice")
            unpacked[name] = path
        return unpacked

    def _member(self, name: str, sizes: range) -> Iterator[bytes]:
        try:
            member = tarfile.TarInfo.frombuf(self._exactly(tarfile.BLOCKSIZE), "utf-8", "replace")
        except tarfile.TarError:
            raise self._refusal(f"{name} is missing") from None
        is_that_file = member.name == name and member.type == tarfile.REGTYPE
        if not is_that_file or member.size not in sizes or member.size < 0:
            raise self._refusal(f"{name} is missing, or is not what the index says")
        for start in range(0, member.size, _CHUNK):
            yield self._exactly(min(_CHUNK, member.size - start))
        self._exactly(-member.size % tarfile.BLOCKSIZE)

    def _exactly(self, count: int) -> bytes:
        data = b""
        try:
            while len(data) < count and (part := self._stream.read(count - len(data))):
                data += part
        except zstandard.ZstdError:
            raise self._refusal("it is damaged, or not compressed with zstd") from None
        if len(data) < count:
            raise self._refusal("it is cut short")
        return data

    def _refusal(self, cause: str) -> SbxError:
        return SbxError(
            f"{self._path} is not a usable image: {cause}",
            "fetch it again, or make it with `sbx image export`",
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with path.open("rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as stream:
        yield Reader(path, stream)


@contextlib.contextmanager
def downloading(url: str) -> Iterator[Reader]:
    """The index comes first, so a wrong digest shows before the rest is fetched."""
    hint = "check the URL and the network, and try again"
    with transports.download_client() as http, transports.download(http, url, hint) as chunks:
        body = SimpleNamespace(read=lambda _: next(chunks, b""))  # zstandard takes pieces of any size
        with zstandard.ZstdDecompressor().stream_reader(cast(IO[bytes], body)) as stream:
            yield Reader(transports.without_password(url), stream)


def install(reader: Reader, name: str) -> Image:
    """Check every byte, then install the image as `name`, replacing any other of that name."""
    with store.scratch_folder() as scratch:
        unpacked = reader.unpack(scratch)
        own = store.default_image()
        if not own.is_complete:
            from sbx.images.build import fetch_host_files

            events.notice(
                "Fetching the programs that run on the host, which never come from an image's author"
            )
            own = Image(paths.private(scratch / "host"))
            fetch_host_files(own.folder)
            Manifest(layers=[], created=0).save(own.folder / "image.json")
        layers = [each for each in unpacked if each not in _BOOT_FILES]
        built = min(max(reader.index.built, 1), time.time()) if reader.index.built else None
        description = reader.index.description[:200]
        return store.assemble(name, own, unpacked, layers, description, built, reader.index.arch)
