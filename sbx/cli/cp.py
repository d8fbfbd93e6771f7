"""sbx cp"""

import re
from typing import Annotated

import typer

from sbx import api
from sbx.cli import flags, output
from sbx.cli.flags import Name

app = typer.Typer()

_IN_SANDBOX = re.compile(r"([A-Za-z0-9][\w.-]*)?:(.*)", re.DOTALL)


@app.command(epilog="Example: sbx cp :dist/report.html .")
def cp(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file or a folder. FOLDER/. copies only its contents.")
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="Its new name, or a folder to put it in.")],
    user: Annotated[
        str, typer.Option("--user", "-u", metavar="USER", help="Read or write as this user of the sandbox.")
    ] = "agent",
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The size limit for a copy out of the sandbox. Default: 10G."),
    ] = None,
    name: Name = None,
) -> None:
    """Copy a file or a folder into or out of a sandbox.

    Write a path in the sandbox as :PATH or NAME:PATH. If a host path has a colon, start it with ./
    """
    outward, inward = _IN_SANDBOX.fullmatch(source), _IN_SANDBOX.fullmatch(target)
    if not (inside := outward or inward) or (outward and inward) or not source or not target:
        raise api.UsageError(
            "one of the two paths must be in the sandbox, and one on the host",
            "write the sandbox's as :PATH or NAME:PATH, like `sbx cp notes.txt :/tmp/`",
        )
    limit, name = flags.size(max_size), inside[1] or name
    if outward:
        copied = api.copying.copy_out(name, inside[2], target, user=user, limit=limit, from_here=True)
    else:
        copied = api.copying.copy_in(name, source, inside[2], user=user, from_here=True)
    output.notice(f"Copied {copied}.")
