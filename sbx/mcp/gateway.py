"""Serves http://mcp.sbx.internal/NAME for one run of one sandbox. Importing this loads the MCP SDK."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from mcp import MCPError
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.channel.mux import Stream
from sbx.http import messages
from sbx.http.http1 import Http1Server
from sbx.http.messages import Headers, HttpRequest, HttpResponse, MalformedError, Pipe, ResponseWriter
from sbx.mcp.backend import Backend, GatewayHost
from sbx.mcp.endpoint import Endpoint
from sbx.mcp.grants import HOST, McpGrant
from sbx.mcp.guard import excerpt, refusal, refuse_server
from sbx.mcp.servers import ServerConfig
from sbx.mcp.transports import LineReader, LineWriter

Message = MutableMapping[str, Any]

JSON_WAIT = 0.1
MAX_CONNECTIONS = 128
_MAX_SHIMS = 32
_MAX_HEAD = 32 * 1024
_BODY_TIMEOUT = 120
MAX_SESSIONS = 128
# The connection limit bounds the memory of small requests. Large ones also need one of a few slots.
_SMALL, _MAX_LARGE = 64 * 1024, 8
_SHIM = b"mcp-stdio"
_SESSION = b"mcp-session-id"

# A web page in a browser in the guest must not be able to call a server. Loopback names are for forwarders.
_NAMES = [name + port for name in (HOST, "localhost", "127.0.0.1", "[::1]") for port in ("", ":*")]
_SECURITY = TransportSecuritySettings(
    allowed_hosts=_NAMES, allowed_origins=[f"http://{name}" for name in _NAMES]
)


def asgi_scope(method: bytes, host: bytes, headers: Headers) -> Message:
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": method.decode(),
        "scheme": "http",
        "path": "/",
        "query_string": b"",
        "headers": [(b"host", host), *headers],
    }


def json_response(status: int, content: bytes, headers: Headers | None = None) -> HttpResponse:
    headers = [*messages.without(headers or [], b"content-type"), (b"content-type", b"application/json")]
    return messages.whole_response(status, HTTPStatus(status).phrase.encode(), headers, content)


def _answer_in(event: bytes) -> bytes | None:
    """The data of a server-sent event, if it is a JSON-RPC response."""
    data = b"".join(line.removeprefix(b"data:") for line in event.splitlines() if line.startswith(b"data:"))
    try:
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return None
    return data.strip() if "result" in members or "error" in members else None


@dataclass(eq=False, repr=False)
class AsgiRequest:
    """Presents a request, whose body has been read, to the SDK as ASGI. No port is opened on the host.

    For a tool call, an event stream that starts promptly with the result is sent as plain JSON. The SDK
    answers every call of the legacy protocol with a stream. That takes three writes to the guest instead of
    one, and a client spends longer setting up its parser than on the call.
    """

    request: HttpRequest
    _body: bytes | None
    _reply: ResponseWriter
    _disconnected: asyncio.Event

    def __post_init__(self) -> None:
        self.session = messages.header(self.request.headers, _SESSION)
        self._head_only = self.request.method == b"HEAD"
        # A wrong guess costs nothing: either form of response is valid for any request.
        self._prefer_json = bool(self.session) and b'"tools/call"' in (self._body or b"")
        self._delayed: tuple[HttpResponse, asyncio.Task[None]] | None = None
        self._finished = False

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if "status" in message:
            await self._start(message["status"], message.get("headers", []))
            return
        data, end = message.get("body", b""), not message.get("more_body")
        if self._delayed and not self._reply.started and (answer := _answer_in(data)):
            response, data, end = self._delayed[0], answer, True
            self._reply.start(json_response(response.status, data, response.headers))
        await self._write(data, end)

    async def _start(self, status: int, headers: Headers) -> None:
        headers = messages.without(headers, *messages.HOP_BY_HOP)
        declared = messages.header(headers, b"content-length")
        length = 0 if self._head_only or status in (204, 304) else int(declared) if declared else None
        response = HttpResponse(status, HTTPStatus(status).phrase.encode(), headers, length, messages.Body())
        self._reply.start(response)
        if self._prefer_json and messages.header(headers, b"content-type").startswith(b"text/event-stream"):
            self._delayed = response, asyncio.create_task(self._send_headers_later())
        elif length is None:  # otherwise the body is ready, and goes in the same write
            await self._write(b"", False)

    async def _send_headers_later(self) -> None:
        await asyncio.sleep(JSON_WAIT)
        if not self._reply.started:
            await self._write(b"", False)

    async def _write(self, data: bytes, end: bool) -> None:
        if not self._finished:
            self._finished = end
            with contextlib.suppress(OSError):  # the SDK learns of a disconnect from `receive`
                await self._reply.send(b"" if self._head_only else data, end)

    def close(self) -> None:
        if self._delayed:
            self._delayed[1].cancel()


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
            max_sessions=MAX_SESSIONS + MAX_CONNECTIONS,
        )
        self._open_requests: dict[bytes, int] = {}
        self._running = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        async with self._manager.run():
            self._running.set()
            await asyncio.Future()

    async def serve(self, adapter: AsgiRequest) -> None:
        await self._running.wait()
        request, session = adapter.request, adapter.session

        async def send(message: Message) -> None:
            if not session and (new := dict(message.get("headers", ())).get(_SESSION)):
                self._open_requests[new] = 0
            await adapter.send(message)

        self._count(session, 1)
        try:
            scope = asgi_scope(request.method, request.authority, request.headers)
            await self._manager.handle_request(scope, adapter.receive, send)
        finally:
            adapter.close()
            self._count(session, -1)
        if len(self._open_requests) > MAX_SESSIONS:
            await self._end(min(self._open_requests, key=self._open_requests.__getitem__))

    def _count(self, session: bytes, change: int) -> None:
        if session in self._open_requests:
            self._open_requests[session] = self._open_requests.pop(session) + change

    async def _end(self, session: bytes) -> None:
        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(_: Message) -> None:
            pass

        del self._open_requests[session]
        scope = asgi_scope(b"DELETE", HOST.encode(), [(_SESSION, session)])
        await self._manager.handle_request(scope, receive, send)


class Gateway:
    def __init__(self, host: GatewayHost, granted: Mapping[str, tuple[ServerConfig, McpGrant]]) -> None:
        self._host = host
        self._granted = granted
        self._endpoints: dict[str, _HttpSessions] = {}
        self._in_use = {"connections": 0, "shims": 0}
        self._budget = messages.BufferBudget()
        self._large = asyncio.Semaphore(_MAX_LARGE)

    @property
    def busy(self) -> bool:
        return any(each.endpoint.guard.calls for each in self._endpoints.values())

    async def update(self, granted: Mapping[str, tuple[ServerConfig, McpGrant]]) -> None:
        """Once this returns, only the servers in `granted` can be reached."""
        self._granted = granted
        updates = (each.endpoint.update(granted.get(name)) for name, each in self._endpoints.items())
        await asyncio.gather(*updates)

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
                with self._limited("connections", MAX_CONNECTIONS):
                    if first := await stream.read():
                        await server.serve(first)
            except MCPError as error:
                await server.reject(_error_response(503, error))
            finally:
                self._budget.count(-1)
                closed.cancel()

    async def _handle(self, disconnected: asyncio.Event, request: HttpRequest, reply: ResponseWriter) -> None:
        limit = self._host.context.settings.mcp.max_request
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
            name = request.target.decode("latin-1").partition("?")[0].strip("/")
            if name not in self._granted:
                return await _respond(request, reply, self._not_granted(name, body, is_shim=request.upgrade))
            sessions = await self._open(name)
            if not request.upgrade:
                return await sessions.serve(AsgiRequest(request, body, reply, disconnected))
            with self._limited("shims", _MAX_SHIMS):
                pipe, early = await reply.switch(HttpResponse(101, b"", [], 0, request.body))
                return await _serve_shim(sessions.endpoint, pipe, early, limit)

    async def _open(self, name: str) -> _HttpSessions:
        if name not in self._endpoints:
            self._endpoints[name] = _HttpSessions(Endpoint(name, self._host))
            await self._endpoints[name].endpoint.update(self._granted[name])
        return self._endpoints[name]

    async def send(self, name: str, params: dict[str, Any], on_send: Callable[[], None]) -> tuple[bool, str]:
        """Make an approved tool call. Returns whether it succeeded, and the start of its result."""
        try:
            if name not in self._granted:
                raise refuse_server(self._host, name, "tools/call", params)
            result = await (await self._open(name)).endpoint.guard.call_approved(params, on_send)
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


async def _serve_shim(endpoint: Endpoint, pipe: Pipe, early: bytes, limit: int) -> None:
    backlog = [early] if early else []

    async def read() -> bytes:
        return backlog.pop() if backlog else await pipe.read()

    writer = LineWriter(pipe.write)
    reader = LineReader(read, limit, lambda line, is_message: None, writer)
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
    await messages.send_whole(reply, response)


def _not_http(error: MalformedError) -> HttpResponse:
    return _error_response(error.status, refusal("this is not HTTP"))


def _error_response(status: int, error: MCPError, request_id: int | str | None = None) -> HttpResponse:
    details = {"code": error.code, "message": error.message}
    return json_response(status, msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, "error": details}))
