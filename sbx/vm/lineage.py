"""Making, verifying, restoring and removing snapshots. No VM may be writing to the layers concerned."""

import hashlib
import shutil
import time
from pathlib import Path

import msgspec
from blake3 import blake3

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Container
from sbx.vm import disks, snapshots
from sbx.vm.records import FileDigest, Hardware, Machine, disks_dir, slots_dir, snapshots_dir
from sbx.vm.snapshots import MEMORY, Removal, Snapshot, TrashedSnapshot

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


def verify_digests(snapshot: Snapshot, folder: Path, memory_too: bool) -> None:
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


def build_on(sandbox: SandboxRecord, layers: list[str], sources: list[Path], size: int) -> list[str]:
    """A chain of `layers`, linked from `sources`, and a new top."""
    folder = paths.private(disks_dir(sandbox))
    disks.link_all(layers, sources, folder)
    return [*layers, disks.new_layer(folder, layers[-1], size)]


def point_at(sandbox: SandboxRecord, machine: Machine, snapshot: Snapshot) -> None:
    """Restore a snapshot atomically. Disk writes since the last snapshot are dropped."""
    folder = snapshots.folder_of(sandbox, snapshot.id)
    disks.link_all((slot.file for slot in snapshot.slots), [folder], paths.private(slots_dir(sandbox)))
    machine.layers = build_on(sandbox, snapshot.layers, [folder], snapshot.disk)
    machine.disk, machine.slots = snapshot.disk, list(snapshot.slots)
    machine.digests = dict(snapshot.digests)
    machine.head = snapshot.id if snapshot.label else snapshot.parent
    machine.resume_from = snapshot.id if snapshot.hardware else None
    machine.started = None
    machine.store(sandbox)


def describe(machine: Machine, label: str | None, hardware: Hardware | None) -> Snapshot:
    """A manifest of the machine as it is now. `complete` adds the files and their digests."""
    return Snapshot(
        id=snapshots.new_id(),
        label=label,
        parent=machine.head,
        created=time.time(),
        layers=list(machine.layers),
        disk=machine.disk,
        slots=list(machine.slots),
        hardware=hardware,
    )


def _keep_container(sandbox: SandboxRecord, snapshot: Snapshot, temporary: Path) -> None:
    """That record describes what is on the disk, so going back restores it too."""
    if snapshot.label:
        Container.of(sandbox).save(temporary / Container.NAME)


def complete(sandbox: SandboxRecord, machine: Machine, snapshot: Snapshot, temporary: Path) -> None:
    """Link the layers into a snapshot's temporary folder, and record their digests."""
    disks.link_all(snapshot.disk_files, [disks_dir(sandbox), slots_dir(sandbox)], temporary)
    _keep_container(sandbox, snapshot, temporary)
    record_digests(snapshot, temporary, machine.digests)
    machine.digests = {name: snapshot.digests[name] for name in snapshot.disk_files}


def duplicate(
    snapshot: Snapshot, source: Path, owner: SandboxRecord, label: str | None, parent: str | None
) -> Snapshot:
    """The same state under a new id. It shares every file."""
    verify_digests(snapshot, source, memory_too=False)
    copy = msgspec.structs.replace(snapshot, id=snapshots.new_id(), label=label, parent=parent)
    copy.checksum = copy.expected_checksum()
    with files.staging_folder(snapshots.folder_of(owner, copy.id)) as temporary:
        disks.link_all(copy.digests, [source], temporary)
        _keep_container(owner, copy, temporary)
        copy.write(temporary)
    return copy


def remove(sandbox: SandboxRecord, machine: Machine, removed: Snapshot, purge: bool = False) -> None:
    """Move it to the trash, unless `purge`. Its children take its parent as theirs."""
    folder = snapshots.folder_of(sandbox, removed.id)
    children = [each for each in snapshots.scan(sandbox)[0] if each.parent == removed.id]
    if not purge:
        removal = Removal(label=removed.label or removed.id, children=[each.id for each in children])
        removal.was_head, removal.rollbacks = machine.head == removed.id, machine.rollbacks
        removal.save(folder / Removal.NAME)
    for child in children:
        child.parent = removed.parent
        child.write(snapshots.folder_of(sandbox, child.id))
    if machine.head == removed.id:
        machine.head = removed.parent
        machine.store(sandbox)
    if machine.resume_from != removed.id:
        remove_folder(sandbox, removed.id, purge)
        return
    # The next start still needs it, so it only loses its label, and the trash gets links to its files.
    if not purge:
        with files.staging_folder(_new_entry(sandbox, removed.id)) as entry:
            disks.link_all([each.name for each in folder.glob("[!.]*")], [folder], entry)
    removed.label = None
    removed.write(folder)


def _new_entry(sandbox: SandboxRecord, snapshot_id: str) -> Path:
    return paths.private(snapshots.trash_dir(sandbox)) / f"{time.time_ns()}-{snapshot_id}"


def remove_folder(sandbox: SandboxRecord, snapshot_id: str, purge: bool) -> None:
    """Also for a snapshot that cannot be read."""
    folder = snapshots.folder_of(sandbox, snapshot_id)
    if purge:
        snapshots.discard(folder)
    else:
        folder.rename(_new_entry(sandbox, snapshot_id))


def undo_removal(sandbox: SandboxRecord, machine: Machine, entry: TrashedSnapshot) -> str:
    """Bring a snapshot back to its place in the tree. Returns its label, numbered if that was taken."""
    folder, removal = snapshots.folder_of(sandbox, entry.id), entry.removal
    try:
        snapshot = Snapshot.read(entry.folder)
    except (FileNotFoundError, SbxError):
        entry.folder.rename(folder)  # as unreadable as it was, for the user to repair
        return entry.id
    others = {each.id: each for each in snapshots.scan(sandbox)[0] if each.id != entry.id}
    snapshot.label = snapshot.label or removal.label
    if any(each.label == snapshot.label for each in others.values()):
        snapshot.label = snapshots.free_label(sandbox, None, snapshot.label[:55])
    if folder.exists():  # it was kept without a label, for the next start
        snapshot.write(folder)
        snapshots.discard(entry.folder)
    else:
        snapshot.write(entry.folder)
        entry.folder.rename(folder)
    (folder / Removal.NAME).unlink(missing_ok=True)

    def is_nearer_than(ancestor: str | None) -> bool:
        return ancestor not in others or others[ancestor].created < snapshot.created

    for child in (others[each] for each in removal.children if each in others):
        if is_nearer_than(child.parent):
            child.parent = snapshot.id
            child.write(snapshots.folder_of(sandbox, child.id))
    if removal.was_head and removal.rollbacks == machine.rollbacks and is_nearer_than(machine.head):
        machine.head = snapshot.id
        machine.store(sandbox)
    return snapshot.label


def tidy(sandbox: SandboxRecord, machine: Machine) -> None:
    disks.sweep(disks_dir(sandbox), machine.layers)
    disks.sweep_slots(sandbox, machine.slots)
    for temporary in (*snapshots_dir(sandbox).glob(".*"), *snapshots.trash_dir(sandbox).glob(".*")):
        shutil.rmtree(temporary, ignore_errors=True)
    for snapshot in snapshots.scan(sandbox)[0]:
        if snapshot.label is None and snapshot.id != machine.resume_from:
            snapshots.discard(snapshots.folder_of(sandbox, snapshot.id))


def left_behind(sandbox: SandboxRecord) -> list[str]:
    """The labels of the snapshots that the present state does not descend from, and unreadable ones' ids."""
    found, unreadable = snapshots.scan(sandbox)
    others, at = {each.id: each for each in found if each.label}, Machine.of(sandbox).head
    while at in others:
        at = others.pop(at).parent
    return [*(each.label or "" for each in others.values()), *unreadable]
