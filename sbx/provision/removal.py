"""Removing a sandbox."""

import contextlib
import shutil
from collections.abc import Collection

from sbx import events
from sbx.audit.log import note
from sbx.control import client
from sbx.errors import SbxError, explain
from sbx.process import Process
from sbx.provision import power
from sbx.provision.steps import STEPS
from sbx.state import files, store, trash
from sbx.state.sandbox import SandboxRecord
from sbx.vm import running, status


def unsaved_work(sandbox: SandboxRecord) -> str | None:
    if sandbox.created is None:
        return None
    return "; ".join(filter(None, (step.unsaved_work(sandbox) for step in STEPS))) or None


def remove(
    sandbox: SandboxRecord, back_to: Collection[tuple[str, bytes]] = (), *, purge: bool = False
) -> None:
    """Move it to the trash. It is deleted at once with `purge`, or if it was never created.

    `back_to` are files to leave in its folder: the rules and grants of a creation that failed.
    """
    if not sandbox.folder.exists():
        return
    purge = purge or sandbox.created is None
    power.cut(sandbox, flush=not purge)
    if supervisor := Process.noted(sandbox.run_dir / status.SUPERVISOR):
        supervisor.end(0, timeout=2)  # it is on its way out
    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(files.locked(client.lock_path(sandbox), on_wait=lambda: power.kill(sandbox)))
        except FileNotFoundError:
            return  # another command has just removed it
        running.kill(sandbox.run_dir)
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
                    trash.put(sandbox)
            for name, data in back_to:
                sandbox.folder.mkdir(mode=0o700, exist_ok=True)
                files.write_atomic(sandbox.folder / name, data)
    shutil.rmtree(doomed, ignore_errors=True)
