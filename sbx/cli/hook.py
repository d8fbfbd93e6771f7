"""sbx hook"""

import os
from typing import Annotated, Literal

import typer

from sbx.cli import output
from sbx.cli.common import Json
from sbx.errors import SbxError
from sbx.state import files, paths

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(
    group,
    name="hook",
    help="Run your own programs on the host when something happens to a sandbox.",
    epilog="Example: sbx hook add on-denial",
)

Event = Literal["before-start", "after-stop", "on-denial", "on-approval-request"]


@group.command("ls", epilog="Example: sbx hook ls --json")
def list_hooks(as_json: Json = False) -> None:
    """List the events, and say for each whether its hook can run."""
    from sbx.supervisor import host_hooks

    records = []
    for event, when in host_hooks.EVENTS.items():
        path, state = host_hooks.hook_path(event), "none"
        if os.path.lexists(path):
            try:
                host_hooks.vetted_environment(path)
                state = "ready"
            except SbxError as error:
                state = "refused"
                output.warn(f"{error.message}; {error.hint}")
        records.append({"event": event, "state": state, "path": str(path), "runs": when})
    for warning in host_hooks.misnamed_hooks():
        output.warn(warning)
    if as_json:
        output.as_json(records)
    else:
        output.table(
            ("EVENT", "HOOK", "RUNS"), [(each["event"], each["state"], each["runs"]) for each in records]
        )


@group.command(epilog="Example: sbx hook add before-start")
def add(event: Annotated[Event, typer.Argument(metavar="EVENT", help="When it runs.")]) -> None:
    """Copy a working example into your hooks folder, and print its path.

    A hook is any program, and gets its event as JSON on stdin. Delete the file to turn it off.
    """
    from sbx.supervisor.host_hooks import hook_path

    path = hook_path(event)
    if os.path.lexists(path):
        raise SbxError(f"{path} already exists", "edit it, or move it away")
    paths.private(path.parent)
    files.write_atomic(path, (paths.shipped("hooks") / event).read_bytes(), 0o700)
    output.result(str(path))
