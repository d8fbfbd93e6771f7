"""Sends notifications and server requests to a client in the guest, in either version of the protocol.

A legacy client receives a server's question as a request. A modern client receives it as the result of its
call, and calls again with the answer. The call to the server stays open in the meantime.
"""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, get_args

import mcp_types as types
from mcp import MCPError
from mcp.server.connection import Connection
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp_types import methods
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import RootModel

from sbx.mcp.protocol import Json
from sbx.mcp.redaction import digest
from sbx.mcp.upstream import CallerHooks

Context = ServerRequestContext[Any, Any]

_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
_BACKLOG = 256
_MAX_NOTIFICATION = 64 * 1024


def is_modern(context: Context) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def connection_of(context: Context) -> Connection:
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
        if digest(params)[1] > _MAX_NOTIFICATION:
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
    """The client of one call."""

    work: "asyncio.Task[Json]"  # only while the call may outlive the request that made it

    def __init__(self, context: Context, session_log_level: object) -> None:
        self.method = context.method
        self._attach(context)
        level = self._meta.get(types.LOG_LEVEL_META_KEY) if is_modern(context) else session_log_level
        self.outbox = Outbox(self._notify, context.protocol_version, level)
        self._open: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self._asked = asyncio.Event()

    def _attach(self, context: Context) -> None:
        self._context = context
        self._meta: Json = (context.params or {}).get("_meta") or {}

    @property
    def hooks(self) -> CallerHooks:
        return CallerHooks(
            self._queue_notification, self._ask, self._can_answer, "progressToken" in self._meta
        )

    def _queue_notification(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            params = params | {"progressToken": self._meta.get("progressToken")}
        self.outbox.put(method, params)

    async def _notify(self, notification: Any) -> None:
        await self._context.session.send_notification(notification, self._context.request_id)

    def _can_answer(self, method: str) -> bool:
        able = getattr(self._context.session.client_capabilities, method.partition("/")[0], None) is not None
        return able and (not is_modern(self._context) or self.method in methods.INPUT_REQUIRED_METHODS)

    async def _ask(self, method: str, params: Json) -> Json:
        context = self._context
        await self.outbox.flush()
        if not is_modern(context):
            question: Any = types.Request[Json, str](method=method, params=params)
            related = ServerMessageMetadata(related_request_id=context.request_id)
            return (await context.session.send_request(question, RootModel[Json], metadata=related)).root
        key, answer = os.urandom(8).hex(), asyncio.get_running_loop().create_future()
        self._open[key] = ({"method": method, "params": params}, answer)
        self._asked.set()
        try:
            result: Json = await answer
            return result
        finally:
            self._open.pop(key, None)

    def resume(self, context: Context) -> None:
        self._attach(context)
        for key, answer in ((context.params or {}).get("inputResponses") or {}).items():
            if (question := self._open.pop(key, None)) and not question[1].done():
                question[1].set_result(answer)

    async def questions(self) -> dict[str, Json]:
        """Wait until the server asks something, or `work` is done and there is nothing to ask."""
        self.work.add_done_callback(lambda _: self._asked.set())
        while not self._open and not self.work.done():
            self._asked.clear()
            await self._asked.wait()
        return {} if self.work.done() else {key: question for key, (question, _) in self._open.items()}


class SuspendedCalls:
    """Calls from modern clients that are waiting for the client's input. The call timeout ends them."""

    def __init__(self) -> None:
        self._suspended: dict[str, Caller] = {}

    def resume(self, context: Context, state: str) -> Caller:
        caller = self._suspended.pop(state, None)
        if caller is None or caller.method != context.method:
            raise MCPError(
                types.INVALID_PARAMS, "sbx: the call that asked for this input is over; call again"
            )
        caller.resume(context)
        return caller

    async def advance(self, caller: Caller) -> Json:
        """The call's result, or the questions that the client must answer first."""
        try:
            questions = await caller.questions()
        except BaseException:
            caller.work.cancel()
            raise
        if not questions:
            return caller.work.result()
        state = os.urandom(16).hex()
        self._suspended[state] = caller
        caller.work.add_done_callback(lambda _: self._expire(state))
        return {"resultType": "input_required", "inputRequests": questions, "requestState": state}

    def _expire(self, state: str) -> None:
        if (caller := self._suspended.pop(state, None)) and not caller.work.cancelled():
            caller.work.exception()
