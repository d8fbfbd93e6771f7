"""Granting MCP servers: by `--mcp`, by sbx.toml, and on behalf of `sbx mcp grant`."""

import contextlib
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import SbxError, UsageError
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.mcp.grants import McpGrant, McpGrants, Offer, load_grants, pin
from sbx.sandbox import client, following, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Step

if TYPE_CHECKING:
    from sbx.mcp.servers import ServerConfig


def offer_of(
    name: str, server: "ServerConfig", sandbox: SandboxRecord | None, grant: McpGrant | None
) -> Offer:
    """Runs the server for a moment, the way that the sandbox would."""
    from sbx.mcp.launch import prepare_launch
    from sbx.mcp.upstream import read_offer

    settings = load_settings()
    questions = grant.questions if grant else frozenset()
    return read_offer(name, prepare_launch(server, sandbox, settings), settings, questions)


def terms(grant: McpGrant) -> dict[str, Any]:
    """A grant as it is shown and logged: the pinned tools by name only."""
    said: dict[str, Any] = msgspec.to_builtins(grant)
    del said["server"], said["instructions"]
    return said | {"pins": list(grant.pins), "arguments": list(map(str, grant.arguments))}


def save_grant(sandbox: SandboxRecord, name: str, grant: McpGrant) -> None:
    """The caller reloads the sandbox."""
    said = {key: value for key, value in terms(grant).items() if value}
    note(sandbox, "grant", of="mcp", event="granted", server=name, **said)
    _reset_in_tasks(sandbox, name, grant)
    with McpGrants.editing(sandbox) as stored:
        stored.grants[name] = grant


def drop_grant(holder: SandboxRecord, name: str) -> bool:
    """Returns whether it had one of its own."""
    if name not in McpGrants.of(holder).grants:
        return False
    _reset_in_tasks(holder, name)
    with McpGrants.editing(holder) as stored:
        stored.grants.pop(name, None)
    return True


def _reset_in_tasks(sandbox: SandboxRecord, name: str, new: McpGrant | None = None) -> None:
    """Before the project's grant changes. Its tasks' approvals and stand-ins went by the earlier one.

    A task on another machine has a copy, which is replaced.
    """
    for stub in following.remote_followers(sandbox):
        with contextlib.suppress(SbxError):
            if (had := McpGrants.of(stub).grants.get(name)) and drop_grant(stub, name):
                note(stub, "grant", of="mcp", event="revoked", server=name)
                if new:
                    save_grant(
                        stub,
                        name,
                        replace(new, approved=[], revoked_tools=new.revoked_tools + had.revoked_tools),
                    )
    for task in following.followers(sandbox):
        with contextlib.suppress(SbxError):  # while its grants cannot be read, it has none
            drop_grant(following.stand_in(task), name)
            if name in McpGrants.of(task).amendments:
                with McpGrants.editing(task) as stored:
                    stored.amendments[name].approved = []


def _requested(options: Options) -> dict[str, list[str]]:
    """By server, the tools asked for: NAME:GLOB,GLOB. No glob means everything that the server has."""
    wanted: dict[str, list[str]] = {}
    for text in options.mcp:
        name, colon, rest = text.partition(":")
        globs = [glob.strip() for glob in rest.split(",") if glob.strip()]
        if colon and not globs:
            raise UsageError(f"{text!r} names no tool", f"write {name} for all of them, or {name}:GLOB")
        wanted.setdefault(name.strip(), []).extend(globs)
    return wanted


def grant_requested(options: Options, sandbox: SandboxRecord, holder: SandboxRecord) -> None:
    """The servers are started as `sandbox` would start them, and `holder` gets the grants."""
    for name, tools in _requested(options).items():
        from sbx.mcp.servers import require_server

        server, present = require_server(name), McpGrants.of(holder).grants.get(name)
        if present and present.server == server.id:
            if present.tools != (tools or ["*"]):
                events.notice(f'MCP server "{name}" keeps the grant that it has; `sbx mcp grant` changes it')
            continue
        rest = [] if tools else ["*"]
        grant = McpGrant(server=server.id, tools=tools or ["*"], resources=rest, prompts=rest)
        # A task is refused a server whose jail holds the checkout, which must not keep it from being made.
        asking = None if sandbox.task and server.folders else sandbox
        pin(grant, offer_of(name, server, asking, grant))
        save_grant(holder, name, grant)


def hand_down(sandbox: SandboxRecord, holder: SandboxRecord, defaults: Options) -> None:
    """Give a task's stand-in what the sandbox still has of `defaults`."""
    with McpGrants.editing(holder) as stored:
        stored.grants |= {
            name: each for name, each in load_grants(sandbox).items() if name in _requested(defaults)
        }


class McpStep(Step):
    def revoke(self, change: Change) -> None:
        for name in _requested(change.dropped):
            if drop_grant(following.stand_in(change.sandbox), name) | drop_grant(change.sandbox, name):
                note(change.sandbox, "grant", of="mcp", event="revoked", server=name)

    def check(self, change: Change) -> None:
        if not change.spec.mcp:
            return
        from sbx.mcp import launch, reach
        from sbx.mcp.servers import require_server

        writable = launch.guest_writable(change.sandbox)
        for name in _requested(change.spec):
            if (server := require_server(name)).command:
                reach.check_code(server, writable, launch.search_path(server, writable))

    def apply(self, change: Change) -> None:
        grant_requested(change.spec, change.sandbox, change.sandbox)
        if change.spec.reshare:  # an earlier step has stored the new shares
            self.listed(change.sandbox)

    def listed(self, sandbox: SandboxRecord) -> None:
        """A server that runs for another sandbox may hold a folder that now belongs to this one."""
        if sandbox.workspace != "none" or sandbox.mounts:
            for other in store.sandboxes():
                if other.id != sandbox.id and (other.task or McpGrants.file(other).exists()):
                    with contextlib.suppress(SbxError):
                        client.reload(other, timeout=5)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        for name, grant in load_grants(parent).items() if inherit_grants else ():
            save_grant(child, name, grant)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        for name in load_grants(sandbox):
            note(sandbox, "grant", of="mcp", event="revoked", server=name)
        McpGrants.file(sandbox).unlink(missing_ok=True)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"mcp": {name: terms(grant) for name, grant in load_grants(sandbox).items()}}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        named = [f"{name} ({len(grant.pins)} tools)" for name, grant in load_grants(sandbox).items()]
        return [f"MCP servers, which run outside the sandbox: {', '.join(named)}"] if named else []
