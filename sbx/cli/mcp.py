"""`sbx mcp`: the servers that the user has, apart from any sandbox."""

import os
from typing import Annotated

import typer

from sbx import api
from sbx.cli import log, mcp_call, mcp_grants, mcp_import, mcp_jail, mcp_login, names, output
from sbx.cli.flags import Json, Many, add_group

app = typer.Typer()
group = add_group(
    app, "mcp", "Let a sandbox use MCP servers that run on the host.", "sbx mcp grant files --tool 'read_*'"
)


@group.callback()
def _before_each_command() -> None:
    api.mcp_servers.announce_upgrade()


@group.command(epilog="Example: sbx mcp add files -- npx -y @modelcontextprotocol/server-filesystem ~/notes")
def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call it.")],
    command: Annotated[
        Many, typer.Argument(metavar="COMMAND", help="The command that starts it, after `--`.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="URL", help="A remote server, instead of a command.")
    ] = None,
    env: Annotated[
        Many, typer.Option("--env", "-e", metavar="K[=V]", help="Set a variable for the server.")
    ] = None,
    secret: Annotated[
        Many,
        typer.Option(
            metavar="[VAR=]NAME",
            help="Pass a stored secret in a variable. With --url: as a bearer token, or as HEADER=NAME.",
            autocompletion=names.secrets,
        ),
    ] = None,
    header: Annotated[Many, typer.Option(metavar="K=V", help="A header, with --url.")] = None,
    sse: Annotated[bool, typer.Option("--sse", help="The URL speaks the older HTTP+SSE transport.")] = False,
    jail: mcp_jail.Folders = None,
    no_jail: mcp_jail.NoJail = False,
    network: mcp_jail.Network = None,
    host_port: mcp_jail.HostPorts = None,
    replace: mcp_import.Replace = False,
) -> None:
    """Add a server. A local one runs on the host, in a jail. No sandbox can use it until it is granted."""
    server = api.mcp_servers.ServerConfig(
        command=command or [],
        url=url,
        sse=sse,
        env=dict(map(_variable, env or ())),
        headers=dict(map(_header, header or ())),
        secrets=dict(_secret(text, remote=url is not None) for text in secret or ()),
        jailed=not no_jail,
        folders=mcp_jail.folders(jail),
        network=network,
        host_ports=host_port or [],
    )
    api.mcp_servers.add(name, server, replace=replace)
    output.notice(f"No sandbox can use it yet: sbx mcp grant {name}")


def _variable(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value and key not in os.environ:
        raise api.UsageError(f"the variable {key} is not set", f"write --env {key}=VALUE")
    return key, value if has_value else os.environ[key]


def _header(text: str) -> tuple[str, str]:
    marks = [at for at in (text.find("="), text.find(":")) if at >= 0]
    if not marks:
        raise api.UsageError("a header needs a name and a value", "write it like --header X-Team=shop")
    return text[: min(marks)].strip(), text[min(marks) + 1 :].strip()


def _secret(text: str, remote: bool) -> tuple[str, str]:
    place, _, secret = text.rpartition("=")
    return api.mcp_servers.secret_place(secret, place, remote=remote), secret


@group.command(epilog="Example: sbx mcp rm files")
def rm(
    servers: Annotated[
        list[str], typer.Argument(metavar="SERVER", help="The servers.", autocompletion=names.servers)
    ],
) -> None:
    """Remove servers, and end their grants in every sandbox."""
    api.mcp_servers.remove(servers)


@group.command(epilog="Example: sbx mcp ls --json")
def ls(as_json: Json = False) -> None:
    """List the servers, and the sandboxes that they are granted to."""
    rows, listed = [], []
    for each in api.mcp_servers.list_all():
        jail = each.jail
        place = (
            "remote" + ", logged in" * each.oauth
            if each.remote
            else "jail" + ", offline" * (not jail.network)
            if jail
            else "host"
        )
        rows.append((each.name, place, ",".join(each.granted) or None, each.target))
        rest = output.fields(
            each, "env", "headers", "secrets", "jail", "granted", "oauth", "only_tools", "hidden_tools"
        )
        listed.append({"name": each.name, "url" if each.remote else "command": each.target} | rest)
    if as_json:
        output.as_json(listed)
    elif rows:
        output.table(("NAME", "RUNS", "GRANTED TO", "COMMAND OR URL"), rows)
    else:
        output.notice("No MCP servers. `sbx mcp add` or `sbx mcp import` adds one.")


group.command("set", epilog="Example: sbx mcp set db --host-port 5432")(mcp_jail.set_jail)
group.add_typer(mcp_login.app)
group.add_typer(mcp_import.app)
group.add_typer(mcp_grants.app)
group.command(epilog="Example: sbx mcp call files read_file path=notes.md head:=10")(mcp_call.call)
group.command("log", epilog="Example: sbx mcp log files --denied --since 1h")(log.mcp_log)
