"""Digests of a snapshot's files, to detect damage before it is restored."""

import hashlib
from pathlib import Path

from blake3 import blake3

from sbx.errors import SbxError
from sbx.state import files
from sbx.vm.records import FileDigest
from sbx.vm.snapshots import MEMORY, Snapshot

# A larger layer is read again only when its size or time has changed, so that resuming stays quick.
_ALWAYS_READ = 64 << 20


class DamagedError(SbxError):
    """Saved state is not what was saved."""


def digest(path: Path) -> str:
    """Read piece by piece, since a mapping would count as the supervisor's own memory."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]


def unchanged(path: Path, recorded: FileDigest) -> bool:
    found = path.stat()
    return (found.st_size, found.st_mtime_ns) == (recorded.size, recorded.modified)


def record_digests(snapshot: Snapshot, folder: Path, known: dict[str, FileDigest]) -> None:
    """Flush and hash the files, and write the manifest. `known` has the digests of layers hashed before."""
    for name in (*snapshot.disk_files, *([MEMORY] if snapshot.hardware else [])):
        path = folder / name
        if name != MEMORY and name in known:
            snapshot.digests[name] = known[name]
            continue
        files.sync(path)
        found = path.stat()
        snapshot.digests[name] = FileDigest(found.st_size, found.st_mtime_ns, digest(path))
    snapshot.checksum = snapshot.expected_checksum()
    snapshot.write(folder)


def verify(snapshot: Snapshot, folder: Path, memory_too: bool) -> None:
    """Raises DamagedError. Loading checks the memory's digest in any case, as it copies."""
    if snapshot.checksum != snapshot.expected_checksum():
        raise DamagedError(f"the manifest in {folder} has been altered")
    for name, recorded in snapshot.digests.items():
        path = folder / name
        if not path.is_file():
            raise DamagedError(f"{path} is missing")
        if path.stat().st_size != recorded.size:
            raise DamagedError(f"{path} has been altered or cut short")
        read = (
            memory_too if name == MEMORY else recorded.size <= _ALWAYS_READ or not unchanged(path, recorded)
        )
        if read and digest(path) != recorded.digest:
            raise DamagedError(f"{path} has been altered")
