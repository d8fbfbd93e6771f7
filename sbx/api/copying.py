"""Copying files and folders into and out of a sandbox, as `cp -r` would."""

import contextlib
import os
import time
from collections.abc import Iterator

import msgspec

from sbx import events
from sbx.api.programs import USER, guest_folder
from sbx.audit.log import note
from sbx.config.units import show_size
from sbx.control.routing import on_stub
from sbx.errors import NotFoundError
from sbx.provision import workspace_access as access
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import counted, some
from sbx.tree import nofollow
from sbx.workspace import copying
from sbx.workspace.copying import CopyStats
from sbx.workspace.guest_scripts import TransferLimit
from sbx.workspace.record import writable_folders

_PROGRESS_INTERVAL = 0.1


class Copied(msgspec.Struct):
    files: int
    size: int

    def __str__(self) -> str:
        return f"{counted(self.files, 'file')}, {show_size(self.size)}"


@on_stub
def copy_in(
    name: str | None, source: str, target: str, *, user: str = USER, from_here: bool = False
) -> Copied:
    """A relative `target` starts at the workspace, or at the caller's folder in it if `from_here`."""
    sandbox = store.require(name)
    actual = copying.resolve(source, writable_folders())
    if not os.path.isfile(actual) and not os.path.isdir(actual):
        raise NotFoundError(f"there is no file or folder {source}", "check the path")
    start = guest_folder(sandbox) if from_here else sandbox.guest_root
    args = (start, target or ".", _name_of(source), "folder" if os.path.isdir(actual) else "file")
    scripts = access.remote_of(sandbox, user).with_hint(
        "check the path; with -u root any place can be written"
    )
    with _counting(sandbox, source, f":{target}") as stats:
        scripts.send("copy_in", *args, write=lambda stream: copying.pack(actual, stream, stats))
    return Copied(stats.files, stats.size)


@on_stub
def copy_out(
    name: str | None,
    source: str,
    target: str,
    *,
    user: str = USER,
    limit: int | None = None,
    from_here: bool = False,
) -> Copied:
    """`limit` is the most bytes to accept, if not the setting `files.max_transfer`."""
    sandbox = store.require(name)
    actual = copying.resolve(target, writable_folders())
    if os.path.isdir(actual) or target.endswith("/"):
        actual = os.path.normpath(f"{actual}/{_name_of(source)}")
    start = guest_folder(sandbox) if from_here else sandbox.guest_root
    bound = TransferLimit(
        access.transfer_limit().limit if limit is None else limit, "pass a larger --max-size"
    )
    scripts = access.remote_of(sandbox, user).with_hint("check the path; with -u root any file can be read")
    with (
        _counting(sandbox, f":{source}", target) as stats,
        scripts.receive("copy_out", start, source or ".") as stream,
    ):
        if nofollow.below(actual, sandbox.project) is None or not os.path.isdir(sandbox.project):
            copying.unpack(stream, actual, bound, stats)
        else:
            copying.unpack_in_project(sandbox, stream, actual, bound, stats)
    return Copied(stats.files, stats.size)


def _name_of(path: str) -> str:
    """What a source is called in a folder that it is copied to. A dot stands for the folder itself."""
    last = os.path.basename(path.rstrip("/"))
    return "." if last in ("", "..") or path.rstrip("/") == "~" else last


@contextlib.contextmanager
def _counting(sandbox: SandboxRecord, source: str, target: str) -> Iterator[CopyStats]:
    due = time.monotonic()

    def report(stats: CopyStats) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_INTERVAL
            events.emit(events.Event("progress", f"Copying: {Copied(stats.files, stats.size)}"))

    stats = CopyStats(report)
    note(sandbox, "copy-start", source=source, target=target)  # the only record, if this process is killed
    try:
        yield stats
    finally:
        events.emit(events.Event("progress", ""))
    note(sandbox, "copy", source=source, target=target, files=stats.files, bytes=stats.size)
    for why, paths in stats.skipped.items():
        events.warn(f"not copied: {some(paths)} ({why})")
    if stats.repositories:
        events.warn(
            f"git runs the hooks and settings in {some(sorted(stats.repositories))}: look at them first"
        )
