"""`context` and `serve`."""

from typing import Annotated

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, add_group

app = typer.Typer()
group = add_group(
    app, "context", "Choose the machine or cluster that sandboxes run on.", "sbx context use ssh://build-box"
)

Host = Annotated[
    str,
    typer.Argument(
        metavar="HOST", help="A context or an address.", autocompletion=lambda: api.contexts.names()
    ),
]


@group.command(epilog="Example: sbx context add box ssh://me@build-box")
def add(
    context: Annotated[str, typer.Argument(metavar="CONTEXT", help="A name for it.")],
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="ssh://[USER@]HOST[:PORT] or k8s://CONTEXT/NAMESPACE.")
    ],
) -> None:
    """Save a machine's or a cluster's address under a name."""
    api.contexts.add(context, address)


@group.command(epilog="Example: sbx context use local")
def use(host: Host) -> None:
    """Run all later commands on this host. `sbx --host HOST` and SBX_HOST override it."""
    api.contexts.use(host)


@group.command("ls", epilog="Example: sbx context ls --json")
def list_contexts(as_json: Json = False) -> None:
    """List the hosts, and the secrets that each may hold."""
    found = api.contexts.list_all()
    if as_json:
        return output.as_json(found)
    rows = (("*" * each.current, each.name, each.address, ", ".join(each.secrets) or None) for each in found)
    return output.table(("", "CONTEXT", "ADDRESS", "SECRETS"), rows)


@group.command(epilog="Example: sbx context rm box")
def rm(host: Host) -> None:
    """Forget a host, and take back its secrets, MCP servers and ports. Its sandboxes stay."""
    api.contexts.remove(host)


@app.command(epilog="Example: sbx serve --stdio")
def serve(
    stdio: Annotated[bool, typer.Option("--stdio", help="Talk over stdin and stdout. Required.")] = False,
) -> None:
    """Run commands for sbx on another machine. `sbx --host` starts this for you."""
    if not stdio:
        raise api.UsageError(
            "`sbx serve` is not meant to be run by hand", "on the other machine: sbx --host ssh://HOST run"
        )
    api.contexts.serve()
