"""Removing a sandbox, and emptying the trash."""

import contextlib
import shutil
import time
from collections.abc import Collection, Iterable, Sequence

from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import SbxError, explain
from sbx.base.process import Process
from sbx.config.settings import load_settings
from sbx.lifecycle.steps import STEPS
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import for_clients
from sbx.vm import snapshots, status
from sbx.vm.calls import force_stop

Entry = store.Trashed | snapshots.TrashedSnapshot


def remove(
    sandbox: SandboxRecord, back_to: Collection[tuple[str, bytes]] = (), *, purge: bool = False
) -> None:
    """Move it to the trash. It is deleted at once with `purge`, or if it was never created.

    `back_to` are files to leave in its folder: the rules and grants of a creation that failed.
    """
    if not sandbox.folder.exists():
        return
    purge = purge or sandbox.created is None
    force_stop(sandbox, flush=not purge)
    if supervisor := Process.noted(sandbox.run_dir / status.SUPERVISOR):
        supervisor.end(0, timeout=2)  # it is on its way out
    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(
                files.locked(client.lock_path(sandbox), on_wait=lambda: status.kill_all(sandbox.run_dir))
            )
        except FileNotFoundError:
            return  # another command has just removed it
        status.kill_qemu(sandbox.run_dir)
        status.end_share_server(sandbox.run_dir)
        for step in STEPS:
            try:
                step.removed(sandbox)
            except (SbxError, OSError) as error:
                events.warn(f"while removing {sandbox.name}: {explain(error) or error}")
        if sandbox.created is not None:
            with contextlib.suppress(SbxError, OSError):  # a full disk must not prevent its own remedy
                note(sandbox, "lifecycle", event="remove", purged=purge)
        shutil.rmtree(sandbox.run_dir, ignore_errors=True)
        with store.catalogue_lock():
            doomed = sandbox.folder.with_name(f".{sandbox.id}.gone")
            shutil.rmtree(doomed, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                if purge:
                    sandbox.folder.rename(doomed)
                else:
                    store.put_in_trash(sandbox)
            for name, data in back_to:
                sandbox.folder.mkdir(mode=0o700, exist_ok=True)
                files.write_atomic(sandbox.folder / name, data)
    shutil.rmtree(doomed, ignore_errors=True)
    client.reload_tasks(sandbox, warn=True)


def matching_in_trash(name: str | None) -> list[store.Trashed]:
    """Those of that name or id, or else of this project. The newest first."""
    root = str(store.project_root()) if name is None else None
    return [each for each in store.in_trash() if name in (each.name, each.id) or each.project == root]


def trash_entries() -> list[Entry]:
    """Sandboxes and snapshots, the newest first. A removed sandbox takes its removed snapshots along."""
    found: list[Entry] = [*store.in_trash()]
    found += [each for sandbox in store.sandboxes() for each in snapshots.in_trash(sandbox)]
    return sorted(found, key=lambda each: -each.removed)


def count_kept(times: Sequence[float], sizes_so_far: Iterable[int]) -> int:
    """How many entries, from the newest on, are within the limits. The newest may exceed the size limit."""
    limits = load_settings().trash
    for at, size in enumerate(sizes_so_far):
        if time.time() - times[at] >= limits.keep or (at and size > limits.max_size):
            return at
    return len(times)


def expired() -> list[Entry]:
    found = trash_entries()
    sizes = files.own_size_so_far(each.folder for each in found)
    return found[count_kept([each.removed / 1e9 for each in found], sizes) :]


def purge(entry: Entry, reason: str) -> None:
    doomed = paths.private(store.trash_dir()) / f".{entry.folder.name}.gone"
    with store.trash_lock():
        try:
            entry.folder.rename(doomed)
        except FileNotFoundError:
            return
        with contextlib.suppress(SbxError, OSError):  # a full disk must not prevent its own remedy
            if isinstance(entry, snapshots.TrashedSnapshot):
                label = entry.removal.label
                note(entry.sandbox, "lifecycle", event="purge-snapshot", label=label, reason=reason)
            else:
                note(entry, "lifecycle", event="purge", reason=reason)
    shutil.rmtree(doomed, ignore_errors=True)


@for_clients("client.empty_trash")
def empty_trash(older_than: float, dry_run: bool, everything: bool) -> list[tuple[str, int]]:
    """Delete what is past the limits, or everything. Returns the name of each entry, and what it freed."""
    due = trash_entries() if everything else expired()
    due = [each for each in due if time.time() - each.removed / 1e9 >= older_than]
    # Entries can share layers, which only the last of them frees.
    totals = [0, *files.own_size_so_far(each.folder for each in due)]
    for each in () if dry_run else due:
        purge(each, "asked" if everything else "expired")
    return [(each.name, totals[at + 1] - totals[at]) for at, each in enumerate(due)]


def expire_trash() -> None:
    try:
        due = expired()
    except SbxError as error:
        events.warn(f"the trash is not emptied: {error.message}")
        return
    for each in due:
        purge(each, "expired")
        events.notice(f'"{each.name}" was past the limits of the trash, and is deleted.')
