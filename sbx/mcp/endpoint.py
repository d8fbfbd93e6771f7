"""A granted server as the guest sees it: an SDK server whose handlers all go through `McpGuard`."""

import asyncio
import contextlib
import logging
import os
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any, get_args

import mcp_types as types
from mcp import MCPError
from mcp.server.connection import Connection
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import event_from_wire
from mcp_types import SubscriptionsListenRequestParams, methods
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import RootModel

from sbx.mcp.backend import GatewayHost
from sbx.mcp.grants import McpGrant
from sbx.mcp.guard import CALLS, McpGuard
from sbx.mcp.servers import ServerConfig
from sbx.mcp.upstream import LISTINGS, CallerHooks, Json, size_of
from sbx.version import __version__

log = logging.getLogger(__name__)

Context = ServerRequestContext[Any, Any]
Handler = Callable[[Context], Awaitable[Json]]

_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
_KINDS = ("tools", "prompts", "resources")
_BACKLOG = 256
_MAX_NOTIFICATION = 64 * 1024
_MAX_KEPT = 32 * 1024  # size of a request that is kept for a whole session or subscription
_MAX_LISTENERS = 32
_OVER = "sbx: the call that asked for this input is over; call again"


def _is_modern(context: Context) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def _connection_of(context: Context) -> Connection:
    # The SDK has no public way yet from a request to the connection that outlives it.
    return context.session._connection


class Outbox:
    """Notifications for one client, in order. If it does not read them, the oldest are dropped."""

    def __init__(self, send: Callable[[Any], Awaitable[None]], version: str, log_level: object) -> None:
        self._send = send
        self._version = version
        self.log_level = log_level
        self._waiting: deque[Any] = deque(maxlen=_BACKLOG)
        self._sending: asyncio.Task[None] | None = None

    def put(self, method: str, params: Json) -> None:
        if method == "notifications/message":
            wanted = _LEVELS[_LEVELS.index(self.log_level) :] if self.log_level in _LEVELS else ()
            if params.get("level") not in wanted:
                return
        if size_of(params) > _MAX_NOTIFICATION:
            return
        with contextlib.suppress(KeyError, ValueError):
            self._waiting.append(methods.parse_server_notification(method, self._version, params or None))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._waiting:
            await self._send(self._waiting.popleft())

    async def flush(self) -> None:
        if self._sending and not self._sending.done():
            await asyncio.wait([self._sending])

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()


class Caller:
    """The client of one call.

    A legacy client receives a server's question as a request. A modern client receives it as the result of
    its call, and calls again with the answer. The call to the server stays open in the meantime.
    """

    work: "asyncio.Task[Json]"  # only while the call may outlive the request that made it

    def __init__(self, context: Context, session_log_level: object) -> None:
        self.method = context.method
        self._attach(context)
        level = self._meta.get(types.LOG_LEVEL_META_KEY) if _is_modern(context) else session_log_level
        self.outbox = Outbox(self._notify, context.protocol_version, level)
        self._open: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self._asked = asyncio.Event()
        self.hooks = CallerHooks(self._queue, self._ask, self._can_answer, "progressToken" in self._meta)

    def _attach(self, context: Context) -> None:
        self._context = context
        self._meta: Json = (context.params or {}).get("_meta") or {}

    def _queue(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            params = params | {"progressToken": self._meta.get("progressToken")}
        self.outbox.put(method, params)

    async def _notify(self, notification: Any) -> None:
        await self._context.session.send_notification(notification, self._context.request_id)

    def _can_answer(self, method: str) -> bool:
        able = getattr(self._context.session.client_capabilities, method.partition("/")[0], None) is not None
        return able and (not _is_modern(self._context) or self.method in methods.INPUT_REQUIRED_METHODS)

    async def _ask(self, method: str, params: Json) -> Json:
        context = self._context
        await self.outbox.flush()
        if not _is_modern(context):
            question: Any = types.Request[Json, str](method=method, params=params)
            related = ServerMessageMetadata(related_request_id=context.request_id)
            return (await context.session.send_request(question, RootModel[Json], metadata=related)).root
        key, answer = os.urandom(8).hex(), asyncio.Future[Json]()
        self._open[key] = ({"method": method, "params": params}, answer)
        self._asked.set()
        try:
            return await answer
        finally:
            self._open.pop(key, None)

    def resume(self, context: Context) -> None:
        self._attach(context)
        for key, answer in ((context.params or {}).get("inputResponses") or {}).items():
            if (question := self._open.pop(key, None)) and not question[1].done():
                question[1].set_result(answer)

    async def advance(self, suspended: "dict[str, Caller]") -> Json:
        """The call's result, or else the questions that the client must answer first.

        The call then waits in `suspended`, until the client resumes it or the call timeout ends it.
        """
        self.work.add_done_callback(lambda _: self._asked.set())
        try:
            while not self._open and not self.work.done():
                self._asked.clear()
                await self._asked.wait()
        except BaseException:
            self.work.cancel()
            raise
        if self.work.done():
            return self.work.result()

        def expire(work: "asyncio.Task[Json]") -> None:
            if suspended.pop(state, None) and not work.cancelled():
                work.exception()

        state = os.urandom(16).hex()
        suspended[state] = self
        self.work.add_done_callback(expire)
        questions = {key: question for key, (question, _) in self._open.items()}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": state}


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
        self._suspended: dict[str, Caller] = {}
        self._spawn = host.context.spawn
        self._bus = InMemorySubscriptionBus()
        self._listen = ListenHandler(self._bus, max_subscriptions=_MAX_LISTENERS, max_buffered_events=256)
        self._listened: Counter[str] = Counter()
        self._sessions: dict[Connection, _Session] = {}
        self.sdk: Server[Any] = Server(name, version=__version__, get_tool_input_schema=self._schema)
        self.sdk.middleware[:] = [self._middleware]
        handlers: dict[str, Handler] = {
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
            "subscriptions/listen", SubscriptionsListenRequestParams, self._listen_to
        )

    async def update(self, granted: tuple[ServerConfig, McpGrant] | None) -> None:
        before = self.guard.grant
        await self.guard.update(granted)
        if self.guard.grant != before:
            for kind in _KINDS:
                self._announce(f"notifications/{kind}/list_changed", {})

    def _schema(self, tool: str) -> Json | None:
        pins = self.guard.grant.pins if self.guard.grant else {}
        return pins.get(tool, {}).get("inputSchema")

    def _announce(self, method: str, params: Json) -> None:
        if event := event_from_wire(method, params):
            self._spawn(self._bus.publish(event))
        for session in self._sessions.values():
            if method != "notifications/resources/updated" or params["uri"] in session.uris:
                session.outbox.put(method, params)

    async def _middleware(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        kept = ctx.method in ("initialize", "subscriptions/listen", "resources/subscribe")
        if kept and size_of(ctx.params) > _MAX_KEPT:
            raise MCPError(types.INVALID_PARAMS, f"sbx: this {ctx.method} request is too large")
        result = await call_next(ctx)
        if ctx.method != "initialize" or ctx.request_id is None:
            return result
        assert isinstance(result, dict)
        result |= await self._capabilities(ctx.method)
        connection = _connection_of(ctx)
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
        ours: Json = {kind: {"listChanged": True} for kind in _KINDS if kind in theirs}
        ours |= {kind: {} for kind in ("logging", "completions") if kind in theirs}
        if theirs.get("resources", {}).get("subscribe"):
            ours["resources"]["subscribe"] = True
        return {"capabilities": ours} | ({"instructions": instructions} if instructions else {})

    async def _discover(self, context: Context) -> Json:
        return {"supportedVersions": [*MODERN_PROTOCOL_VERSIONS]} | await self._capabilities(context.method)

    async def _call(self, context: Context) -> Json:
        params = dict(context.params or {})
        grant = self.guard.granted(context.method, params)[0]
        in_rounds = _is_modern(context) and context.method in methods.INPUT_REQUIRED_METHODS
        if in_rounds and params.get("requestState"):
            caller = self._suspended.pop(params["requestState"], None)
            if caller is None or caller.method != context.method:
                raise MCPError(types.INVALID_PARAMS, _OVER)
            caller.resume(context)
            work = caller.advance(self._suspended)
        else:
            session = self._sessions.get(_connection_of(context))
            caller = Caller(context, session and session.outbox.log_level)
            work = self.guard.call(context.method, params, caller.hooks)
            if in_rounds and grant.questions:
                caller.work = asyncio.create_task(work)
                work = caller.advance(self._suspended)
        try:
            result = await work
            await caller.outbox.flush()
            return result
        finally:
            caller.outbox.close()

    def _session(self, context: Context) -> _Session:
        if session := self._sessions.get(_connection_of(context)):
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

    async def _listen_to(self, context: Context, params: SubscriptionsListenRequestParams) -> HandlerResult:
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


def _for_client_version(handler: Handler) -> Callable[[Context, Any], Awaitable[Json]]:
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
        if not _is_modern(context) or "resultType" in result:
            return result
        # Nothing may be cached: a grant can end at any time.
        fresh = {"ttlMs": 0, "cacheScope": "private"} if context.method in methods.CACHEABLE_METHODS else {}
        return result | fresh | {"resultType": "complete"}

    return handle
