"""`sbx mcp`: the servers that the user has, apart from any sandbox."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from sbx.cli import mcp_grants, mcp_log, output
from sbx.cli.common import Json, Yes
from sbx.errors import SbxError, UsageError
from sbx.mcp.grants import load_grants
from sbx.mcp.servers import (
    Folder,
    ServerConfig,
    Servers,
    check_definition,
    is_credential,
    load_servers,
    servers_path,
)
from sbx.state import store

app = typer.Typer()
group = typer.Typer(
    help="Let a sandbox use MCP servers that run on the host.",
    epilog="Example: sbx mcp grant files --tool 'read_*'",
    no_args_is_help=True,
)
app.add_typer(group, name="mcp")
group.add_typer(mcp_grants.app)
group.add_typer(mcp_log.app)

Replace = Annotated[
    bool, typer.Option("--replace", help="Replace a server of that name, and end its grants.")
]


def _secret_names(incomplete: str) -> list[str]:
    from sbx.secrets.store import stored

    return [name for name in stored() if name.startswith(incomplete)]


@group.command(epilog="Example: sbx mcp add files -- npx -y @modelcontextprotocol/server-filesystem ~/notes")
def add(
    name: str,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    url: Annotated[str | None, typer.Option(help="A remote server, instead of a command.")] = None,
    env: Annotated[list[str] | None, typer.Option("--env", "-e", metavar="K[=V]", help="A variable.")] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[VAR=]NAME",
            help="A stored secret, as its variable or VAR. With --url: as a bearer token, or as HEADER=NAME.",
            autocompletion=_secret_names,
        ),
    ] = None,
    header: Annotated[list[str] | None, typer.Option(metavar="K=V", help="A header, with --url.")] = None,
    sse: Annotated[bool, typer.Option("--sse", help="The URL speaks the older HTTP+SSE transport.")] = False,
    jail: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR[:ro]", help="Run it in a jail that holds only these folders."),
    ] = None,
    no_jail: Annotated[
        bool,
        typer.Option("--no-jail", help="No jail, even if it works in a folder that a sandbox can write."),
    ] = False,
    network: Annotated[
        bool | None,
        typer.Option(
            "--network/--no-network",
            help="Whether its jail has the network. Default: yes, unless a sandbox can write to it.",
        ),
    ] = None,
    replace: Replace = False,
) -> None:
    """Add a server. It runs outside the sandbox, and no sandbox can use it until it is granted."""
    from sbx.mcp.placement import anchored

    if no_jail and (jail or network is False):
        raise UsageError("--no-jail contradicts --jail and --no-network", "choose one")
    server = ServerConfig(
        command=anchored(command, Path.cwd()) if command else [],
        url=url,
        sse=sse,
        env=dict(map(_variable, env or ())),
        headers=dict(map(_header, header or ())),
        secrets=dict(_secret(text, remote=url is not None) for text in secret or ()),
        jailed=False if no_jail else True if jail or network is False else None,
        folders=list(map(_folder, jail or ())),
        network=network,
    )
    check_definition(name, server)
    _check_place(server)
    _store(name, server, replace)
    output.notice(f'Added "{name}". {_exposure(server)}')
    for key in filter(is_credential, (*server.env, *server.headers)):
        output.warn(f"{key} is stored in plain text; `sbx secret set` and --secret keep it safer")
    output.notice(f"No sandbox can use it yet: sbx mcp grant {name}")


def _variable(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value and key not in os.environ:
        raise UsageError(f"the variable {key} is not set", f"write --env {key}=VALUE")
    return key, value if has_value else os.environ[key]


def _header(text: str) -> tuple[str, str]:
    marks = [at for at in (text.find("="), text.find(":")) if at >= 0]
    if not marks:
        raise UsageError("a header needs a name and a value", "write it like --header X-Team=shop")
    return text[: min(marks)].strip(), text[min(marks) + 1 :].strip()


def _secret(text: str, remote: bool) -> tuple[str, str]:
    from sbx.secrets.store import require

    place, _, name = text.rpartition("=")
    try:
        binding = require(name).binding
    except SbxError:
        if place:  # then what was typed may be a value, which is not to be shown
            raise SbxError(
                f"the secret named for {place} is not stored", "`sbx secret ls` lists the names"
            ) from None
        raise
    return place or (binding.headers if remote else binding.variables)[0], name


def _folder(text: str) -> Folder:
    path = Path(text.removesuffix(":ro").removesuffix(":rw")).expanduser().absolute()
    if not path.exists():
        raise UsageError(f"{path} does not exist", "name a folder, with :ro after it for read-only")
    from sbx.mcp.placement import writer_of
    from sbx.workspace.record import writable_folders

    real, shared = path.resolve(), writer_of(path, writable_folders())
    if shared and not real.is_relative_to(shared):
        raise SbxError(f"{path} is a link to {real}, and a sandbox can have made it", "name the real folder")
    return Folder(str(real), read_only=text.endswith(":ro"))


def _check_place(server: ServerConfig) -> None:
    from sbx.mcp import launch, placement
    from sbx.workspace.record import writable_folders

    if server.command:
        writable = writable_folders()
        placement.check_code(server, writable, launch.search_path(server, writable))


def _exposure(server: ServerConfig) -> str:
    from sbx.mcp.jail import jail_of
    from sbx.workspace.record import writable_folders

    if server.url:
        return "It is called from this host, outside the sandbox, whatever the sandbox's network rules say."
    jail = jail_of(server, writable_folders())
    if jail is None:
        return "It runs on this host, outside the sandbox, with all your rights; --jail narrows them."
    held = ", ".join(folder.path + " (read-only)" * folder.read_only for folder in jail.folders)
    why = "" if server.jailed else ", because it works in a folder that a sandbox can write"
    network = "with the network" if jail.network else "no network"
    return f"It runs on this host, outside the sandbox, in a jail ({held or 'no folder'}; {network}){why}."


def _store(name: str, server: ServerConfig, replace: bool) -> None:
    with Servers.edit(servers_path()) as stored:
        if (known := name in stored.servers) and not replace:
            raise SbxError(
                f'there is already an MCP server "{name}"', "pass --replace, or choose another name"
            )
        stored.servers[name] = server
    if known:
        mcp_grants.revoke_everywhere(name)


@group.command(epilog="Example: sbx mcp rm files")
def rm(names: Annotated[list[str], typer.Argument(autocompletion=mcp_grants.server_names)]) -> None:
    """Remove servers, and end their grants in every sandbox."""
    with Servers.edit(servers_path()) as stored:
        for name in dict.fromkeys(names):
            if stored.servers.pop(name, None) is None:
                raise SbxError(f'there is no MCP server "{name}"', "`sbx mcp ls` lists them")
    for name in names:
        mcp_grants.revoke_everywhere(name)


@group.command(epilog="Example: sbx mcp ls --json")
def ls(as_json: Json = False) -> None:
    """List the servers, and the sandboxes that they are granted to."""
    from sbx.mcp.jail import jail_of
    from sbx.workspace.record import writable_folders

    servers, writable = load_servers(), writable_folders()
    users: dict[str, list[str]] = {}
    for sandbox in store.scan()[0]:
        try:
            for grant in load_grants(sandbox).values():
                users.setdefault(grant.server, []).append(sandbox.name)
        except SbxError as error:
            output.warn(error.message)
    rows, listed = [], []
    for name, server in sorted(servers.items()):
        jail, granted = jail_of(server, writable), sorted(users.get(server.id, ()))
        place = "remote" if server.url else "host" if not jail else "jail" + ", offline" * (not jail.network)
        rows.append((name, place, ",".join(granted) or None, server.target))
        listed.append(
            {
                "name": name,
                "url" if server.url else "command": server.target,
                "env": list(server.env),
                "headers": list(server.headers),
                "secrets": server.secrets,
                "jail": jail and msgspec.to_builtins(jail._asdict()),
                "granted": granted,
            }
        )
    if as_json:
        output.as_json(listed)
    elif rows:
        output.table(("NAME", "RUNS", "GRANTED TO", "COMMAND OR URL"), rows)
    else:
        output.notice("No MCP servers. `sbx mcp add` or `sbx mcp import` adds one.")


@group.command("import", epilog="Example: sbx mcp import .vscode/mcp.json")
def import_(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files, or claude, codex, gemini, cursor or vscode. Default: your files for all five."
        ),
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this server.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what was found.")] = False,
    replace: Replace = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Add the servers that other tools are set up with. None is granted."""
    from sbx.cli import mcp_import

    found = mcp_import.find(sources or [], only or [])
    taken = set() if replace else set(load_servers())
    for each in found:
        try:
            if each.server and each.name in taken:
                raise SbxError("there is already a server of that name" + "; pass --replace" * (not replace))
            if each.server:
                _check_place(each.server)
                taken.add(each.name)
        except SbxError as error:
            each.server, each.problem = None, error.message
    mcp_import.show(found, as_json)
    usable = {each.name: each.server for each in found if each.server}
    if usable and not dry_run:
        output.confirm(
            f"Add {', '.join(usable)}? They run outside the sandbox, with your rights.", answered=yes
        )
        for name, server in usable.items():
            mcp_import.move_credentials(name, server)
            _store(name, server, replace)
            output.notice(f'Added "{name}". {_exposure(server)}')
        output.notice("No sandbox can use them yet: sbx mcp grant NAME")
