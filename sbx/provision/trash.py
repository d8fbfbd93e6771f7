"""Emptying the trash, and bringing a sandbox back from it."""

import contextlib
import shutil
import time

from sbx import events
from sbx.audit.log import note
from sbx.config.settings import load_settings
from sbx.errors import NotFoundError, SbxError
from sbx.provision.steps import STEPS
from sbx.state import files, paths, store, trash, usage
from sbx.state.sandbox import SandboxRecord
from sbx.state.trash import Trashed


def _lock() -> contextlib.AbstractContextManager[None]:
    return files.locked(paths.data_dir() / "trash.lock")


def matching(name: str | None) -> list[Trashed]:
    """Those of that name or id, or else of this project. The newest first."""
    root = str(store.project_root()) if name is None else None
    return [each for each in trash.entries() if name in (each.name, each.id) or each.project == root]


def expired() -> list[Trashed]:
    """Those past the time limit, then the oldest past the size limit. The newest may exceed that."""
    limits, entries = load_settings().trash, trash.entries()
    for at, size in enumerate(usage.own_so_far(each.folder for each in entries)):
        if time.time() - entries[at].removed / 1e9 >= limits.keep or (at and size > limits.max_size):
            return entries[at:]
    return []


def purge(entry: Trashed, reason: str) -> None:
    with _lock():
        if not entry.folder.exists():
            return
        with contextlib.suppress(SbxError, OSError):  # a full disk must not prevent its own remedy
            note(entry, "lifecycle", event="purge", reason=reason)
        doomed = entry.folder.rename(entry.folder.with_name(f".{entry.folder.name}.gone"))
    shutil.rmtree(doomed, ignore_errors=True)


def expire() -> None:
    try:
        due = expired()
    except SbxError as error:
        events.warn(f"the trash is not emptied: {error.message}")
        return
    for each in due:
        purge(each, "expired")
        events.notice(f'"{each.name}" was past the limits of the trash, and is deleted.')


def restore(name: str | None) -> SandboxRecord:
    """It comes back with no more access than a fork would have."""
    with _lock():
        if not (found := matching(name)):
            what = "no sandbox of this project" if name is None else f'no sandbox "{name}"'
            raise NotFoundError(f"the trash holds {what}", "`sbx ls --trash` lists it")
        entry = found[0]
        try:
            record = SandboxRecord.load(entry.folder / "sandbox.json")
        except FileNotFoundError:
            raise SbxError(f"{entry.folder} has no sandbox.json", "put it back, and try again") from None
        # While it is still in the trash, so that an interruption cannot leave it with its grants.
        for step in STEPS:
            step.withdraw(entry)
        with store.catalogue_lock():
            others = store.scan()[0]
            if store.lookup(record.name):
                record.name = store.free_name(record.name)
            record.primary &= not any(each.primary and each.project == record.project for each in others)
            record.temporary, record.skips_trash, record.include = False, False, []
            record.save(entry.folder / "sandbox.json")
            note(record, "lifecycle", event="undo-remove")
            entry.folder.rename(record.folder)
    for step in STEPS:
        step.listed(record)
    return record
