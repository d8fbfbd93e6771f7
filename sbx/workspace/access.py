"""Reaching a sandbox's workspace, and checking what the guest did to it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sbx.base import events
from sbx.base.errors import NotRunningError, SbxError
from sbx.base.text import one_line
from sbx.config.settings import load_settings
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord
from sbx.vm.status import state_of
from sbx.workspace import record, review
from sbx.workspace.clone import finish
from sbx.workspace.guest_commands import scripts_in
from sbx.workspace.guest_scripts import GuestScripts, TransferLimit
from sbx.workspace.record import GuardState, Workspace
from sbx.workspace.review import Flag

if TYPE_CHECKING:
    from sbx.workspace.mount.guard import ShareGuard
    from sbx.workspace.work import Work

# The calls to a supervisor about the workspace.


@on_supervisor("workspace.check", timeout=120)
def check_workspace(sandbox: SandboxRecord, at_rest: bool, rescan: bool) -> None:
    """Disable the git hooks and config that the guest has written.

    `rescan` also looks for changes that caused no event, such as a write through a hard link elsewhere.
    """


# File times come from a clock that lags by a tick.
_TICK = 0.02


def remote_of(sandbox: SandboxRecord, user: str = "agent", timeout: float | None = None) -> GuestScripts:
    """Starts the sandbox, and finishes its clone."""
    finish.finish(sandbox)
    return scripts_in(sandbox, user, timeout)


def is_running(sandbox: SandboxRecord) -> bool:
    return state_of(sandbox) == "running"


def transfer_limit() -> TransferLimit:
    return TransferLimit(load_settings().files.max_transfer)


def require_project(sandbox: SandboxRecord) -> None:
    if sandbox.workspace == "none":
        raise SbxError(
            f'sandbox "{sandbox.name}" has no copy of a project', "`sbx cp` moves files in and out"
        )


@contextlib.contextmanager
def cloned_work(sandbox: SandboxRecord, timeout: float | None = None) -> "Iterator[list[Work]]":
    from sbx.workspace import work

    scripts = remote_of(sandbox, timeout=timeout)
    with work.fetched(sandbox, Workspace.of(sandbox), scripts, transfer_limit()) as works:
        yield works


def touched(sandbox: SandboxRecord, since: float) -> dict[str, int]:
    return review.touched_since(sandbox.project, since - _TICK)


def flags_of(works: "Sequence[Work]") -> list[Flag]:
    return [flag for each in works for flag in review.of_work(each)]


def flag_lines(flags: Sequence[Flag], most: int | None = None) -> list[str]:
    flags = review.ordered(flags)
    lines = [f"  {one_line(flag.path, 300)}  {flag.why}" for flag in flags[:most]]
    lines += [f"  and {len(flags) - len(lines)} more: `sbx diff` lists them"] * (len(flags) > len(lines))
    return ["Look at these before you use them on the host:", *lines] if lines else []


def check_share(sandbox: SandboxRecord, at_rest: bool = False, rescan: bool = False) -> None:
    """Finish syncing, and disable the git hooks and config that the guest wrote into a mount."""
    if sandbox.is_live or sandbox.mounts:
        try:
            check_workspace(sandbox, at_rest, rescan)
        except NotRunningError:
            if GuardState.of(sandbox).armed:
                _unwatched(sandbox).sweep(at_rest=True)


def leave_share(sandbox: SandboxRecord) -> None:
    """The last check, which a supervisor that was killed never made."""
    if sandbox.shares_folders and GuardState.of(sandbox).armed:
        guard = _unwatched(sandbox)
        guard.on_finding = lambda finding: events.warn(str(finding))
        guard.close()


def _unwatched(sandbox: SandboxRecord) -> "ShareGuard":
    from sbx.workspace.mount.guard import ShareGuard

    return ShareGuard(sandbox, load_settings().files)


def findings(sandbox: SandboxRecord, since: float = 0) -> list[str]:
    return [str(each) for each in record.findings(sandbox) if each.time >= since]
