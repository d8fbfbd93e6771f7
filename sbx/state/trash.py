"""Removed sandboxes that can still be brought back.

An entry is the sandbox's folder, renamed to trash/TIME-ID. That takes no space, so it works on a full disk.
"""

import re
import time
from pathlib import Path

from msgspec.structs import asdict

from sbx.errors import SbxError
from sbx.state import paths
from sbx.state.sandbox import SandboxRecord

_ENTRY = re.compile(r"([0-9]+)-(.+)")


class Trashed(SandboxRecord, kw_only=True):
    # In nanoseconds since 1970.
    removed: int

    @property
    def folder(self) -> Path:
        return top() / f"{self.removed}-{self.id}"


def top() -> Path:
    return paths.data_dir() / "trash"


def unreadable(sandbox_id: str) -> SandboxRecord:
    """Stands in for a record that is damaged or missing. Its folder may hold work all the same."""
    return SandboxRecord(id=sandbox_id, name=sandbox_id, project="", workspace="none", created=0)


def put(sandbox: SandboxRecord) -> None:
    """Call it under the catalogue lock."""
    sandbox.folder.rename(paths.private(top()) / f"{time.time_ns()}-{sandbox.id}")


def entries() -> list[Trashed]:
    """The newest first."""
    found = []
    for folder in top().glob("*"):
        if named := _ENTRY.fullmatch(folder.name):
            try:
                record = SandboxRecord.load(folder / "sandbox.json")
            except (OSError, SbxError):
                record = unreadable(named[2])
            record.id = named[2]
            found.append(Trashed(**asdict(record), removed=int(named[1])))
    return sorted(found, key=lambda each: -each.removed)
