"""`mcp set`, and the flags of a jail."""

from pathlib import Path
from typing import Annotated

import typer

from sbx import api
from sbx.cli.flags import Server

Folders = Annotated[
    list[str] | None,
    typer.Option(
        "--jail",
        metavar="DIR[:ro]",
        help="Let the server see only these folders. Default: the project, and the paths it is given.",
    ),
]
NoJail = Annotated[
    bool, typer.Option("--no-jail", help="Run it with all your rights. It can then read your keys.")
]
Network = Annotated[
    bool | None,
    typer.Option(
        "--network/--no-network",
        help="Whether its jail has the network. Default: yes, unless it is given a sandbox's folder.",
    ),
]
HostPorts = Annotated[
    list[int] | None,
    typer.Option("--host-port", metavar="PORT", help="Let the server reach this TCP port on localhost."),
]


def folders(texts: list[str] | None) -> "list[api.mcp_servers.Folder]":
    return [
        api.mcp_servers.jail_folder(
            Path(text.removesuffix(":ro").removesuffix(":rw")), read_only=text.endswith(":ro")
        )
        for text in texts or ()
    ]


def set_jail(
    server: Server,
    jail: Folders = None,
    no_jail: NoJail = False,
    network: Network = None,
    host_port: HostPorts = None,
    reset: Annotated[bool, typer.Option("--reset", help="Start from the default jail.")] = False,
) -> None:
    """Change a server's jail. Each flag replaces its earlier values, and the grants stay."""
    if not (jail or no_jail or network is not None or host_port or reset):
        raise api.UsageError("nothing to change", "give --jail, --host-port, --network, --no-jail or --reset")
    api.mcp_servers.set_jail(
        server,
        jailed=not no_jail,
        folders=folders(jail) or None,
        network=network,
        host_ports=host_port or None,
        reset=reset,
    )
