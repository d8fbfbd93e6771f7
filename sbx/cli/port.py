"""sbx port"""

from typing import Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Json, Name
from sbx.errors import SbxError
from sbx.state import store
from sbx.state.ports import Port, parse_port, published

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(
    group,
    name="port",
    help="Reach servers in the sandbox from the host.",
    epilog="Example: sbx port publish 8080:3000",
)


def _published_names(ctx: typer.Context, incomplete: str) -> list[str]:
    sandbox = store.lookup(ctx.params.get("name"))
    return [str(port.host_port) for port in published(sandbox)] if sandbox else []


@group.command(epilog="Example: sbx port publish 3000 8080:80")
def publish(
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="[[ADDRESS:]HOSTPORT:]PORT...",
            help="The guest's port. The host's is the same unless given; 0 picks a free one.",
        ),
    ],
    name: Name = None,
) -> None:
    """Publish TCP ports, on the host's loopback unless an address is given.

    The server may listen on the guest's localhost alone. Ports are kept over restarts.
    """
    from sbx.cli.setup import ports as publishing

    wanted = [parse_port(text) for text in ports]
    for port in publishing.publish(store.reserve(name), *wanted):
        output.result(f"{port.endpoint} -> {port.guest_port}")


@group.command(epilog="Example: sbx port unpublish 8080")
def unpublish(
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="PORT...",
            help="A host port, else a guest port, or both as they were published.",
            autocompletion=_published_names,
        ),
    ],
    name: Name = None,
) -> None:
    """Stop publishing ports, and end their connections."""
    from sbx.cli.setup import ports as publishing

    sandbox = store.lookup(name) or store.require(name)
    present = published(sandbox)
    publishing.unpublish(sandbox, *(port for text in ports for port in _named(text, present)))


def _named(text: str, present: list[Port]) -> list[Port]:
    asked = parse_port(text)
    found = [port for port in present if asked.host_port in (0, port.host_port)]
    if ":" in text:
        found = [port for port in found if port.guest_port == asked.guest_port]
    if text.count(":") > 1:
        found = [port for port in found if port.address == asked.address]
    if ":" not in text and not found:
        found = [port for port in present if port.guest_port == asked.guest_port]
    if not found:
        raise SbxError(f"{text} is not published", "`sbx port ls` lists the ports that are")
    return found


@group.command("ls", epilog="Example: sbx port ls --json")
def list_ports(name: Name = None, as_json: Json = False) -> None:
    """List the published ports."""
    from sbx.cli.setup.ports import problems

    sandbox = store.lookup(name) or store.require(name)
    ports = published(sandbox)
    found = problems(sandbox) if ports else None
    states = {
        port: "sandbox is down" if found is None else found.get(str(port), ["listening"])[0] for port in ports
    }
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
