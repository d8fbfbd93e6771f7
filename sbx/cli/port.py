"""sbx port"""

from typing import Annotated

import typer

from sbx import api
from sbx.cli import names, output
from sbx.cli.flags import Json, Name, add_group

app = typer.Typer()
group = add_group(app, "port", "Reach servers in the sandbox from the host.", "sbx port publish 8080:3000")


@group.command(epilog="Example: sbx port publish 3000 8080:80")
def publish(
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="[[ADDRESS:]HOSTPORT:]PORT",
            help="The sandbox's port. HOSTPORT defaults to the same number; 0 picks a free one.",
        ),
    ],
    name: Name = None,
) -> None:
    """Make a sandbox's TCP ports reachable on localhost, or on ADDRESS.

    It also works for a server that listens only on the sandbox's localhost. Ports stay published after a
    restart.
    """
    for port in api.ports.publish(name, ports):
        output.result(f"{port.endpoint} -> {port.guest_port}")


@group.command(epilog="Example: sbx port unpublish 8080")
def unpublish(
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="PORT",
            help="The host's port, the sandbox's port, or HOSTPORT:PORT.",
            autocompletion=names.ports,
        ),
    ],
    name: Name = None,
) -> None:
    """Stop publishing ports, and end their connections."""
    api.ports.unpublish(name, ports)


@group.command("ls", epilog="Example: sbx port ls --json")
def list_ports(name: Name = None, as_json: Json = False) -> None:
    """List the published ports."""
    states = api.ports.list_all(name)
    if as_json:
        output.as_json(
            [
                {"address": port.address, "host_port": port.host_port, "guest_port": port.guest_port}
                | {"state": state}
                for port, state in states.items()
            ]
        )
    else:
        rows = [(port.endpoint, port.guest_port, state) for port, state in states.items()]
        output.table(("HOST", "GUEST", "STATE"), rows)
