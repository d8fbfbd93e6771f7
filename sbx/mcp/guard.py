"""Enforces one sandbox's grant for one server. Every request passes through here, on any transport.

Invariants:
- A request is checked against the current grant, and checked again after any wait.
- It is in the audit trail before the server sees it.
- The server gets only the fields that were checked: never the guest's `_meta`, cursor or roots.
- The sandbox is marked sensitive before a sensitive server can respond.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec
from mcp import MCPError, SessionNotFoundError

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.mcp import grants
from sbx.mcp.backend import Backend, GatewayHost
from sbx.mcp.grants import McpDecision, McpGrant
from sbx.mcp.servers import ServerConfig, is_credential
from sbx.mcp.upstream import LISTINGS, CallerHooks, Json, ServerError, Upstream, scrubbed, size_of
from sbx.secrets.scrub import Scrubber

# In the range that JSON-RPC leaves to implementations.
REFUSED = -32010
# How much of a value an excerpt shows.
_ITEMS, _DEPTH = 12, 4

# For each call: the fields that are passed on.
CALLS = {
    "tools/call": ("name", "arguments"),
    "prompts/get": ("name", "arguments"),
    "resources/read": ("uri",),
    "resources/subscribe": ("uri",),
    "completion/complete": ("ref", "argument", "context"),
}


def _digest(value: Any) -> str:
    """Of the value as compact JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def excerpt(value: Any, scrubber: Scrubber, limit: int = 200, *, guess: bool = True) -> str:
    """Shorten each part separately, so that one long argument cannot hide the others.

    Known secrets are masked. `guess` also masks what only looks like one: good for a log, not an approval.
    """
    short = _shortened(scrubbed(value, scrubber), limit // 3, _DEPTH, guess)
    return one_line(short if isinstance(short, str) else msgspec.json.encode(short).decode(), limit)


def _shortened(value: Any, limit: int, depth: int, guess: bool) -> Any:
    if isinstance(value, str):
        if guess and "://" in value[:limit] and "?" in value[:limit]:
            value = value.partition("?")[0] + "?..."
        return value if len(value) <= limit else value[:limit] + "..."
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        items = [_shortened(item, limit, depth - 1, guess) for item in value[:_ITEMS]]
        return [*items, "..."] if len(value) > _ITEMS else items
    return {
        key[:limit]: "***"
        if guess and is_credential(key[:limit])
        else _shortened(value[key], limit, depth - 1, guess)
        for key in list(value)[:_ITEMS]
    } | ({"...": "..."} if len(value) > _ITEMS else {})


def refusal(message: str) -> MCPError:
    return MCPError(REFUSED, f"sbx: {message}")


def refuse_server(host: GatewayHost, name: str, method: str, params: Json) -> MCPError:
    """The message is the same whether or not the server exists, so a guest cannot probe for servers."""
    shown = excerpt(name, host.scrubber)
    with contextlib.suppress(SbxError):
        host.record("mcp", **_description(host, shown, method, params), decision="deny", rule="no grant")
    return refusal(
        f'MCP server "{shown}" is not granted to sandbox "{host.context.sandbox.name}"; '
        f"the user can run `sbx mcp grant {shown}` on the host"
    )


def _subject(method: str, params: Json) -> tuple[str, str]:
    """What a call is about: tool, prompt or resource, and its name."""
    if method == "completion/complete" and isinstance(ref := params.get("ref"), dict):
        method, params = "prompts/get" if ref.get("type") == "ref/prompt" else "resources/read", ref
    kind = method.partition("s/")[0]
    return kind, str(params.get("uri" if kind == "resource" else "name", ""))


def _arguments(params: Json) -> Any:
    return params.get("arguments") or params.get("argument") or {}


def _description(host: GatewayHost, server: str, method: str, params: Json) -> Json:
    arguments = _arguments(params)
    return {
        "server": server,
        "method": excerpt(method, host.scrubber),
        "tool": excerpt(_subject(method, params)[1], host.scrubber, 600),
        "sent": size_of(arguments),
        "digest": _digest(arguments),
        "arguments": excerpt(arguments, host.scrubber),
    }


class McpGuard:
    def __init__(self, name: str, host: GatewayHost, on_notification: Callable[[str, Json], None]) -> None:
        self.name = name
        self._host = host
        self._forward_notification = on_notification
        self.grant: McpGrant | None = None
        self.backend: Backend | None = None
        self._withheld: set[tuple[str, str]] = set()
        self.calls = 0

    async def update(self, granted: tuple[ServerConfig, McpGrant] | None) -> None:
        """The grant applies before the first await. Returns once a server that lost its grant has ended."""
        old = self.backend
        if granted is None:
            self.grant = self.backend = None
        else:
            server, self.grant = granted
            if old and (old.server, old.questions) == (server, self.grant.questions):
                return
            self.backend = Backend(self.name, server, self.grant.questions, self._host, self._on_notification)
        if old:
            await old.shut_down("was stopped, because its grant changed or ended")

    def _on_notification(self, method: str, params: Json) -> None:
        if self.grant is None:
            return
        if method.endswith("/list_changed"):
            self._forward_notification(method, {})
        elif self.grant.sensitive and self.name not in self._host.read_from:
            return
        elif method == "notifications/message":
            self._forward_notification(method, params)
        elif method == "notifications/resources/updated":
            uri = str(params.get("uri"))
            if grants.judge_resource(self.grant, uri).decision == "allow":
                self._forward_notification(method, {"uri": uri})

    def granted(self, method: str, params: Json) -> tuple[McpGrant, Backend]:
        if self.grant is None or self.backend is None:
            raise refuse_server(self._host, self.name, method, params)
        return self.grant, self.backend

    @contextlib.contextmanager
    def _slot(self, method: str, params: Json) -> Iterator[Backend]:
        backend = self.granted(method, params)[1]
        limit = self._host.context.settings.mcp.max_calls
        if self.calls >= limit:
            why = f"must wait: {limit} calls to this server are under way"
            raise self._refuse(method, params, "max_calls", why)
        self.calls += 1
        try:
            yield backend
        except SbxError as error:
            raise refusal(f"{error.message} ({error.hint})") from None
        finally:
            self.calls -= 1

    async def server_capabilities(self, method: str) -> tuple[Json, str | None]:
        """The server's capabilities, and its instructions if they are the pinned ones."""
        with self._slot(method, {}) as backend:
            upstream = await backend.ready()
            pinned = self.granted(method, {})[0].instructions
            return upstream.capabilities, pinned if pinned == upstream.instructions else None

    async def set_log_level(self, level: str) -> None:
        with self._slot("logging/setLevel", {}) as backend:
            upstream = await backend.ready()
            if "logging" in upstream.capabilities and not upstream.modern:
                await upstream.request("logging/setLevel", {"level": level})

    async def list(self, method: str) -> Json:
        key = LISTINGS[method][0]
        with self._slot(method, {}) as backend:
            if key == "tools":
                tools = await backend.listing(lambda upstream: upstream.tools(fresh=True))
                return {key: [tool for tool in tools.values() if self._shows(tool)]}
            grant = self.granted(method, {})[0]
            if not (grant.prompts if key == "prompts" else grant.resources):
                return {key: []}
            found = await backend.listing(lambda upstream: upstream.listing(method))
            grant = self.granted(method, {})[0]
            judge = grants.judge_prompt if key == "prompts" else grants.judge_resource
            entries = [entry for name, entry in found.items() if judge(grant, name).decision == "allow"]
            if entries and key == "resources" and grant.sensitive:
                self._host.mark_read(self.name)
            return {key: entries}

    def _shows(self, tool: Json) -> bool:
        status = grants.tool_status(self.granted("tools/list", {})[0], tool)
        if status in ("new", "changed") and (seen := (tool["name"], _digest(tool))) not in self._withheld:
            if len(self._withheld) > 4096:
                self._withheld.clear()
            self._withheld.add(seen)
            name = excerpt(tool["name"], self._host.scrubber)
            self._host.record("mcp-server", server=self.name, event="withheld", tool=name, reason=status)
        return status in ("allowed", "asks")

    async def call(self, method: str, params: Json, hooks: CallerHooks) -> Json:
        params = {key: params[key] for key in CALLS[method] if params.get(key) is not None}
        with self._slot(method, params):
            try:
                return await self._call(method, params, hooks)
            except SessionNotFoundError:  # the remote session expired, so the call did not run
                return await self._call(method, params, hooks)

    async def call_approved(self, params: Json, on_send: Callable[[], None]) -> Json:
        """A held tool call that the user has approved. The grant must still allow it."""

        async def decline(question: str, asked: Json) -> Json:
            raise refusal("the attempt that made this call has ended")

        hooks = CallerHooks(lambda method, params: None, decline, lambda question: False, False)
        with self._slot("tools/call", params):
            return await self._call("tools/call", params, hooks, on_send)

    async def _call(
        self, method: str, params: Json, hooks: CallerHooks, on_send: Callable[[], None] | None = None
    ) -> Json:
        host, about = self._host, _description(self._host, self.name, method, params)
        try:
            rule = await self._admit(method, params, is_approved=on_send is not None)
        except ServerError as error:
            host.record("mcp", **about, decision="deny", rule="server failed", error=error.message)
            raise
        grant, backend = self.granted(method, params)
        number = host.record("mcp", **about, decision="allow", rule=rule)
        if grant.sensitive:
            host.mark_read(self.name)
        if on_send:
            on_send()
        read_from = host.read_from

        async def relay(question: str, asked: Json) -> Json:
            """Forward the server's request to the agent. The reply is input to the call, so it is checked."""
            subject = _description(host, self.name, question, {"name": _subject(method, params)[1]})
            entry = host.record("mcp", **subject, decision="allow", rule=f"--{question.partition('/')[0]}")
            answer = await self._timed(entry, subject, hooks.ask(question, asked))
            verdict = await self._judge(method, params)
            if set(host.read_from) - {*read_from, self.name}:
                why = "gets no answer: the sandbox has since read sensitive data"
                raise self._refuse(method, params, "sensitive", why)
            if verdict.decision == "deny":
                raise self._refuse(method, params, verdict.rule, verdict.reason)
            return {key: value for key, value in answer.items() if key != "_meta"}

        return await self._timed(number, about, backend.request(method, params, hooks._replace(ask=relay)))

    async def _timed(self, number: int, about: Json, work: Awaitable[Json]) -> Json:
        began, outcome = time.monotonic(), "cancelled"
        details: Json = {"received": 0}
        try:
            result = await work
            outcome, details["received"] = "tool error" if result.get("isError") else "ok", size_of(result)
            return result
        except ServerError as error:
            outcome, details["error"] = "failed", error.message
            raise
        except MCPError:
            outcome = "error"
            raise
        finally:
            fields = {"server": self.name, "tool": about["tool"], "outcome": outcome}
            fields["duration"] = round(time.monotonic() - began, 4)
            # The call has already run. If recording fails, the trail shows its outcome as unknown.
            with contextlib.suppress(SbxError):
                self._host.record("mcp-result", request=number, **fields, **details)

    def _for_approval(self, name: str, params: Json) -> str:
        name = excerpt(name, self._host.scrubber, 300, guess=False)
        return f"{name} {excerpt(_arguments(params), self._host.scrubber, 450, guess=False)}"

    def _hold_if_write(self, params: Json) -> None:
        """Only the pinned definition's word that a tool reads lets it through."""
        name = _subject("tools/call", params)[1]
        notes = self.granted("tools/call", params)[0].pins.get(name, {}).get("annotations")
        if isinstance(notes, dict) and notes.get("readOnlyHint") is True:
            return
        summary = f"MCP call {self.name}.{self._for_approval(name, params)}"
        why = (
            "was not called, since this is one of several attempts. Go on without it. It is kept as action "
            f"{self._host.propose(self.name, params, summary)[:12]}, which the user can send later"
        )
        raise self._refuse("tools/call", params, "held", why)

    async def _admit(self, method: str, params: Json, is_approved: bool) -> str:
        """The rule that allows the request, once the user has approved it where that is needed."""
        decision, rule, reason = await self._judge(method, params)
        if decision == "deny":
            raise self._refuse(method, params, rule, reason)
        if is_approved:
            return f"approved, {rule}"
        if method == "tools/call" and self._host.context.sandbox.holds_writes:
            self._hold_if_write(params)
        if decision == "allow":
            return rule
        kind, name = _subject(method, params)
        summary = f"{self.name} ({rule}): {kind} {self._for_approval(name, params)}"
        # "Always" can override --ask-tool, but only `declassify` clears the sensitive mark.
        always = None if self._others_read() else lambda: self._host.approve_always(self.name, name)
        action = {"server": self.name, "method": method, "params": params}
        if objection := await self._host.objection(summary, action, always):
            raise self._refuse(method, params, rule, f"needs approval: {objection}")
        again = await self._judge(method, params)
        if again.decision == "deny":
            raise self._refuse(method, params, again.rule, again.reason)
        return f"approved, {rule}"

    def _others_read(self) -> str:
        return ", ".join(name for name in self._host.read_from if name != self.name)

    async def _judge(self, method: str, params: Json) -> McpDecision:
        kind, name = _subject(method, params)
        grant, backend = self.granted(method, params)
        if kind == "tool":
            tools = await backend.listing(Upstream.tools) if grants.names_tool(grant, name) else {}
            verdict = grants.judge_tool(grant, name, tools.get(name))
            rules = [rule for rule in grant.arguments if grants.matching(name, [rule.tool])]
            if verdict.decision != "deny" and rules:
                denial = await asyncio.to_thread(grants.judge_arguments, rules, params.get("arguments", {}))
                verdict = denial or verdict
        else:
            verdict = (grants.judge_prompt if kind == "prompt" else grants.judge_resource)(grant, name)
        if (self.grant, self.backend) != (grant, backend):
            return await self._judge(method, params)
        if verdict.decision != "deny" and (others := self._others_read()):
            return McpDecision("ask", f"has read from sensitive {others}")
        return verdict

    def _refuse(self, method: str, params: Json, rule: str, reason: str) -> MCPError:
        about = _description(self._host, self.name, method, params)
        with contextlib.suppress(SbxError):
            self._host.record("mcp", **about, decision="deny", rule=rule, reason=reason)
        what = f'{_subject(method, params)[0]} "{about["tool"]}"' if about["tool"] else "this request"
        if rule in ("no grant", "pin"):
            reason += f"; the user decides with `sbx mcp grant {self.name}`"
        return refusal(f'{what} of MCP server "{self.name}" {reason}')
