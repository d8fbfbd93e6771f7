"""Saving a sandbox's memory and disk, and going back to them."""

import msgspec

from sbx.audit.reader import Effect, not_undone
from sbx.base import events, files
from sbx.config.settings import load_settings
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded
from sbx.vm import snapshots
from sbx.vm.calls import remove_snapshot, restore_snapshot, take_snapshot, undo_snapshot_removal
from sbx.vm.records import Machine
from sbx.workspace import clone


class SnapshotInfo(msgspec.Struct):
    id: str
    label: str
    parent: str | None
    scope: str
    # Of its memory, and of what was written to the disk since the snapshot before.
    size: int
    created: float
    # Whether the present state descends directly from it.
    current: bool


class RemovedInfo(msgspec.Struct):
    id: str
    label: str
    removed: float
    # When the next `rm` or `prune` deletes it, at the latest.
    expires: float
    # What deleting it would free.
    size: int


@forwarded("snapshots.labels")
def labels(name: str | None) -> list[str]:
    sandbox = store.lookup(name)
    return [each.label for each in snapshots.scan(sandbox)[0] if each.label] if sandbox else []


@forwarded("snapshots.list_all")
def list_all(name: str | None) -> list[SnapshotInfo]:
    sandbox = store.require(name)
    found, unreadable = snapshots.scan(sandbox)
    for error in unreadable.values():
        events.warn(error)
    by_id, head = {each.id: each.label for each in found}, Machine.of(sandbox).head

    def info(each: snapshots.Snapshot, label: str) -> SnapshotInfo:
        folder, parent = snapshots.folder_of(sandbox, each.id), by_id.get(each.parent or "")
        size = files.total_size([folder / snapshots.MEMORY, folder / each.layers[-1]])
        return SnapshotInfo(each.id, label, parent, each.scope, size, each.created, each.id == head)

    return [info(each, each.label) for each in found if each.label]


@forwarded("snapshots.take", via="waking")
def take(name: str | None, label: str | None = None) -> SnapshotInfo:
    """The sandbox keeps running. Of a stopped one, only the disk is saved."""
    sandbox = store.require(name)
    label = None if label is None else snapshots.checked_label(label)
    clone.finish(sandbox)
    made = take_snapshot(sandbox, label)
    _mention_shared_files(sandbox, "going back will not change them")
    return next(each for each in list_all(sandbox.id) if each.id == made.id)


@forwarded("snapshots.remove")
def remove(name: str | None, label: str, *, purge: bool = False) -> bool:
    """Returns whether it is in the trash. `purge` deletes it, or else the removed ones of that label."""
    from sbx.lifecycle import removal

    sandbox = store.require(name)
    found, unreadable = snapshots.scan(sandbox)
    exists = label in unreadable or any(each.label and label in (each.label, each.id) for each in found)
    if purge and not exists and (removed := snapshots.matching_in_trash(sandbox, label)):
        for each in removed:
            removal.purge(each, "asked")
        return False
    remove_snapshot(sandbox, label, purge)
    removal.expire_trash()
    return not purge and bool(snapshots.matching_in_trash(sandbox, label))


@forwarded("snapshots.list_removed")
def list_removed(name: str | None) -> list[RemovedInfo]:
    """Those in the trash, the newest first."""
    keep = load_settings().trash.keep
    return [
        RemovedInfo(
            each.id, each.removal.label, at := each.removed / 1e9, at + keep, files.own_size([each.folder])
        )
        for each in snapshots.in_trash(store.require(name))
    ]


@forwarded("snapshots.undo_removal")
def undo_removal(name: str | None, label: str) -> str:
    """Bring the last one of that label or id back from the trash. Returns the label that it has now."""
    sandbox = store.require(name)
    with store.trash_lock():
        return undo_snapshot_removal(sandbox, label)


@forwarded("snapshots.restore", via="waking")
def restore(name: str | None, label: str) -> list[Effect]:
    """The present state is kept as a snapshot first. Returns what was sent out since."""
    sandbox = store.require(name)
    target, _ = restore_snapshot(sandbox, label)
    _mention_shared_files(sandbox, "are as you left them")
    return not_undone(sandbox.id, target.id)


def _mention_shared_files(sandbox: SandboxRecord, outcome: str) -> None:
    if sandbox.is_live or sandbox.mounts:
        shared = sandbox.project if sandbox.is_live else "the shared folders"
        events.notice(f"The host's files in {shared} are outside the snapshot, and {outcome}.")
