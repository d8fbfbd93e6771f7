"""Removed snapshots that can still be brought back.

An entry is the snapshot's folder, renamed to removed-snapshots/TIME-ID in its sandbox's folder. It has links
of its own to its layers, so it stays whole whatever happens to the disk.
"""

import re
from pathlib import Path
from typing import ClassVar, NamedTuple

from sbx.errors import SbxError
from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord

_ENTRY = re.compile(r"([0-9]+)-(.+)")


class Removal(Document, kw_only=True):
    """Where the snapshot stood in the tree. It is stored in the entry."""

    NAME: ClassVar[str] = "removal.json"

    # Its id, if its manifest could not be read.
    label: str
    children: list[str] = []
    # Whether the present state descended directly from it, and the machine's rollbacks until then.
    was_head: bool = False
    rollbacks: int = 0


class TrashedSnapshot(NamedTuple):
    sandbox: SandboxRecord
    id: str
    # In nanoseconds since 1970.
    removed: int
    removal: Removal

    @property
    def folder(self) -> Path:
        return top(self.sandbox) / f"{self.removed}-{self.id}"

    @property
    def name(self) -> str:
        return f"{self.sandbox.name}/{self.removal.label}"


def top(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "removed-snapshots"


def entries(sandbox: SandboxRecord) -> list[TrashedSnapshot]:
    """The newest first."""
    found = []
    for folder in top(sandbox).glob("*"):
        if named := _ENTRY.fullmatch(folder.name):
            try:
                removal = Removal.load(folder / Removal.NAME)
            except (OSError, SbxError):
                removal = Removal(label=named[2])
            found.append(TrashedSnapshot(sandbox, named[2], int(named[1]), removal))
    return sorted(found, key=lambda each: -each.removed)


def matching(sandbox: SandboxRecord, label: str) -> list[TrashedSnapshot]:
    """Those of that label or id. The newest first."""
    return [each for each in entries(sandbox) if label in (each.removal.label, each.id)]
