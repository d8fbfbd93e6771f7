"""The user's MCP servers. They run outside the sandboxes, and none can be used until it is granted."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from sbx import events
from sbx.api.mcp_grants import revoke_everywhere
from sbx.config.settings import load_settings
from sbx.control import client as control
from sbx.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.mcp import launch, placement, reach
from sbx.mcp.grants import load_grants
from sbx.mcp.jail import bubblewrap
from sbx.mcp.servers import (
    Folder,
    OAuthClient,
    ServerConfig,
    Servers,
    check_definition,
    is_credential,
    load_servers,
    require_server,
    servers_path,
    upgrade_notice,
)
from sbx.mcp.tokens import TokenStore
from sbx.secrets import store as secrets
from sbx.state import store
from sbx.supervisor.mcp_launch import prepare_launch, surroundings
from sbx.workspace.record import writable_folders

__all__ = ["Folder", "OAuthClient", "ServerConfig"]


class JailInfo(msgspec.Struct):
    folders: list[Folder]
    network: bool
    host_ports: list[int] = []
    # Whether it also holds the project of each sandbox that it runs for.
    project: bool = False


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
    oauth: bool = False
    only_tools: list[str] | None = None
    hidden_tools: list[str] = []


def announce_upgrade() -> None:
    """Say once which servers an upgrade has put into a jail, and which of them cannot start there."""
    if not Servers.load_or_new(servers_path()).narrowed:
        return
    with Servers.edit(servers_path()) as stored:
        if names := [name for name in stored.narrowed if name in stored.servers]:
            events.warn(upgrade_notice(names))
        for name in names:
            try:
                check_place(stored.servers[name])
            except SbxError as error:
                events.warn(f'"{name}" needs `sbx mcp set {name}`: {error.message}; {error.hint}')
        stored.narrowed = []


def list_all() -> list[ServerInfo]:
    announce_upgrade()
    users: dict[str, list[str]] = {}
    for sandbox in store.grantees():
        try:
            for grant in load_grants(sandbox).values():
                users.setdefault(grant.server, []).append(sandbox.title)
        except SbxError as error:
            events.warn(error.message)
    around, found = surroundings(None), []
    for name, server in sorted(load_servers().items()):
        jail = reach.jail_of(server, around)
        found.append(
            ServerInfo(
                name=name,
                remote=bool(server.url),
                target=server.target,
                env=list(server.env),
                headers=list(server.headers),
                secrets=server.secrets,
                jail=JailInfo(jail.folders, jail.network, server.host_ports, not server.folders)
                if jail
                else None,
                granted=sorted(users.get(server.id, ())),
                oauth=server.oauth is not None,
                only_tools=server.only_tools,
                hidden_tools=server.hidden_tools,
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
    if secret.startswith(secrets.LOGIN_PREFIX):
        raise UsageError("an agent's login goes only with that agent's requests", "use an API key")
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


def set_jail(
    server: str,
    *,
    jailed: bool = True,
    folders: Sequence[Folder] | None = None,
    network: bool | None = None,
    host_ports: Sequence[int] | None = None,
    reset: bool = False,
) -> None:
    """Change what is given. The grants stay, and so does the rest of the jail unless `reset` is set."""
    announce_upgrade()
    with Servers.edit(servers_path()) as stored:
        config = stored.servers[server] = require_server(server)
        config.jailed = jailed
        if reset or not jailed:
            config.folders, config.network, config.host_ports = [], None, []
        config.folders = config.folders if folders is None else list(folders)
        config.network = config.network if network is None else network
        config.host_ports = config.host_ports if host_ports is None else list(host_ports)
        check_definition(server, config)
        check_place(config)
    control.reload_all()
    events.notice(f'Changed "{server}". {exposure(config)}')


def check_place(config: ServerConfig) -> None:
    """Refuse a command whose code a guest can write, or that cannot work in its jail."""
    if config.command:
        around = surroundings(None)
        placement.check_code(config, around.writable, launch.search_path(config, around.writable))
        reach.check(config, around)
        if config.jailed:
            bubblewrap()


def store_server(server: str, config: ServerConfig, replace: bool) -> None:
    announce_upgrade()
    with Servers.edit(servers_path()) as stored:
        if (known := stored.servers.get(server)) and not replace:
            raise AlreadyExistsError(
                f'there is already an MCP server "{server}"', "pass --replace, or choose another name"
            )
        stored.servers[server] = config
    if known:
        revoke_everywhere(server)
        _drop_tokens(server, known)
    events.notice(f'Added "{server}". {exposure(config)}')


def exposure(config: ServerConfig) -> str:
    """Where the server runs and what it reaches, as a sentence."""
    if config.url:
        return "It is called from this host, outside the sandbox, whatever the sandbox's network rules say."
    jail = reach.jail_of(config, surroundings(None))
    if jail is None:
        return "It runs on this host, outside the sandbox, with all your rights, and can read your keys."
    held = [f"{each.path} (read-only)" if each.read_only else each.path for each in jail.folders]
    if not config.folders:
        held.insert(0, "the sandbox's project, read-only if synced")
    network = "with the network" if jail.network else "no network"
    if jail.host_ports:
        network += f"; of this host's loopback, port {', '.join(map(str, jail.host_ports))}"
    else:
        network += ", not this host's loopback" if jail.network else ""
    why = ""
    if not jail.network and config.network is None:
        why = " It works in a folder that a sandbox can write, so it gets the network only with --network."
    return f"It runs on this host, outside the sandbox, in a jail ({', '.join(held)}; {network}).{why}"


def remove(servers: list[str]) -> None:
    """Their grants end in every sandbox, and so do their logins."""
    with Servers.edit(servers_path()) as stored:
        for server in servers:
            if server not in stored.servers:
                raise NotFoundError(f'there is no MCP server "{server}"', "`sbx mcp ls` lists them")
        removed = {server: stored.servers.pop(server) for server in dict.fromkeys(servers)}
    for server in removed:
        revoke_everywhere(server)
    for server, config in removed.items():
        _drop_tokens(server, config)


def login(server: str, client: OAuthClient | None = None) -> None:
    """Log in with OAuth, for all sandboxes. Unless `client.machine` is set, this waits for a browser.

    Scopes add to the earlier ones. Without an id, the earlier client stays.
    """
    from sbx.api.secrets import chosen_backend
    from sbx.mcp.login import log_in

    config, settings, client = require_server(server), load_settings(), client or OAuthClient()
    _check_login(server, config, client)
    earlier = config.oauth
    config.oauth = None
    launched = prepare_launch(config, None, settings)
    config.oauth = msgspec.structs.replace(
        client if client.client_id or not earlier else earlier,
        backend=earlier.backend if earlier else chosen_backend(),
        scopes=list(dict.fromkeys([*(earlier.scopes if earlier else ()), *client.scopes])),
        lax_issuer=client.lax_issuer or bool(earlier and earlier.lax_issuer),
        callback_port=client.callback_port or (earlier.callback_port if earlier else None),
    )
    try:
        log_in(server, config, launched, settings, events.notice)
        _set_login(server, config)
    except BaseException:
        if not earlier:
            TokenStore(config).clear()
        raise


def _check_login(server: str, config: ServerConfig, client: OAuthClient) -> None:
    if not config.url:
        raise UsageError(
            f'"{server}" is a command, and only a URL has a login', "pass it a key with --secret"
        )
    if "authorization" in map(str.lower, (*config.headers, *config.secrets)):
        raise UsageError(f'"{server}" has a token of its own', "add it again without one, with --replace")
    credentials = [each for each in (client.client_secret, client.private_key) if each]
    if (credentials or client.issuer or client.machine) and not client.client_id:
        raise UsageError("that describes a client, but none is named", "add --client-id ID")
    if len(credentials) > 1 or (client.machine and not credentials):
        raise UsageError("a client has a secret or a key", "give one of --client-secret and --private-key")
    if client.client_secret and client.client_secret not in secrets.stored():
        # What was typed may be the value, which is not to be shown.
        raise NotFoundError("--client-secret names no stored secret", "store it with `sbx secret set NAME`")


def _set_login(server: str, config: ServerConfig) -> None:
    with Servers.edit(servers_path()) as stored:
        if server not in stored.servers or stored.servers[server].id != config.id:
            raise SbxError(f'"{server}" was removed or replaced meanwhile', "log in again")
        stored.servers[server].oauth = config.oauth
    control.reload_all()


def logout(server: str) -> None:
    """Delete its tokens, and ask the authorization server to revoke them. Grants stay."""
    config = require_server(server)
    if not config.oauth:
        raise NotFoundError(f'"{server}" has no login', f"sbx mcp login {server}")
    _drop_tokens(server, config)
    _set_login(server, msgspec.structs.replace(config, oauth=None))


def _drop_tokens(server: str, config: ServerConfig) -> None:
    if config.oauth:
        from sbx.mcp.login import revoke

        revoked = revoke(config, load_settings())
        TokenStore(config).clear()
        events.notice(
            f'The tokens of "{server}" are deleted' + (" and revoked." if revoked else ", but not revoked.")
        )
