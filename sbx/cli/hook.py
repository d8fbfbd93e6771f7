"""sbx hook"""

from operator import attrgetter
from typing import Annotated, Literal

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, add_group

app = typer.Typer()
group = add_group(
    app,
    "hook",
    "Run your own programs on the host when something happens to a sandbox.",
    "sbx hook add on-denial",
)

Event = Literal["before-start", "after-stop", "on-denial", "on-approval-request"]


@group.command("ls", epilog="Example: sbx hook ls --json")
def list_hooks(as_json: Json = False) -> None:
    """List the events, and whether each has a working hook."""
    output.listing(
        api.hooks.list_all(), as_json, ("EVENT", "HOOK", "RUNS"), attrgetter("event", "state", "runs")
    )


@group.command(epilog="Example: sbx hook add before-start")
def add(event: Annotated[Event, typer.Argument(metavar="EVENT", help="When it runs.")]) -> None:
    """Copy a working example into your hooks folder, and print its path.

    A hook is any program, and gets its event as JSON on stdin. Delete the file to turn it off.
    """
    output.result(str(api.hooks.add_example(event)))
