"""A granted server as the guest sees it: an SDK server whose handlers all go through `McpGuard`."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server.connection import Connection
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import ListenHandler
from mcp.shared.subscriptions import ServerEvent, event_from_wire
from mcp_types import methods
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from sbx.mcp.callers import Caller, Context, Outbox, SuspendedCalls, connection_of, is_modern
from sbx.mcp.grants import McpGrant
from sbx.mcp.guard import CALLS, LISTINGS, McpGuard
from sbx.mcp.host import GatewayHost
from sbx.mcp.protocol import Json
from sbx.mcp.redaction import digest
from sbx.mcp.servers import ServerConfig
from sbx.version import __version__

log = logging.getLogger(__name__)

_MAX_KEPT = 32 * 1024  # size of a request that is kept for a whole session or subscription
_MAX_LISTENERS = 32


class _Bus:
    """Implements the SDK's SubscriptionBus, and adds publishing from synchronous code."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[ServerEvent], None]] = []

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    async def publish(self, event: ServerEvent) -> None:
        self.announce(event)

    def announce(self, event: ServerEvent) -> None:
        for listener in self._listeners:
            listener(event)


class _Session:
    """A client of the legacy protocol, which gets notifications without subscribing."""

    def __init__(self, connection: Connection) -> None:
        async def send(notification: Any) -> None:
            data = notification.model_dump(by_alias=True, mode="json", exclude_none=True)
            await connection.notify(data["method"], data.get("params"))

        self.outbox = Outbox(send, connection.protocol_version, "debug")
        self.uris: set[str] = set()


class Endpoint:
    def __init__(self, name: str, host: GatewayHost) -> None:
        self.guard = McpGuard(name, host, self._announce)
        self._suspended = SuspendedCalls()
        self._bus = _Bus()
        self._listen = ListenHandler(self._bus, max_subscriptions=_MAX_LISTENERS, max_buffered_events=256)
        self._listened: Counter[str] = Counter()
        self._sessions: dict[Connection, _Session] = {}
        self.sdk: Server[Any] = Server(name, version=__version__, get_tool_input_schema=self._schema)
        self.sdk.middleware[:] = [self._middleware]
        handlers: dict[str, Callable[[Context], Awaitable[Json]]] = {
            **dict.fromkeys(LISTINGS, lambda context: self.guard.list(context.method)),
            **dict.fromkeys(CALLS, self._call),
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "logging/setLevel": self._set_log_level,
            "server/discover": self._discover,
        }
        for method, handler in handlers.items():
            self.sdk.add_request_handler(method, types.RequestParams, _for_client_version(handler))
        self.sdk.add_request_handler(
            "subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen_to
        )

    async def update(self, granted: tuple[ServerConfig, McpGrant] | None) -> None:
        before = self.guard.grant
        await self.guard.update(granted)
        if self.guard.grant != before:
            for kind in ("tools", "prompts", "resources"):
                self._announce(f"notifications/{kind}/list_changed", {})

    def _schema(self, tool: str) -> Json | None:
        pins = self.guard.grant.pins if self.guard.grant else {}
        return pins.get(tool, {}).get("inputSchema")

    def _announce(self, method: str, params: Json) -> None:
        if event := event_from_wire(method, params):
            self._bus.announce(event)
        for session in self._sessions.values():
            if method != "notifications/resources/updated" or params["uri"] in session.uris:
                session.outbox.put(method, params)

    async def _middleware(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        kept = ctx.method in ("initialize", "subscriptions/listen", "resources/subscribe")
        if kept and digest(ctx.params)[1] > _MAX_KEPT:
            raise MCPError(types.INVALID_PARAMS, f"sbx: this {ctx.method} request is too large")
        if ctx.method != "initialize" or ctx.request_id is None:
            return await call_next(ctx)
        result = await call_next(ctx)
        assert isinstance(result, dict)
        result |= await self._capabilities(ctx.method)
        connection = connection_of(ctx)
        if connection not in self._sessions:
            self._sessions[connection] = _Session(connection)
            connection.exit_stack.callback(self._forget, connection)
        return result

    def _forget(self, connection: Connection) -> None:
        self._sessions.pop(connection).outbox.close()
        self._drop_unused_subscriptions()

    async def _capabilities(self, method: str) -> Json:
        theirs, instructions = await self.guard.server_capabilities(method)
        # Any list can change, since the grant can.
        ours: Json = {
            kind: {"listChanged": True} for kind in ("tools", "prompts", "resources") if kind in theirs
        }
        ours |= {kind: {} for kind in ("logging", "completions") if kind in theirs}
        if theirs.get("resources", {}).get("subscribe"):
            ours["resources"]["subscribe"] = True
        return {"capabilities": ours} | ({"instructions": instructions} if instructions else {})

    async def _discover(self, context: Context) -> Json:
        return {
            "supportedVersions": list(MODERN_PROTOCOL_VERSIONS),
            **await self._capabilities(context.method),
        }

    async def _call(self, context: Context) -> Json:
        params = dict(context.params or {})
        grant = self.guard.granted(context.method, params)[0]
        in_rounds = is_modern(context) and context.method in methods.INPUT_REQUIRED_METHODS
        if in_rounds and params.get("requestState"):
            caller = self._suspended.resume(context, params["requestState"])
            work = self._suspended.advance(caller)
        else:
            session = self._sessions.get(connection_of(context))
            caller = Caller(context, session and session.outbox.log_level)
            work = self.guard.call(context.method, params, caller.hooks)
            if in_rounds and grant.questions:
                caller.work = asyncio.create_task(work)
                work = self._suspended.advance(caller)
        try:
            result = await work
            await caller.outbox.flush()
            return result
        finally:
            caller.outbox.close()

    def _session(self, context: Context) -> _Session:
        if session := self._sessions.get(connection_of(context)):
            return session
        raise MCPError(types.INVALID_REQUEST, "sbx: send initialize first")

    async def _set_log_level(self, context: Context) -> Json:
        level = self._session(context).outbox.log_level = (context.params or {})["level"]
        await self.guard.set_log_level(level)
        return {}

    async def _subscribe(self, context: Context) -> Json:
        session, uri = self._session(context), (context.params or {})["uri"]
        session.uris.add(uri)
        try:
            return await self._call(context)
        except BaseException:
            session.uris.discard(uri)
            raise

    async def _unsubscribe(self, context: Context) -> Json:
        self._session(context).uris.discard((context.params or {})["uri"])
        self._drop_unused_subscriptions()
        return {}

    async def _listen_to(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> HandlerResult:
        self.guard.granted(context.method, {})
        uris = Counter(set(params.notifications.resource_subscriptions or ()))
        self._listened += uris
        try:
            for uri in uris:
                await self.guard.call("resources/subscribe", {"uri": uri}, Caller(context, None).hooks)
            return await self._listen(context, params)
        finally:
            self._listened -= uris
            self._drop_unused_subscriptions()

    def _drop_unused_subscriptions(self) -> None:
        """Drop the server's subscriptions that no client wants any longer."""
        if self.guard.backend:
            wanted = set(self._listened).union(*(session.uris for session in self._sessions.values()))
            self.guard.backend.keep_subscriptions(wanted)


def _for_client_version(
    handler: Callable[[Context], Awaitable[Json]],
) -> Callable[[Context, Any], Awaitable[Json]]:
    """Add the result fields that the modern protocol requires. The SDK removes them for legacy clients."""

    async def handle(context: Context, _: Any) -> Json:
        try:
            result = await handler(context)
        except MCPError:
            raise
        except Exception:
            log.exception("the gateway failed at %s", context.method)
            raise
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            result["_meta"].pop(types.SERVER_INFO_META_KEY)
        if not is_modern(context) or "resultType" in result:
            return result
        # Nothing may be cached: a grant can end at any time.
        fresh = {"ttlMs": 0, "cacheScope": "private"} if context.method in methods.CACHEABLE_METHODS else {}
        return result | fresh | {"resultType": "complete"}

    return handle
