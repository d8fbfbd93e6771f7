"""Serves http://mcp.sbx.internal/NAME for one run of one sandbox. Importing this loads the MCP SDK."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mcp_types as types
import msgspec
from mcp import MCPError
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings

from sbx.channel.mux import Stream
from sbx.config.units import show_size
from sbx.errors import SbxError
from sbx.http.http1_server import Http1Server
from sbx.http.limits import BufferBudget
from sbx.http.messages import HttpRequest, HttpResponse, MalformedError, ResponseWriter, header, send_whole
from sbx.http.pipes import Pipe
from sbx.mcp import asgi
from sbx.mcp.backend import Backend
from sbx.mcp.endpoint import Endpoint
from sbx.mcp.grants import HOST, McpGrant
from sbx.mcp.guard import refusal, refuse_server
from sbx.mcp.host import GatewayHost
from sbx.mcp.lines import LineReader, LineWriter
from sbx.mcp.redaction import excerpt
from sbx.mcp.servers import ServerConfig
from sbx.text import one_line

_MAX_CONNECTIONS = 128
_MAX_SHIMS = 32
_MAX_HEAD = 32 * 1024
_BODY_TIMEOUT = 120
_MAX_SESSIONS = 128
# The connection limit bounds the memory of small requests. Large ones also need one of a few slots.
_SMALL, _MAX_LARGE = 64 * 1024, 8
_SHIM = b"mcp-stdio"
_SESSION = b"mcp-session-id"

# A web page in a browser in the guest must not be able to call a server. Loopback names are for forwarders.
_NAMES = [name + port for name in (HOST, "localhost", "127.0.0.1", "[::1]") for port in ("", ":*")]
_SECURITY = TransportSecuritySettings(
    allowed_hosts=_NAMES, allowed_origins=[f"http://{name}" for name in _NAMES]
)


class _Request(msgspec.Struct):
    id: int | str | None = None
    method: str = ""
    params: dict[str, Any] | None = None


class _HttpSessions:
    """An endpoint's HTTP sessions. Agents rarely close theirs, so the least recently used is evicted."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._manager = StreamableHTTPSessionManager(
            endpoint.sdk,
            security_settings=_SECURITY,
            session_idle_timeout=None,
            max_request_body_size=1 << 62,  # the gateway enforces the limit itself
            max_sessions=_MAX_SESSIONS + _MAX_CONNECTIONS,
        )
        self._open_requests: dict[bytes, int] = {}
        self._running = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        async with self._manager.run():
            self._running.set()
            await asyncio.Future()

    async def serve(
        self, request: HttpRequest, body: bytes, reply: ResponseWriter, disconnected: asyncio.Event
    ) -> None:
        await self._running.wait()
        session = header(request.headers, _SESSION)
        # A wrong guess costs nothing: either form of response is valid for any request.
        is_call = bool(session) and b'"tools/call"' in body
        adapter = asgi.AsgiRequest(
            body, reply, disconnected, head_only=request.method == b"HEAD", prefer_json=is_call
        )

        async def send(message: asgi.Message) -> None:
            if not session and (new := dict(message.get("headers", ())).get(_SESSION)):
                self._open_requests[new] = 0
            await adapter.send(message)

        self._count(session, 1)
        try:
            scope = asgi.scope(request.method, request.authority, request.headers)
            await self._manager.handle_request(scope, adapter.receive, send)
        finally:
            adapter.close()
            self._count(session, -1)
        if len(self._open_requests) > _MAX_SESSIONS:
            await self._end(min(self._open_requests, key=self._open_requests.__getitem__))

    def _count(self, session: bytes, change: int) -> None:
        if session in self._open_requests:
            self._open_requests[session] = self._open_requests.pop(session) + change

    async def _end(self, session: bytes) -> None:
        async def receive() -> asgi.Message:
            return {"type": "http.request"}

        async def send(_: asgi.Message) -> None:
            pass

        del self._open_requests[session]
        scope = asgi.scope(b"DELETE", HOST.encode(), [(_SESSION, session)])
        await self._manager.handle_request(scope, receive, send)


class Gateway:
    def __init__(self, host: GatewayHost, granted: Mapping[str, tuple[ServerConfig, McpGrant]]) -> None:
        self._host = host
        self._granted = granted
        self._endpoints: dict[str, _HttpSessions] = {}
        self._in_use = {"connections": 0, "shims": 0}
        self._budget = BufferBudget()
        self._large = asyncio.Semaphore(_MAX_LARGE)

    @property
    def busy(self) -> bool:
        return any(each.endpoint.guard.calls for each in self._endpoints.values())

    async def update(self, granted: Mapping[str, tuple[ServerConfig, McpGrant]]) -> None:
        """Once this returns, only the servers in `granted` can be reached."""
        self._granted = granted
        await asyncio.gather(
            *(each.endpoint.update(granted.get(name)) for name, each in self._endpoints.items())
        )

    def backends(self) -> list[Backend]:
        return [backend for each in self._endpoints.values() if (backend := each.endpoint.guard.backend)]

    async def close(self) -> None:
        await self.update({})
        for each in self._endpoints.values():
            each.task.cancel()
        await asyncio.gather(*(each.task for each in self._endpoints.values()), return_exceptions=True)

    @contextlib.contextmanager
    def _limited(self, what: str, limit: int) -> Iterator[None]:
        if self._in_use[what] >= limit:
            raise refusal(f"the MCP gateway serves at most {limit} {what} at once")
        self._in_use[what] += 1
        try:
            yield
        finally:
            self._in_use[what] -= 1

    async def serve(self, stream: Stream) -> None:
        disconnected = asyncio.Event()
        server = Http1Server(
            stream,
            self._budget,
            functools.partial(self._handle, disconnected),
            _not_http,
            max_head=_MAX_HEAD,
            upgrade=_SHIM,
            on_disconnect=disconnected.set,
        )
        # The server stops reading while requests are queued, and would not notice the stream closing.
        closed = asyncio.create_task(stream.closed.wait())
        closed.add_done_callback(lambda _: disconnected.set())
        self._budget.count(+1)
        with contextlib.suppress(OSError):
            try:
                with self._limited("connections", _MAX_CONNECTIONS):
                    if first := await stream.read():
                        await server.serve(first)
            except MCPError as error:
                await server.reject(_error_response(503, error))
            finally:
                self._budget.count(-1)
                closed.cancel()

    async def _handle(self, disconnected: asyncio.Event, request: HttpRequest, reply: ResponseWriter) -> None:
        limit = self._host.settings.mcp.max_request
        small = request.length is not None and request.length <= _SMALL
        async with contextlib.AsyncExitStack() as large_slot:
            if not small:
                await large_slot.enter_async_context(self._large)
            try:
                body = await _read_body(request, reply, limit)
            except MalformedError as error:
                return await _respond(request, reply, _not_http(error))
            if len(body) > limit:
                too_large = refusal(f"a request may hold at most {show_size(limit)}")
                return await _respond(request, reply, _error_response(413, too_large))
            if len(body) <= _SMALL:
                await large_slot.aclose()
            return await self._route(request, body, reply, disconnected)

    async def _route(
        self, request: HttpRequest, body: bytes, reply: ResponseWriter, disconnected: asyncio.Event
    ) -> None:
        name = request.target.decode("latin-1").partition("?")[0].strip("/")
        if name not in self._granted:
            await _respond(request, reply, self._not_granted(name, body, is_shim=request.upgrade))
            return
        await self._open(name)
        if request.upgrade:
            with self._limited("shims", _MAX_SHIMS):
                pipe, early = await reply.switch(HttpResponse(101, b"", [], 0, request.body))
                await self._serve_shim(self._endpoints[name].endpoint, pipe, early)
        else:
            await self._endpoints[name].serve(request, body, reply, disconnected)

    async def _open(self, name: str) -> None:
        if name not in self._endpoints:
            self._endpoints[name] = _HttpSessions(Endpoint(name, self._host))
            await self._endpoints[name].endpoint.update(self._granted[name])

    async def send(self, name: str, params: dict[str, Any], on_send: Callable[[], None]) -> tuple[bool, str]:
        """Make an approved tool call. Returns whether it succeeded, and the start of its result."""
        try:
            if name not in self._granted:
                raise refuse_server(self._host, name, "tools/call", params)
            await self._open(name)
            result = await self._endpoints[name].endpoint.guard.call_approved(params, on_send)
        except MCPError as error:
            raise SbxError(one_line(error.message.removeprefix("sbx: "), 300), "see `sbx log`") from None
        return not result.get("isError"), excerpt(result.get("content", ""), self._host.scrubber)

    def _not_granted(self, name: str, body: bytes, *, is_shim: bool) -> HttpResponse:
        try:
            asked = msgspec.json.decode(body, type=_Request)
        except (ValueError, RecursionError):
            asked = _Request()
        if asked.id is None and not is_shim:
            return _error_response(404, refusal("no MCP server is granted at this address"))
        error = refuse_server(self._host, name, asked.method or "connect", asked.params or {})
        # Not 403: clients take that as a prompt to log in, and do not show it to the agent.
        return _error_response(404 if is_shim else 200, error, asked.id)

    async def _serve_shim(self, endpoint: Endpoint, pipe: Pipe, early: bytes) -> None:
        backlog = [early] if early else []

        async def read() -> bytes:
            return backlog.pop() if backlog else await pipe.read()

        writer = LineWriter(pipe.write)
        reader = LineReader(read, self._host.settings.mcp.max_request, lambda line, is_message: None, writer)
        await endpoint.sdk.run(reader, writer, endpoint.sdk.create_initialization_options())


async def _read_body(request: HttpRequest, reply: ResponseWriter, limit: int) -> bytes:
    """Stops reading once the body is longer than `limit`."""
    if not request.authority or b"," in request.authority:
        raise MalformedError("it does not have exactly one Host header")
    await reply.send_continue()
    body = bytearray()
    async with asyncio.timeout(_BODY_TIMEOUT):
        while not request.body.done and len(body) <= limit:
            try:
                body += await request.body.read()
            except ConnectionResetError:
                raise MalformedError("its body is cut short") from None
    return bytes(body)


async def _respond(request: HttpRequest, reply: ResponseWriter, response: HttpResponse) -> None:
    if request.method == b"HEAD":
        response.body.take()
    await send_whole(reply, response)


def _not_http(error: MalformedError) -> HttpResponse:
    return _error_response(error.status, refusal("this is not HTTP"))


def _error_response(status: int, error: MCPError, request_id: int | str | None = None) -> HttpResponse:
    details = {"code": error.code, "message": error.message}
    message = {"jsonrpc": types.JSONRPC_VERSION, "id": request_id, "error": details}
    return asgi.json_response(status, msgspec.json.encode(message))
