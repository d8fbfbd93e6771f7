"""The checkpoint between one sandbox and one server. Every request passes here, whatever carried it.

Invariants:
- A request is judged by the grant of that moment, and judged again after any wait.
- It is in the audit trail before the server sees it.
- The server gets only the fields that were judged: no `_meta`, cursor or roots of the guest's.
- The sandbox is marked before a sensitive server can answer it.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from mcp import MCPError, SessionNotFoundError

from sbx.errors import SbxError
from sbx.mcp import decision
from sbx.mcp.backend import Backend
from sbx.mcp.decision import Verdict
from sbx.mcp.dialect import Json
from sbx.mcp.grants import Grant
from sbx.mcp.host import Host
from sbx.mcp.redaction import digest, excerpt
from sbx.mcp.servers import Server
from sbx.mcp.upstream import Exchange, ServerError

# In the range that JSON-RPC leaves to implementations.
REFUSED = -32010

# For each listing: its key in the result, and the key that names an entry.
LISTINGS = {
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}
# For each call: the fields that are passed on.
CALLS = {
    "tools/call": ("name", "arguments"),
    "prompts/get": ("name", "arguments"),
    "resources/read": ("uri",),
    "resources/subscribe": ("uri",),
    "completion/complete": ("ref", "argument", "context"),
}


def refusal(message: str) -> MCPError:
    return MCPError(REFUSED, f"sbx: {message}")


def refuse_server(host: Host, name: str, method: str, params: Json) -> MCPError:
    """The same words whether or not the server exists: a guest need not know what the user has added."""
    shown = excerpt(name, host.scrubber)
    with contextlib.suppress(SbxError):
        host.record("mcp", **_description(host, shown, method, params), decision="deny", rule="no grant")
    return refusal(
        f'MCP server "{shown}" is not granted to sandbox "{host.sandbox_name}"; '
        f"the user can run `sbx mcp grant {shown}` on the host"
    )


def _subject(method: str, params: Json) -> tuple[str, str]:
    """What a call is about: tool, prompt or resource, and its name."""
    if method == "completion/complete" and isinstance(ref := params.get("ref"), dict):
        method, params = "prompts/get" if ref.get("type") == "ref/prompt" else "resources/read", ref
    kind = method.partition("s/")[0]
    return kind, str(params.get("uri" if kind == "resource" else "name", ""))


def _description(host: Host, server: str, method: str, params: Json) -> Json:
    arguments = params.get("arguments") or params.get("argument") or {}
    hashed, size = digest(arguments)
    return {
        "server": server,
        "method": excerpt(method, host.scrubber),
        "tool": excerpt(_subject(method, params)[1], host.scrubber, 600),
        "sent": size,
        "digest": hashed,
        "arguments": excerpt(arguments, host.scrubber),
    }


class Guard:
    def __init__(self, name: str, host: Host, on_news: Callable[[str, Json], None]) -> None:
        self.name = name
        self._host = host
        self._on_news = on_news
        self.grant: Grant | None = None
        self.backend: Backend | None = None
        self._withheld: set[tuple[str, str]] = set()
        self.calls = 0

    async def update(self, granted: tuple[Server, Grant] | None) -> None:
        """Takes effect before the first wait, and returns once a server that lost its grant is gone."""
        old = self.backend
        if granted is None:
            self.grant = self.backend = None
        else:
            server, self.grant = granted
            if old and (old.server, old.questions) == (server, self.grant.questions):
                return
            self.backend = Backend(self.name, server, self.grant.questions, self._host, self._hear)
        if old:
            await old.retire("was stopped, because its grant changed or ended")

    def _hear(self, method: str, params: Json) -> None:
        grant = self.grant
        if grant is None:
            return
        if method.endswith("/list_changed"):
            self._on_news(method, {})
        elif grant.sensitive and self.name not in self._host.read_from:
            return
        elif method == "notifications/message":
            self._on_news(method, params)
        elif method == "notifications/resources/updated":
            uri = str(params.get("uri"))
            if decision.judge_resource(grant, uri).decision == "allow":
                self._on_news(method, {"uri": uri})

    def granted(self, method: str, params: Json) -> tuple[Grant, Backend]:
        if self.grant is None or self.backend is None:
            raise refuse_server(self._host, self.name, method, params)
        return self.grant, self.backend

    @contextlib.contextmanager
    def _slot(self, method: str, params: Json) -> Iterator[None]:
        self.granted(method, params)
        limit = self._host.settings.mcp.max_calls
        if self.calls >= limit:
            why = f"must wait: {limit} calls to this server are under way"
            raise self._refuse(method, params, Verdict("deny", "max_calls", why))
        self.calls += 1
        try:
            yield
        except SbxError as error:
            raise refusal(f"{error.message} ({error.hint})") from None
        finally:
            self.calls -= 1

    async def introduce(self, method: str) -> tuple[Json, str | None]:
        """The server's capabilities, and its instructions if they are the pinned ones."""
        with self._slot(method, {}):
            upstream = await self.granted(method, {})[1].ready()
            pinned = self.granted(method, {})[0].instructions
            return upstream.dialect.capabilities, pinned if pinned == upstream.instructions else None

    async def set_log_level(self, level: str) -> None:
        with self._slot("logging/setLevel", {}):
            upstream = await self.granted("logging/setLevel", {})[1].ready()
            if "logging" in upstream.dialect.capabilities and not upstream.dialect.modern:
                await upstream.request("logging/setLevel", {"level": level})

    async def list(self, method: str) -> Json:
        key, identity = LISTINGS[method]
        with self._slot(method, {}):
            grant, backend = self.granted(method, {})
            if key == "tools":
                tools = await backend.tools(fresh=True)
                return {key: [tool for tool in tools.values() if self._shows(tool)]}
            if not (grant.prompts if key == "prompts" else grant.resources):
                return {key: []}
            found = await backend.listing(method, key, identity)
            grant = self.granted(method, {})[0]
            judge = decision.judge_prompt if key == "prompts" else decision.judge_resource
            entries = [entry for name, entry in found.items() if judge(grant, name).decision == "allow"]
            if entries and key == "resources" and grant.sensitive:
                self._host.mark_read(self.name)
            return {key: entries}

    def _shows(self, tool: Json) -> bool:
        standing = decision.standing(self.granted("tools/list", {})[0], tool)
        if standing in ("new", "changed") and (seen := (tool["name"], digest(tool)[0])) not in self._withheld:
            if len(self._withheld) > 4096:
                self._withheld.clear()
            self._withheld.add(seen)
            name = excerpt(tool["name"], self._host.scrubber)
            self._host.record("mcp-server", server=self.name, event="withheld", tool=name, reason=standing)
        return standing in ("allowed", "asks")

    async def call(self, method: str, params: Json, exchange: Exchange) -> Json:
        params = {key: params[key] for key in CALLS[method] if params.get(key) is not None}
        with self._slot(method, params):
            try:
                return await self._call(method, params, exchange)
            except SessionNotFoundError:  # a remote server forgot us, so it has not acted
                return await self._call(method, params, exchange)

    async def _call(self, method: str, params: Json, exchange: Exchange) -> Json:
        host, about = self._host, _description(self._host, self.name, method, params)
        try:
            verdict = await self._admit(method, params)
        except ServerError as error:
            host.record("mcp", **about, decision="deny", rule="server failed", error=error.message)
            raise
        grant, backend = self.granted(method, params)
        number = host.record("mcp", **about, decision="allow", rule=verdict.rule)
        if grant.sensitive:
            host.mark_read(self.name)
        guarded = exchange._replace(
            ask=functools.partial(self._relay, exchange, method, params, host.read_from)
        )
        return await self._timed(number, about, backend.request(method, params, guarded))

    async def _timed(self, number: int, about: Json, work: Awaitable[Json]) -> Json:
        began = time.monotonic()
        try:
            result = await work
        except MCPError as error:
            self._finish(number, about, "failed" if isinstance(error, ServerError) else "error", error, began)
            raise
        except BaseException:
            self._finish(number, about, "cancelled", None, began)
            raise
        self._finish(number, about, "tool error" if result.get("isError") else "ok", result, began)
        return result

    def _finish(self, number: int, about: Json, outcome: str, answer: Any, began: float) -> None:
        fields: Json = {"server": self.name, "tool": about["tool"], "outcome": outcome}
        fields["duration"] = round(time.monotonic() - began, 4)
        fields["received"] = digest(answer)[1] if isinstance(answer, dict) else 0
        if isinstance(answer, ServerError):
            fields["error"] = answer.message
        # The call has happened. With no outcome in the trail it shows as unknown, which is true.
        with contextlib.suppress(SbxError):
            self._host.record("mcp-result", request=number, **fields)

    async def _admit(self, method: str, params: Json) -> Verdict:
        verdict = await self._judge(method, params)
        if verdict.decision == "ask":
            kind, name = _subject(method, params)
            shown = excerpt(params.get("arguments") or params.get("argument") or {}, self._host.scrubber, 450)
            summary = (
                f"{self.name} ({verdict.rule}): {kind} {excerpt(name, self._host.scrubber, 300)} {shown}"
            )
            # "Always" can lift an --ask-tool, but only `declassify` lifts the mark.
            always = (
                None if self._others_read() else functools.partial(self._host.approve_always, self.name, name)
            )
            action = {"server": self.name, "method": method, "params": params}
            if objection := await self._host.objection(summary, action, always):
                raise self._refuse(
                    method, params, Verdict("deny", verdict.rule, f"needs approval: {objection}")
                )
            again = await self._judge(method, params)
            verdict = again if again.decision == "deny" else Verdict("allow", f"approved, {verdict.rule}")
        if verdict.decision == "deny":
            raise self._refuse(method, params, verdict)
        return verdict

    def _others_read(self) -> str:
        return ", ".join(name for name in self._host.read_from if name != self.name)

    async def _judge(self, method: str, params: Json) -> Verdict:
        kind, name = _subject(method, params)
        grant, backend = self.granted(method, params)
        if kind == "tool":
            tools = await backend.tools() if decision.names_tool(grant, name) else {}
            verdict = decision.judge_tool(grant, name, tools.get(name))
            if verdict.decision != "deny" and (rules := decision.rules_for(grant, name)):
                arguments = params.get("arguments", {})
                denial = await asyncio.to_thread(decision.judge_arguments, rules, arguments)
                verdict = denial or verdict
        else:
            verdict = (decision.judge_prompt if kind == "prompt" else decision.judge_resource)(grant, name)
        if (self.grant, self.backend) != (grant, backend):
            return await self._judge(method, params)
        if verdict.decision != "deny" and (others := self._others_read()):
            return Verdict("ask", f"has read from sensitive {others}")
        return verdict

    def _refuse(self, method: str, params: Json, verdict: Verdict) -> MCPError:
        about = _description(self._host, self.name, method, params)
        with contextlib.suppress(SbxError):
            self._host.record("mcp", **about, decision="deny", rule=verdict.rule, reason=verdict.reason)
        what = f'{_subject(method, params)[0]} "{about["tool"]}"' if about["tool"] else "this request"
        remedy = (
            f"; the user decides with `sbx mcp grant {self.name}`"
            if verdict.rule in ("no grant", "pin")
            else ""
        )
        return refusal(f'{what} of MCP server "{self.name}" {verdict.reason}{remedy}')

    async def _relay(
        self,
        exchange: Exchange,
        method: str,
        params: Json,
        read_from: tuple[str, ...],
        question: str,
        asked: Json,
    ) -> Json:
        """Put a server's question to the agent. The answer is more input to the call, so it is judged too."""
        about = _description(self._host, self.name, question, {"name": _subject(method, params)[1]})
        number = self._host.record("mcp", **about, decision="allow", rule=f"--{question.partition('/')[0]}")
        answer = await self._timed(number, about, exchange.ask(question, asked))
        verdict = await self._judge(method, params)
        if set(self._host.read_from) - {*read_from, self.name}:
            verdict = Verdict(
                "deny", "sensitive", "gets no answer: the sandbox has since read sensitive data"
            )
        if verdict.decision == "deny":
            raise self._refuse(method, params, verdict)
        return {key: value for key, value in answer.items() if key != "_meta"}
