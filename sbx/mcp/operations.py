"""Adding, importing and granting MCP servers, and logging in to them.

They run outside the sandboxes, and none can be used until it is granted.
"""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.base.text import one_line
from sbx.base.values import Duration
from sbx.config.settings import load_settings
from sbx.mcp import grants, importing, launch, reach, servers
from sbx.mcp.grants import (
    Amendment,
    ArgumentRule,
    McpGrant,
    McpGrants,
    inherited_grants,
    load_grants,
    matching,
    tool_status,
)
from sbx.mcp.servers import Folder, OAuthClient, ServerConfig, Servers, require_server, servers_path
from sbx.mcp.step import drop_grant, offer_of, save_grant
from sbx.policy import store as policy_store
from sbx.sandbox import client as control
from sbx.sandbox import following, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, on_client
from sbx.sandbox.sessions import run_in_guest
from sbx.secrets import store as secrets
from sbx.secrets.bindings import Binding
from sbx.secrets.operations import chosen_backend
from sbx.version import __version__
from sbx.workspace.record import writable_folders


class GrantProposal(msgspec.Struct):
    """The tools as the server offered them. `accept` takes this, so a later change cannot slip in."""

    sandbox_id: str
    sandbox: str
    server: str
    grant: McpGrant
    # How the tools differ from those of the earlier grant. A person should read this before it is accepted.
    differences: list[str]

    @property
    def url(self) -> str:
        return f"http://{grants.HOST}/{self.server}"

    def tools(self, status: str) -> list[str]:
        return [name for name, tool in self.grant.pins.items() if tool_status(self.grant, tool) == status]


class ToolListing(msgspec.Struct):
    # Each tool's definition, with a "status" added.
    tools: dict[str, dict[str, Any]]
    # What has changed since the grant, and is withheld.
    differences: list[str]


def server_names() -> list[str]:
    return list(servers.load_servers())


def _current_grant(sandbox: SandboxRecord | None, server: str, config: ServerConfig) -> McpGrant | None:
    grant = load_grants(sandbox).get(server) if sandbox else None
    return grant if grant and grant.server == config.id else None


@on_client("on_own_stub")
def propose_grant(
    name: str | None,
    server: str,
    *,
    tools: Sequence[str] = (),
    ask_tools: Sequence[str] = (),
    resources: Sequence[str] = (),
    prompts: Sequence[str] = (),
    arguments: Sequence[ArgumentRule] = (),
    sensitive: bool | None = None,
    sampling: bool | None = None,
    elicitation: bool | None = None,
) -> GrantProposal:
    """Starts the server for a moment. Globs or argument rules that are given replace the earlier ones."""
    config, sandbox = require_server(server), store.reserve(name)
    before = _current_grant(sandbox, server, config)
    after = before or McpGrant(server=config.id, tools=["*"], resources=["*"], prompts=["*"])
    if tools or ask_tools or resources or prompts:
        after = replace(after, tools=[*tools], ask_tools=[*ask_tools], approved=[], revoked_tools=[])
        after = replace(after, resources=[*resources], prompts=[*prompts])
    switches = {"sensitive": sensitive, "sampling": sampling, "elicitation": elicitation}
    after = replace(after, **{key: value for key, value in switches.items() if value is not None})
    after.arguments = [*arguments] or after.arguments
    offer = offer_of(server, config, sandbox, after)
    grants.pin(after, offer)
    if tools and offer.tools and not after.pins:
        raise _no_match(server, ", ".join(tools))
    _check_names(after, list(offer.tools), server, arguments)
    differences = list(grants.differences(before, after, offer)) if before else []
    return GrantProposal(sandbox.id, sandbox.name, server, after, differences)


def accept_grant(proposal: GrantProposal) -> None:
    sandbox = store.require_reserved(proposal.sandbox_id)
    save_grant(sandbox, proposal.server, proposal.grant)
    if sandbox.host:
        control.warm_up(sandbox)
    control.reload(sandbox)


def _no_match(server: str, glob: str) -> UsageError:
    return UsageError(f'no tool of "{server}" matches {glob}', f"`sbx mcp tools {server}` lists them")


def _check_names(grant: McpGrant, offered: list[str], server: str, rules: Sequence[ArgumentRule]) -> None:
    """A misspelt restriction would restrict nothing, so it is an error. A misspelt permission only warns."""
    for glob in (*grant.tools, *grant.ask_tools):
        if glob != "*" and not any(matching(name, [glob]) for name in offered):
            error = _no_match(server, glob)
            if glob in grant.ask_tools:
                raise error
            events.warn(f"{error.message}; {error.hint}")
    for rule in rules:
        if not any(matching(name, [rule.tool]) for name in offered):
            raise _no_match(server, rule.tool)
        for name, tool in grant.pins.items():
            known = set(tool.get("inputSchema", {}).get("properties", {}))
            if matching(name, [rule.tool]) and not {rule.argument, rule.argument.partition(".")[0]} & known:
                events.warn(f'{name} lists no argument "{rule.argument}", and is refused without it')


@on_client("on_own_stub")
def revoke(name: str | None, server: str, tools: Sequence[str] = ()) -> None:
    """End the grant, or only that of some tools. It holds for the next call, also on an open connection."""
    sandbox = following.for_revoking(name)
    holders = (sandbox, *_copies(sandbox))
    if (present := next(filter(None, (load_grants(each).get(server) for each in holders)), None)) is None:
        raise NotFoundError(
            f'"{server}" is not granted to sandbox "{sandbox.name}"', "`sbx mcp ls` shows grants"
        )
    for glob in tools:
        if not any(matching(each, [glob]) for each in present.pins):
            raise NotFoundError(f"no granted tool matches {glob}", f"`sbx mcp tools {server}` lists them")
    if server in inherited_grants(sandbox) or (sandbox.primary and not sandbox.created):
        with McpGrants.editing(sandbox) as stored:
            own = stored.amendments.setdefault(server, Amendment())
            own.is_revoked, own.revoked_tools = not tools, [*own.revoked_tools, *tools]
    _revoke(sandbox, server, present, list(tools))


def _copies(sandbox: SandboxRecord) -> list[SandboxRecord]:
    """The other records that may hold one of its grants."""
    stand_ins = map(following.stand_in, [sandbox, *following.followers(sandbox)])
    return [*stand_ins, *following.remote_followers(sandbox)]


def _revoke(sandbox: SandboxRecord, server: str, present: McpGrant, tools: list[str]) -> None:
    stubs = [each for each in following.remote_followers(sandbox) if server in load_grants(each)]
    for holder in (*_copies(sandbox), sandbox):
        if not tools:
            drop_grant(holder, server)
        elif server in McpGrants.of(holder).grants:
            with McpGrants.editing(holder) as stored:
                if server in stored.grants:
                    stored.grants[server].revoked_tools += tools
    # In this order: a trail that cannot be written must not keep a grant alive.
    try:
        control.reload(sandbox)
    finally:
        for each in (sandbox, *stubs):
            note(each, "grant", of="mcp", event="revoked", server=server, tools=tools or list(present.pins))


def _revoke_everywhere(server: str) -> None:
    """Reaches every sandbox, even if one fails."""
    errors = []
    for sandbox in store.grantees():
        try:
            if present := load_grants(sandbox).get(server):
                _revoke(sandbox, server, present, [])
                events.notice(f'Sandbox "{sandbox.name}" has lost its grant of "{server}".')
        except SbxError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@on_client("on_stub_if_any")
def list_tools(name: str | None, server: str) -> ToolListing:
    """Starts the server for a moment."""
    config = require_server(server)
    sandbox = store.require_reserved(name) if name else store.lookup(name)
    present = _current_grant(sandbox, server, config)
    offer = offer_of(server, config, sandbox, present)
    tools = {
        key: tool | {"status": tool_status(present, tool) if present else "not granted"}
        for key, tool in offer.tools.items()
    }
    return ToolListing(tools, list(grants.differences(present, present, offer)) if present else [])


@forwarded("mcp.declassify", via="declassify")
def declassify(name: str | None) -> list[str]:
    """Let it send data out without approval again. Returns the sensitive servers that it had read from."""
    sandbox = store.require(name)
    if (leader := following.leader(sandbox)) and policy_store.sensitive_servers(leader):
        raise SbxError(
            f'"{sandbox.name}" is a task, and the sandbox of its project has read sensitive data',
            "first run `sbx mcp declassify` in the project's own folder",
        )
    if read := policy_store.sensitive_in_force(sandbox):
        note(sandbox, "grant", of="mcp", event="declassified", servers=read)
        for holder in filter(policy_store.sensitive_servers, (sandbox, following.stand_in(sandbox))):
            policy_store.clear_sensitive(holder)
        control.reload(sandbox)
    return list(read)


class ServerInfo(msgspec.Struct):
    """Not the server's own record, which may hold credentials that were written in plain."""

    name: str
    remote: bool
    # Its command or URL, with credentials masked.
    target: str
    # Only the names.
    env: list[str]
    headers: list[str]
    secrets: dict[str, str]
    jail: reach.Jail | None
    # Whether that also holds the project of each sandbox that it runs for.
    has_project: bool
    granted: list[str]
    oauth: bool
    only_tools: list[str] | None
    hidden_tools: list[str]


def announce_upgrade() -> None:
    """Say once which servers an upgrade has put into a jail, and which of them cannot start there."""
    if not Servers.load_or_new(servers_path()).narrowed:
        return
    with Servers.edit(servers_path()) as stored:
        if names := [name for name in stored.narrowed if name in stored.servers]:
            events.warn(servers.upgrade_notice(names))
        for name in names:
            try:
                launch.check_can_start(stored.servers[name])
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
    around = launch.surroundings(None)
    return [
        ServerInfo(
            name=name,
            remote=bool(server.url),
            target=server.target,
            env=list(server.env),
            headers=list(server.headers),
            secrets=server.secrets,
            jail=reach.jail_of(server, around),
            has_project=not server.folders,
            granted=sorted(users.get(server.id, ())),
            oauth=server.oauth is not None,
            only_tools=server.only_tools,
            hidden_tools=server.hidden_tools,
        )
        for name, server in sorted(servers.load_servers().items())
    ]


def parse_secret(text: str, *, remote: bool) -> tuple[str, str]:
    """[PLACE=]NAME: the variable or header to pass a stored secret in, by default its own, and the secret."""
    place, _, secret = text.rpartition("=")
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
    return place or (binding.headers if remote else binding.variables)[0], secret


def parse_folder(text: str) -> Folder:
    path = Path(text.removesuffix(":ro").removesuffix(":rw")).expanduser().absolute()
    if not path.exists():
        raise UsageError(f"{path} does not exist", "name a folder, with :ro after it for read-only")
    real, shared = path.resolve(), reach.writer_of(path, writable_folders())
    if shared and not real.is_relative_to(shared):
        raise SbxError(f"{path} is a link to {real}, and a sandbox can have made it", "name the real folder")
    return Folder(str(real), read_only=text.endswith(":ro"))


def add(server: str, config: ServerConfig, *, replace: bool = False) -> None:
    """Replacing a server ends its grants. Paths in a command are taken from the current folder."""
    config.command = reach.anchored(config.command, Path.cwd()) if config.command else []
    servers.check_definition(server, config)
    launch.check_can_start(config)
    _store_server(server, config, replace)
    for key in filter(servers.is_credential, (*config.env, *config.headers)):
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
        servers.check_definition(server, config)
        launch.check_can_start(config)
    control.reload_all()
    events.notice(f'Changed "{server}". {_exposure(config)}')


def _store_server(server: str, config: ServerConfig, replace: bool) -> None:
    announce_upgrade()
    with Servers.edit(servers_path()) as stored:
        if (known := stored.servers.get(server)) and not replace:
            raise AlreadyExistsError(
                f'there is already an MCP server "{server}"', "pass --replace, or choose another name"
            )
        stored.servers[server] = config
    if known:
        _revoke_everywhere(server)
        _drop_tokens(server, known)
    events.notice(f'Added "{server}". {_exposure(config)}')


def _exposure(config: ServerConfig) -> str:
    """Where the server runs and what it reaches, as a sentence."""
    if config.url:
        return "It is called from this host, outside the sandbox, whatever the sandbox's network rules say."
    jail = reach.jail_of(config, launch.surroundings(None))
    if jail is None:
        return "It runs on this host, outside the sandbox, with all your rights, and can read your keys."
    held = [f"{each.path} (read-only)" if each.read_only else each.path for each in jail.folders]
    if not config.folders:
        held.insert(0, "the sandbox's project, read-only if synced")
    network = "with the network" if jail.network else "no network"
    if jail.host_ports:
        network += f"; of this host's loopback, port {', '.join(map(str, jail.host_ports))}"
    elif jail.network:
        network += ", not this host's loopback"
    why = ""
    if not jail.network and config.network is None:
        why = " It works in a folder that a sandbox can write, so it gets the network only with --network."
    return f"It runs on this host, outside the sandbox, in a jail ({', '.join(held)}; {network}).{why}"


def remove(names: list[str]) -> None:
    """Their grants end in every sandbox, and so do their logins."""
    with Servers.edit(servers_path()) as stored:
        removed = {server: require_server(server) for server in names}
        stored.servers = {name: each for name, each in stored.servers.items() if name not in removed}
    for server in removed:
        _revoke_everywhere(server)
    for server, config in removed.items():
        _drop_tokens(server, config)


def login(server: str, client: OAuthClient | None = None) -> None:
    """Log in with OAuth, for all sandboxes. Unless `client.machine` is set, this waits for a browser.

    Scopes add to the earlier ones. Without an id, the earlier client stays.
    """
    import asyncio

    from sbx.mcp import oauth, upstream

    config, settings, client = require_server(server), load_settings(), client or OAuthClient()
    servers.check_login(server, config, client)
    earlier = config.oauth
    launched = launch.prepare_launch(replace(config, oauth=None), None, settings)
    config.oauth = replace(
        client if client.client_id or not earlier else earlier,
        backend=earlier.backend if earlier else chosen_backend(),
        scopes=list(dict.fromkeys([*(earlier.scopes if earlier else ()), *client.scopes])),
        lax_issuer=client.lax_issuer or bool(earlier and earlier.lax_issuer),
        callback_port=client.callback_port or (earlier.callback_port if earlier else None),
    )
    patience = Duration(oauth.BROWSER_TIMEOUT + 60)
    settings = replace(settings, mcp=replace(settings.mcp, start_timeout=patience, call_timeout=patience))

    async def connect(auth: Any) -> None:
        launched.auth = auth
        await upstream.fetch_offer(server, launched, settings, frozenset())

    try:
        asyncio.run(oauth.log_in(server, config, settings.network, connect))
        _set_login(server, config)
    except BaseException:
        if not earlier:
            oauth.TokenStore(config).clear()
        raise
    finally:
        launched.close()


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
    _set_login(server, replace(config, oauth=None))


def _drop_tokens(server: str, config: ServerConfig) -> None:
    if config.oauth:
        from sbx.mcp import oauth

        oauth.drop_tokens(server, config, load_settings().network)


class ImportPreview(msgspec.Struct):
    """A server that was found, with its credentials masked. One with a `problem` is not added."""

    name: str
    source: str
    problem: str | None
    reads: list[str]
    notes: list[str]
    remote: bool = False
    target: str = ""
    # Its variables or headers.
    settings: dict[str, str] = {}
    exposure: str = ""


def _preview(found: importing.Found) -> ImportPreview:
    shown = ImportPreview(found.name, found.source, found.problem, found.reads, found.notes)
    if server := found.server:
        shown.remote, shown.target = bool(server.url), server.target
        shown.settings, shown.exposure = server.masked_settings, _exposure(server)
    return shown


def import_servers(
    sources: Sequence[str],
    only: Sequence[str],
    accepts: Callable[[list[ImportPreview]], bool],
    *,
    replace: bool = False,
    jailed: bool = True,
    folders: Sequence[Folder] = (),
) -> bool:
    """Add what is found, if the caller `accepts` it. A source is a file or a tool's name.

    Each is read once, so a later change cannot slip in. Credentials become secrets, bound to no host.
    """
    found = importing.read_sources(sources, store.project_root())
    if missing := set(only) - {each.name for each in found}:
        raise NotFoundError(f'no server "{min(missing)}" was found', "--dry-run shows what there is")
    if not found:
        raise NotFoundError(
            "no MCP servers were found", "name a file that has mcpServers, mcp_servers or servers"
        )
    found = [each for each in found if not only or each.name in only]
    taken = set() if replace else set(servers.load_servers())
    for each in found:
        try:
            if each.server:
                if each.name in taken:
                    flag = "" if replace else "; pass --replace"
                    raise AlreadyExistsError(f"there is already a server of that name{flag}")
                each.server.jailed = jailed or not each.server.command
                each.server.folders = list(folders) if each.server.command else []
                servers.check_definition(each.name, each.server)
                launch.check_can_start(each.server)
                taken.add(each.name)
        except SbxError as error:
            each.server, each.problem = None, "; ".join(filter(None, (error.message, error.hint)))
    if not accepts(list(map(_preview, found))):
        return False
    for each in found:
        if each.server:
            _move_credentials(each.name, each.server)
            _store_server(each.name, each.server, replace)
    return True


def _move_credentials(server: str, config: ServerConfig) -> None:
    written = config.headers if config.url else config.env
    for key in list(filter(servers.is_credential, written)):
        if not (written[key] and written[key].isprintable()):
            continue
        stem = secret = re.sub(r"[^a-z0-9]+", "-", f"mcp-{server}-{key}".lower())[:56].strip("-")
        number = 1
        while secret in secrets.stored():
            secret = f"{stem}-{(number := number + 1)}"
        binding = Binding(variables=[re.sub(r"\W", "_", key)])
        secrets.put(secrets.Secret(name=secret, binding=binding, backend=chosen_backend()), written.pop(key))
        config.secrets[key] = secret
        events.notice(f'{key} is now the secret "{secret}".')


@forwarded("mcp.call_tool", via="waking")
def call_tool(name: str | None, server: str, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Call it from inside the sandbox, as its agent would: grants, approvals and the log all apply.

    Returns the tool's result as MCP has it. The guest passes it on, so it is untrusted.
    """
    client = {"name": "sbx mcp call", "version": __version__}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    requests: list[dict[str, Any]] = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": tool, "arguments": arguments}},
    ]
    lines = "".join(json.dumps({"jsonrpc": "2.0"} | each) + "\n" for each in requests).encode()
    done = run_in_guest(store.require(name), ["sbx-mcp", server], cwd="/", stdin=lines, helper="mcp_call")
    problem = done.stderr.decode(errors="replace").strip().removeprefix("sbx-mcp: ") or "there was no answer"
    for line in done.stdout.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"id": 2, "result": dict(result)}:
                    return result
                case {"error": {"message": str(problem)}}:
                    break
    raise SbxError(
        f"the call failed: {one_line(problem)}", f"`sbx mcp tools {server}` shows what it may call"
    )
