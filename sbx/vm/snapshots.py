"""Snapshots on disk. Templates are snapshots too.

A snapshot is a folder: snapshot.json, links to its layers, and usually `memory`. It is written under a
temporary name and renamed when complete. Only its label and parent change afterwards.

A removed one is renamed to removed-snapshots/TIME-ID in its sandbox's folder. It has links of its own to its
layers, so it stays whole whatever happens to the disk.
"""

import os
import re
import shutil
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import msgspec

from sbx.base.errors import SbxError, UsageError
from sbx.base.files import Document
from sbx.base.values import checked_name
from sbx.sandbox.record import SandboxRecord
from sbx.vm.records import FileDigest, Hardware, Slot, snapshots_dir

MEMORY = "memory"

_MANIFEST = "snapshot.json"
_TRASH_ENTRY = re.compile(r"([0-9]+)-(.+)")
_SUBCOMMANDS = ("create", "ls", "rm")


class Snapshot(Document, kw_only=True):
    id: str
    # None for an internal snapshot, made to suspend or to fork. That is removed after use.
    label: str | None = None
    parent: str | None = None
    created: float
    layers: list[str]
    disk: int
    slots: list[Slot] = []
    # None when only the disk was saved.
    hardware: Hardware | None = None
    # The sensitive MCP servers whose data it may hold.
    sensitive: list[str] = []
    digests: dict[str, FileDigest] = msgspec.field(default_factory=dict, name="seals")
    # Covers the fields that decide what a restore would run.
    checksum: str = ""

    @property
    def scope(self) -> Literal["memory+disk", "disk"]:
        return "memory+disk" if self.hardware else "disk"

    @property
    def disk_files(self) -> list[str]:
        return [*self.layers, *(slot.file for slot in self.slots)]

    @property
    def ram_name(self) -> str:
        """Of the file that forks map as their RAM. It is beside the snapshot, and in each new fork."""
        return f"ram-{self.digests[MEMORY].digest[:32]}"

    def expected_checksum(self) -> str:
        import hashlib

        fixed = (self.id, self.layers, self.disk, self.slots, self.hardware, self.sensitive, self.digests)
        return hashlib.sha256(msgspec.json.encode(fixed, order="sorted")).hexdigest()

    @classmethod
    def read(cls, folder: Path) -> "Snapshot":
        return cls.load(folder / _MANIFEST)

    def write(self, folder: Path) -> None:
        self.save(folder / _MANIFEST)


def new_id() -> str:
    return os.urandom(4).hex()


def folder_of(sandbox: SandboxRecord, snapshot_id: str) -> Path:
    return snapshots_dir(sandbox) / snapshot_id


def scan(sandbox: SandboxRecord) -> tuple[list[Snapshot], dict[str, SbxError]]:
    """The snapshots, oldest first, and by id the error of each that cannot be read."""
    found, unreadable = [], {}
    for folder in snapshots_dir(sandbox).glob("[!.]*"):
        try:
            found.append(Snapshot.read(folder))
        except FileNotFoundError:
            unreadable[folder.name] = SbxError(f"{folder} has no manifest", f"sbx snapshot rm {folder.name}")
        except SbxError as error:
            unreadable[folder.name] = error
    return sorted(found, key=lambda each: each.created), unreadable


def find(sandbox: SandboxRecord, label: str) -> Snapshot:
    found, unreadable = scan(sandbox)
    for snapshot in found:
        if snapshot.label and label in (snapshot.label, snapshot.id):
            return snapshot
    for error in unreadable.values():
        raise SbxError(f'snapshot "{label}" was not found, perhaps because {error.message}', error.hint)
    raise SbxError(f'sandbox "{sandbox.name}" has no snapshot "{label}"', "`sbx snapshot ls` lists them")


def checked_label(label: str) -> str:
    if label in _SUBCOMMANDS:
        raise UsageError(f'"{label}" is a subcommand, and cannot be a label', "choose another label")
    return checked_name(label, "snapshot")


def free_label(sandbox: SandboxRecord, wanted: str | None, stem: str = "snap") -> str:
    taken = {each.label for each in scan(sandbox)[0]}
    if wanted is None:
        return next(label for n in range(1, len(taken) + 2) if (label := f"{stem}-{n}") not in taken)
    if checked_label(wanted) in taken:
        raise SbxError(
            f'there is a snapshot "{wanted}" already', f"choose another label, or sbx snapshot rm {wanted}"
        )
    return wanted


def discard(folder: Path) -> None:
    """Remove a snapshot atomically, then free its space."""
    removed = folder.with_name(f".{folder.name}.gone")
    folder.rename(removed)
    shutil.rmtree(removed, ignore_errors=True)


class Removal(Document, kw_only=True):
    """Where the snapshot stood in the tree. It is stored with it in the trash."""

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
        return trash_dir(self.sandbox) / f"{self.removed}-{self.id}"

    @property
    def name(self) -> str:
        return f"{self.sandbox.name}/{self.removal.label}"


def trash_dir(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "removed-snapshots"


def in_trash(sandbox: SandboxRecord) -> list[TrashedSnapshot]:
    """The newest first."""
    found = []
    for folder in trash_dir(sandbox).glob("*"):
        if named := _TRASH_ENTRY.fullmatch(folder.name):
            try:
                removal = Removal.load(folder / Removal.NAME)
            except (OSError, SbxError):
                removal = Removal(label=named[2])
            found.append(TrashedSnapshot(sandbox, named[2], int(named[1]), removal))
    return sorted(found, key=lambda each: -each.removed)


def matching_in_trash(sandbox: SandboxRecord, label: str) -> list[TrashedSnapshot]:
    """Those of that label or id. The newest first."""
    return [each for each in in_trash(sandbox) if label in (each.removal.label, each.id)]
