"""Keeping one server running for one sandbox, with its tools and its subscriptions."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mcp_types as types
from mcp import MCPError, SessionNotFoundError

from sbx.base.errors import SbxError, explain
from sbx.mcp.launch import Launch
from sbx.mcp.servers import ServerConfig
from sbx.mcp.upstream import CallerHooks, Json, ServerError, Upstream
from sbx.secrets.scrub import Scrubber
from sbx.vm.service import Context

_MAX_STARTS, _START_WINDOW = 5, 10.0
_MAX_SUBSCRIPTIONS = 256


class GatewayHost(Protocol):
    """What the gateway needs from the supervisor."""

    context: Context
    scrubber: Scrubber

    @property
    def read_from(self) -> tuple[str, ...]:
        """The sensitive servers that the sandbox has read from."""

    def mark_read(self, server: str) -> None: ...

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append to the audit trail. Raises SbxError when that fails."""

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        """Ask the user. Returns why not, or None if they approve."""

    def propose(self, server: str, params: dict[str, Any], summary: str) -> str:
        """Keep a tool call for the user to send later. Returns its digest."""

    def approve_always(self, server: str, tool: str) -> None: ...

    async def launch(self, server: ServerConfig) -> Launch: ...


@dataclass(eq=False, repr=False)
class Backend:
    """The server starts on first use, and again if it has exited."""

    _name: str
    server: ServerConfig
    questions: frozenset[str]
    _host: GatewayHost
    _on_notification: Callable[[str, Json], None]

    def __post_init__(self) -> None:
        self._starting: asyncio.Task[Upstream] | None = None
        self._upstream: Upstream | None = None
        self._starts: deque[float] = deque(maxlen=_MAX_STARTS)
        self._last_failure = ""
        self._shutdown_reason: str | None = None
        self._subscribed: set[str] = set()
        self._unwanted: set[str] = set()
        self._unsubscribing: asyncio.Task[None] | None = None
        self.jailed = False

    async def ready(self) -> Upstream:
        if self._shutdown_reason:
            raise self._error(self._shutdown_reason)
        if self._starting is None and self._upstream and self._upstream.alive:
            return self._upstream
        if self._starting is None:
            # A separate task, so that one cancelled caller does not fail the others.
            self._starting = asyncio.create_task(self._start())
            self._starting.add_done_callback(self._started)
        return await asyncio.shield(self._starting)

    def _started(self, task: "asyncio.Task[Upstream]") -> None:
        self._starting = None
        if not task.cancelled():
            task.exception()

    def _error(self, what: str) -> ServerError:
        message = self._host.scrubber.scrub_text(f'MCP server "{self._name}" {what}')
        return ServerError(types.INTERNAL_ERROR, message)

    async def _start(self) -> Upstream:
        if len(self._starts) == _MAX_STARTS and time.monotonic() - self._starts[0] < _START_WINDOW:
            raise self._error(
                f"keeps failing, so it rests for {_START_WINDOW:g} s; the last time it {self._last_failure}"
            )
        self._starts.append(time.monotonic())
        if self._upstream:
            await asyncio.wait([self._upstream.task])
        host = self._host
        try:
            launch = await host.launch(self.server)
        except (SbxError, OSError) as error:
            cause = explain(error) or SbxError(str(error))
            self._last_failure = f"could not be started: {cause.message} ({cause.hint})"
            raise self._error(self._last_failure) from None
        if self._shutdown_reason:
            launch.close()
            raise self._error(self._shutdown_reason)
        self.jailed = launch.jail is not None
        upstream = self._upstream = Upstream(
            self._name, launch, host.context.settings, host.scrubber, self.questions, self._on_notification
        )
        upstream.task.add_done_callback(lambda _: self._ended(upstream))
        self._note("start", jailed=self.jailed)
        await upstream.handshake()
        for uri in list(self._subscribed):
            with contextlib.suppress(MCPError):
                await self._send_subscription(upstream, "resources/subscribe", uri)
        return upstream

    def _ended(self, upstream: Upstream) -> None:
        self._last_failure = upstream.end_reason
        self._note("end", reason=upstream.end_reason)

    def _note(self, event: str, **fields: object) -> None:
        with contextlib.suppress(SbxError):
            self._host.record("mcp-server", server=self._name, event=event, **fields)

    async def listing(self, ask: Callable[[Upstream], Awaitable[dict[str, Json]]]) -> dict[str, Json]:
        """If the server has ended its session, it is asked again in a new one."""
        try:
            return await ask(await self.ready())
        except SessionNotFoundError:
            return await ask(await self.ready())

    async def request(self, method: str, params: Json, hooks: CallerHooks) -> Json:
        upstream = await self.ready()
        if method != "resources/subscribe":
            return await upstream.request(method, params, hooks)
        uri = params["uri"]
        if len(self._subscribed | {uri}) > _MAX_SUBSCRIPTIONS:
            raise MCPError(
                types.INVALID_REQUEST, f"sbx keeps at most {_MAX_SUBSCRIPTIONS} subscriptions a server"
            )
        self._subscribed.add(uri)
        try:
            await self._send_subscription(upstream, "resources/subscribe", uri)
        except BaseException:
            self._subscribed.discard(uri)
            raise
        return {}

    def keep_subscriptions(self, wanted: set[str]) -> None:
        self._unwanted |= self._subscribed - wanted
        self._subscribed &= wanted
        if self._unwanted and (self._unsubscribing is None or self._unsubscribing.done()):
            self._unsubscribing = asyncio.create_task(self._drop_unused_subscriptions())

    async def _drop_unused_subscriptions(self) -> None:
        while self._unwanted:
            uri, upstream = self._unwanted.pop(), self._upstream
            if upstream and upstream.alive and self._starting is None and uri not in self._subscribed:
                with contextlib.suppress(MCPError):
                    await self._send_subscription(upstream, "resources/unsubscribe", uri)

    async def _send_subscription(self, upstream: Upstream, method: str, uri: str) -> None:
        if upstream.modern:
            await upstream.listen(self._subscribed)
        else:
            await upstream.request(method, {"uri": uri})

    def restart(self, why: str) -> None:
        """End the process. The next use starts another."""
        self._starts.clear()
        if self._upstream:
            self._upstream.close(why)

    async def shut_down(self, why: str) -> None:
        """End the process for good."""
        self._shutdown_reason = why
        self.restart(why)
        if self._upstream:
            await asyncio.wait([self._upstream.task])
