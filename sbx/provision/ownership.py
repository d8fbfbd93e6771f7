"""Reserving a record for a new sandbox, and showing with a lock that the process which made it lives."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sbx import events
from sbx.control import client
from sbx.provision import removal, trash
from sbx.state import files, paths, store
from sbx.state.sandbox import SandboxRecord, checked_name


@contextlib.contextmanager
def claim(name: str | None) -> Iterator[tuple[SandboxRecord, list[tuple[str, bytes]]]]:
    """The sandbox's record, reserved if there is none, and the files that it held before it was created."""
    name = None if name is None else checked_name(name)
    with contextlib.ExitStack() as owner:
        while True:
            known = store.lookup(name) is not None
            for error in () if known else store.scan()[1].values():
                events.warn(f"a sandbox cannot be read, and is left alone: {error.message}")
            sandbox = store.reserve(name, despite_damage=True)
            if sandbox.temporary and sandbox.created:
                break  # another process owns it for life
            with contextlib.suppress(FileNotFoundError):
                owner.enter_context(files.locked(sandbox.owner_lock))
                sandbox = store.by_id(sandbox.id)
                if sandbox.created or not (sandbox.parent or sandbox.temporary):
                    break
                removal.remove(sandbox)  # its creator died
            owner.close()
        stored = sandbox.folder.iterdir() if known and sandbox.created is None else ()
        yield sandbox, [(each.name, each.read_bytes()) for each in stored if _is_document(each)]


def _is_document(path: Path) -> bool:
    return path.is_file() and path.suffix != ".lock"


def own(sandbox: SandboxRecord, owner: contextlib.ExitStack) -> None:
    """Store a new record, and hold its owner lock until `owner` closes. Call it under the catalogue lock."""
    paths.private(sandbox.folder)
    owner.enter_context(files.locked(sandbox.owner_lock))
    sandbox.store()


@contextlib.contextmanager
def reserve_new(
    name: str, exact: bool, temporary: bool, skips_trash: bool = False
) -> Iterator[SandboxRecord]:
    """Unless the name must be `exact`, one that is taken gets a number."""
    with contextlib.ExitStack() as owner:
        with store.catalogue_lock():
            if exact and store.lookup(checked_name(name)):
                raise store.name_taken(name)
            name = name if exact else store.free_name(name)
            sandbox = SandboxRecord(
                id=store.new_id(), name=name, project="", temporary=temporary, skips_trash=skips_trash
            )
            own(sandbox, owner)
        yield sandbox


def keep(sandbox: SandboxRecord) -> None:
    """Turn a temporary sandbox into an ordinary one."""
    with store.editing(sandbox) as record:
        record.temporary = record.skips_trash = False
    client.reload(sandbox)


def latest(sandbox: SandboxRecord) -> SandboxRecord:
    """The record as it is now, or as it was if it is gone."""
    with contextlib.suppress(FileNotFoundError):
        return store.by_id(sandbox.id)
    return sandbox


def is_abandoned(sandbox: SandboxRecord) -> bool:
    """Made for one command that has since died. One that may hold work is left for `rm`."""
    may_hold_work = sandbox.workspace in ("clone", "sync") and sandbox.created is not None
    left = sandbox.temporary and not may_hold_work and not files.is_locked(sandbox.owner_lock)
    return left or store.is_interrupted_fork(sandbox)


def remove_if_temporary(sandbox: SandboxRecord) -> None:
    if (sandbox := latest(sandbox)).temporary:
        removal.remove(sandbox, purge=sandbox.skips_trash)
        if not sandbox.skips_trash:
            trash.expire()
