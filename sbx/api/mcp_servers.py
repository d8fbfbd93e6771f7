"""The user's MCP servers. They run outside the sandboxes, and none can be used until it is granted."""

from pathlib import Path

import msgspec

from sbx import events
from sbx.api.mcp_grants import revoke_everywhere
from sbx.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.mcp import launch, placement
from sbx.mcp.grants import load_grants
from sbx.mcp.jail import jail_of
from sbx.mcp.servers import (
    Folder,
    ServerConfig,
    Servers,
    check_definition,
    is_credential,
    load_servers,
    servers_path,
)
from sbx.secrets import store as secrets
from sbx.state import store
from sbx.workspace.record import writable_folders

__all__ = ["Folder", "ServerConfig"]


class JailInfo(msgspec.Struct):
    folders: list[Folder]
    network: bool


class ServerInfo(msgspec.Struct):
    name: str
    remote: bool
    # Its command or URL, with credentials masked.
    target: str
    env: list[str]
    headers: list[str]
    secrets: dict[str, str]
    jail: JailInfo | None
    granted: list[str]


def list_all() -> list[ServerInfo]:
    users: dict[str, list[str]] = {}
    for sandbox in store.scan()[0]:
        try:
            for grant in load_grants(sandbox).values():
                users.setdefault(grant.server, []).append(sandbox.name)
        except SbxError as error:
            events.warn(error.message)
    writable, found = writable_folders(), []
    for name, server in sorted(load_servers().items()):
        jail = jail_of(server, writable)
        found.append(
            ServerInfo(
                name=name,
                remote=bool(server.url),
                target=server.target,
                env=list(server.env),
                headers=list(server.headers),
                secrets=server.secrets,
                jail=JailInfo(list(jail.folders), jail.network) if jail else None,
                granted=sorted(users.get(server.id, ())),
            )
        )
    return found


def secret_place(secret: str, place: str = "", *, remote: bool) -> str:
    """The variable or header that a stored secret is passed in: `place`, or else the secret's own."""
    try:
        binding = secrets.require(secret).binding
    except SbxError:
        if place:  # then what was typed may be a value, which is not to be shown
            raise NotFoundError(
                f"the secret named for {place} is not stored", "`sbx secret ls` lists the names"
            ) from None
        raise
    return place or (binding.headers if remote else binding.variables)[0]


def jail_folder(path: Path, *, read_only: bool) -> Folder:
    path = path.expanduser().absolute()
    if not path.exists():
        raise UsageError(f"{path} does not exist", "name a folder, with :ro after it for read-only")
    real, shared = path.resolve(), placement.writer_of(path, writable_folders())
    if shared and not real.is_relative_to(shared):
        raise SbxError(f"{path} is a link to {real}, and a sandbox can have made it", "name the real folder")
    return Folder(str(real), read_only)


def add(server: str, config: ServerConfig, *, replace: bool = False) -> None:
    """Replacing a server ends its grants. Paths in a command are taken from the current folder."""
    config.command = placement.anchored(config.command, Path.cwd()) if config.command else []
    check_definition(server, config)
    check_place(config)
    store_server(server, config, replace)
    for key in filter(is_credential, (*config.env, *config.headers)):
        events.warn(f"{key} is stored in plain text; `sbx secret set` and --secret keep it safer")


def check_place(config: ServerConfig) -> None:
    """Refuse a command whose code a guest can write."""
    if config.command:
        writable = writable_folders()
        placement.check_code(config, writable, launch.search_path(config, writable))


def store_server(server: str, config: ServerConfig, replace: bool) -> None:
    with Servers.edit(servers_path()) as stored:
        if (known := server in stored.servers) and not replace:
            raise AlreadyExistsError(
                f'there is already an MCP server "{server}"', "pass --replace, or choose another name"
            )
        stored.servers[server] = config
    if known:
        revoke_everywhere(server)
    events.notice(f'Added "{server}". {_exposure(config)}')


def _exposure(config: ServerConfig) -> str:
    if config.url:
        return "It is called from this host, outside the sandbox, whatever the sandbox's network rules say."
    jail = jail_of(config, writable_folders())
    if jail is None:
        return "It runs on this host, outside the sandbox, with all your rights; --jail narrows them."
    held = ", ".join(folder.path + " (read-only)" * folder.read_only for folder in jail.folders)
    why = "" if config.jailed else ", because it works in a folder that a sandbox can write"
    network = "with the network" if jail.network else "no network"
    return f"It runs on this host, outside the sandbox, in a jail ({held or 'no folder'}; {network}){why}."


def remove(servers: list[str]) -> None:
    """Their grants end in every sandbox."""
    with Servers.edit(servers_path()) as stored:
        for server in dict.fromkeys(servers):
            if stored.servers.pop(server, None) is None:
                raise NotFoundError(f'there is no MCP server "{server}"', "`sbx mcp ls` lists them")
    for server in servers:
        revoke_everywhere(server)
