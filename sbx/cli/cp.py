"""sbx cp"""

import os
import re
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Name
from sbx.config.units import parse_size, show_size
from sbx.errors import SbxError, UsageError
from sbx.state import store
from sbx.state.sandbox import Sandbox
from sbx.workspace.wording import counted, some

if TYPE_CHECKING:
    from sbx.workspace.copying import CopyStats

app = typer.Typer()

_IN_SANDBOX = re.compile(r"([A-Za-z0-9][\w.-]*)?:(.*)", re.DOTALL)


@app.command(epilog="Example: sbx cp :dist/report.html .")
def cp(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file or a folder. FOLDER/. is its contents.")
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="Its new name, or a folder to put it in.")],
    user: Annotated[str, typer.Option("--user", "-u", help="Who reads or writes in the sandbox.")] = "agent",
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most to accept from the sandbox; 10G unless set.")
    ] = None,
    name: Name = None,
) -> None:
    """Copy a file or a folder into or out of a sandbox.

    The sandbox's side is :PATH or NAME:PATH. Write a host path that has a colon as ./PATH.
    """
    from sbx.audit.log import note
    from sbx.workspace.copying import CopyStats

    outward, inward = _IN_SANDBOX.fullmatch(source), _IN_SANDBOX.fullmatch(target)
    if not (inside := outward or inward) or (outward and inward) or not source or not target:
        raise UsageError(
            "one of the two paths must be in the sandbox, and one on the host",
            "write the sandbox's as :PATH or NAME:PATH, like `sbx cp notes.txt :/tmp/`",
        )
    limit = None if max_size is None else parse_size(max_size)
    sandbox = store.require(inside[1] or name)
    meter = _Meter()
    tally = CopyStats(meter.show)
    try:
        if outward:
            _copy_out(sandbox, user, inside[2] or ".", target, limit, tally)
        else:
            _copy_in(sandbox, user, source, inside[2] or ".", tally)
    finally:
        meter.clear()
    note(sandbox, "copy", source=source, target=target, files=tally.files, bytes=tally.size)
    for why, paths in tally.skipped.items():
        output.warn(f"not copied: {some(paths)} ({why})")
    if tally.repositories:
        output.warn(
            f"git runs the hooks and settings in {some(sorted(tally.repositories))}: look at them first"
        )
    output.notice(f"Copied {_amount(tally)}.")


def _amount(tally: "CopyStats") -> str:
    return f"{counted(tally.files, 'file')}, {show_size(tally.size)}"


class _Meter:
    def __init__(self) -> None:
        self._due = time.monotonic() if sys.stderr.isatty() else float("inf")
        self._width = 0

    def show(self, tally: "CopyStats") -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.1
            self._draw(f"Copying: {_amount(tally)}")

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(text)


def _start(sandbox: Sandbox) -> str:
    """Where a relative path begins in the guest: where a command would."""
    inside = sandbox.workspace != "none" and f"{os.getcwd()}/".startswith(f"{sandbox.project}/")
    return os.getcwd() if inside else sandbox.guest_root


def _name_of(path: str) -> str:
    """What a source is called in a folder that it is copied to. A dot stands for the folder itself."""
    last = os.path.basename(path.rstrip("/"))
    return "." if last in ("", "..") or path.rstrip("/") == "~" else last


def _copy_in(sandbox: Sandbox, user: str, source: str, target: str, tally: "CopyStats") -> None:
    from sbx.cli.workspace_access import remote_of
    from sbx.workspace import copying
    from sbx.workspace.record import writable_folders

    actual = copying.resolve(source, writable_folders())
    if not os.path.isfile(actual) and not os.path.isdir(actual):
        raise SbxError(f"there is no file or folder {source}", "check the path")
    args = (_start(sandbox), target, _name_of(source), "folder" if os.path.isdir(actual) else "file")
    remote = remote_of(sandbox, user).with_hint("check the path; with -u root any place can be written")
    remote.send("copy_in", *args, write=lambda stream: copying.pack(actual, stream, tally))


def _copy_out(
    sandbox: Sandbox, user: str, source: str, target: str, limit: int | None, tally: "CopyStats"
) -> None:
    from sbx.cli.workspace_access import allowance, remote_of
    from sbx.workspace import copying
    from sbx.workspace.guest_scripts import TransferLimit
    from sbx.workspace.record import writable_folders

    writable = writable_folders()
    actual = copying.resolve(target, writable)
    if os.path.isdir(actual) or target.endswith("/"):
        actual = os.path.normpath(f"{actual}/{_name_of(source)}")
    bound = TransferLimit(allowance().limit if limit is None else limit, "pass a larger --max-size")
    remote = remote_of(sandbox, user).with_hint("check the path; with -u root any file can be read")
    with remote.receive("copy_out", _start(sandbox), source) as stream:
        copying.unpack(stream, actual, bound, tally)
