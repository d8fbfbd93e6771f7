"""Reaching a sandbox's workspace, and checking what the guest did to it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sbx.base import events
from sbx.base.errors import NotRunningError, SbxError
from sbx.config.settings import load_settings
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord
from sbx.workspace import clone
from sbx.workspace.guest_commands import scripts_in
from sbx.workspace.guest_scripts import GuestScripts
from sbx.workspace.record import GuardState, JailGuardState, Workspace

if TYPE_CHECKING:
    from sbx.workspace.mount.guard import ShareGuard
    from sbx.workspace.work import Work


@on_supervisor("workspace.check", timeout=120)
def check_workspace(sandbox: SandboxRecord, rescan: bool) -> None:
    """Disable the git hooks and config that the guest has written.

    `rescan` also looks for changes that caused no event, such as a write through a hard link elsewhere.
    """


def scripts_of(sandbox: SandboxRecord, user: str = "agent", timeout: float | None = None) -> GuestScripts:
    """Starts the sandbox, and finishes its clone."""
    clone.finish(sandbox)
    return scripts_in(sandbox, user, timeout)


def require_project(sandbox: SandboxRecord) -> None:
    if sandbox.workspace == "none":
        raise SbxError(
            f'sandbox "{sandbox.name}" has no copy of a project', "`sbx cp` moves files in and out"
        )


@contextlib.contextmanager
def cloned_work(sandbox: SandboxRecord, timeout: float | None = None) -> "Iterator[list[Work]]":
    from sbx.workspace import work

    scripts = scripts_of(sandbox, timeout=timeout)
    with work.fetched(sandbox, Workspace.of(sandbox), scripts) as works:
        yield works


def flush(sandbox: SandboxRecord, rescan: bool = False) -> None:
    """Finish syncing, and disable the git hooks and config that the guest wrote into a mount."""
    if sandbox.is_live or sandbox.mounts:
        try:
            check_workspace(sandbox, rescan)
        except NotRunningError:
            if GuardState.of(sandbox).armed:
                _unwatched(sandbox).sweep(at_rest=True)


def final_check(sandbox: SandboxRecord) -> None:
    """Check the shared folders once more, since a supervisor that was killed never did."""
    if sandbox.shares_folders and GuardState.of(sandbox).armed:
        guard = _unwatched(sandbox)
        guard.on_finding = lambda finding: events.warn(str(finding))
        guard.close()


def _unwatched(sandbox: SandboxRecord) -> "ShareGuard":
    from sbx.workspace.mount.guard import ShareGuard

    return ShareGuard(sandbox, load_settings().files)


def findings(sandbox: SandboxRecord, since: float = 0) -> list[str]:
    found = GuardState.of(sandbox).findings + JailGuardState.of(sandbox).findings
    return [str(each) for each in found if each.time >= since]
