"""http://mcp.sbx.internal/NAME for one generation of one sandbox. Importing this loads the SDK."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import h11
import mcp_types as types
import msgspec
from mcp import MCPError
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings

from sbx.channel.mux import Stream
from sbx.config.units import show_size
from sbx.mcp import web
from sbx.mcp.backend import Backend
from sbx.mcp.endpoint import Endpoint
from sbx.mcp.grants import HOST, Grant
from sbx.mcp.guard import refusal, refuse_server
from sbx.mcp.host import Host
from sbx.mcp.lines import LineReader, LineWriter
from sbx.mcp.servers import Server

_MAX_CONNECTIONS = 128
_MAX_SHIMS = 32
_MAX_SESSIONS = 128
# Small requests are bounded by the number of connections. Of those that may be large, few are held at once.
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


class _Site:
    """An endpoint's HTTP sessions. Agents rarely end theirs, so the longest unused makes room."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._manager = StreamableHTTPSessionManager(
            endpoint.sdk,
            security_settings=_SECURITY,
            session_idle_timeout=None,
            max_request_body_size=1 << 62,  # held before the SDK sees a request
            max_sessions=_MAX_SESSIONS + _MAX_CONNECTIONS,
        )
        self._open_requests: dict[bytes, int] = {}
        self._running = asyncio.Event()
        self.life = asyncio.create_task(self._live())

    async def _live(self) -> None:
        async with self._manager.run():
            self._running.set()
            await asyncio.Future()

    async def serve(self, request: h11.Request, body: bytes, client: web.Client) -> None:
        await self._running.wait()
        session = dict(request.headers).get(_SESSION, b"")

        async def send(message: web.Message) -> None:
            if not session and (new := dict(message.get("headers", ())).get(_SESSION)):
                self._open_requests[new] = 0
            await client.send(message)

        # A wrong guess costs nothing: either form of answer is valid for any request.
        shortcut = web.Shortcut(send) if session and b'"tools/call"' in body else None
        self._count(session, 1)
        try:
            answer = shortcut.send if shortcut else send
            await self._manager.handle_request(web.scope(request), client.receive, answer)
        finally:
            if shortcut:
                shortcut.close()
            self._count(session, -1)
        if len(self._open_requests) > _MAX_SESSIONS:
            await self._end(min(self._open_requests, key=self._open_requests.__getitem__))

    def _count(self, session: bytes, change: int) -> None:
        if session in self._open_requests:
            self._open_requests[session] = self._open_requests.pop(session) + change

    async def _end(self, session: bytes) -> None:
        async def receive() -> web.Message:
            return {"type": "http.request"}

        async def send(_: web.Message) -> None:
            pass

        del self._open_requests[session]
        request = h11.Request(
            method="DELETE", target="/", headers=[(b"host", HOST.encode()), (_SESSION, session)]
        )
        await self._manager.handle_request(web.scope(request), receive, send)


class Gateway:
    def __init__(self, host: Host, granted: Mapping[str, tuple[Server, Grant]]) -> None:
        self._host = host
        self._granted = granted
        self._sites: dict[str, _Site] = {}
        self._in_use = {"connections": 0, "shims": 0}
        self._large = asyncio.Semaphore(_MAX_LARGE)

    @property
    def busy(self) -> bool:
        return any(site.endpoint.guard.calls for site in self._sites.values())

    async def update(self, granted: Mapping[str, tuple[Server, Grant]]) -> None:
        """Once this returns, nothing is served that `granted` does not hold."""
        self._granted = granted
        await asyncio.gather(*(site.endpoint.update(granted.get(name)) for name, site in self._sites.items()))

    def backends(self) -> list[Backend]:
        return [backend for site in self._sites.values() if (backend := site.endpoint.guard.backend)]

    async def close(self) -> None:
        await self.update({})
        for site in self._sites.values():
            site.life.cancel()
        await asyncio.gather(*(site.life for site in self._sites.values()), return_exceptions=True)

    @contextlib.contextmanager
    def _one_of(self, what: str, limit: int) -> Iterator[None]:
        if self._in_use[what] >= limit:
            raise refusal(f"the MCP gateway serves at most {limit} {what} at once")
        self._in_use[what] += 1
        try:
            yield
        finally:
            self._in_use[what] -= 1

    async def serve(self, stream: Stream) -> None:
        client = web.Client(stream)
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                with self._one_of("connections", _MAX_CONNECTIONS):
                    while request := await client.request():
                        await self._serve_request(request, client)
            except MCPError as error:
                await client.answer(503, _error(None, error), close=True)
            except h11.RemoteProtocolError as error:
                await client.answer(
                    error.error_status_hint, _error(None, refusal("this is not HTTP")), close=True
                )

    async def _serve_request(self, request: h11.Request, client: web.Client) -> None:
        headers, limit = dict(request.headers), self._host.settings.mcp.max_request
        small = b"transfer-encoding" not in headers and int(headers.get(b"content-length", 0)) <= _SMALL
        async with contextlib.nullcontext() if small else self._large:
            try:
                body = await client.body(limit)
            except web.TooLargeError:
                await client.discard_body()
                await client.answer(
                    413, _error(None, refusal(f"a request may hold at most {show_size(limit)}"))
                )
                return
            if len(body) > _SMALL:
                await self._route(request, body, client)
                return
        await self._route(request, body, client)

    async def _route(self, request: h11.Request, body: bytes, client: web.Client) -> None:
        name = request.target.decode().partition("?")[0].strip("/")
        is_shim = dict(request.headers).get(b"upgrade") == _SHIM
        if name not in self._granted:
            await self._refuse(name, body, client, is_shim)
            return
        if name not in self._sites:
            self._sites[name] = _Site(Endpoint(name, self._host))
            await self._sites[name].endpoint.update(self._granted[name])
        if is_shim:
            with self._one_of("shims", _MAX_SHIMS):
                await self._serve_shim(self._sites[name].endpoint, client.stream, await client.upgrade(_SHIM))
        else:
            await self._sites[name].serve(request, body, client)

    async def _refuse(self, name: str, body: bytes, client: web.Client, is_shim: bool) -> None:
        try:
            asked = msgspec.json.decode(body, type=_Request)
        except (ValueError, RecursionError):
            asked = _Request()
        if asked.id is None and not is_shim:
            await client.answer(404, _error(None, refusal("no MCP server is granted at this address")))
            return
        error = refuse_server(self._host, name, asked.method or "connect", asked.params or {})
        # Not 403, which clients take for an invitation to log in, and do not show to the agent.
        await client.answer(404 if is_shim else 200, _error(asked.id, error), close=is_shim)

    async def _serve_shim(self, endpoint: Endpoint, stream: Stream, early: bytes) -> None:
        backlog = [early] if early else []

        async def read() -> bytes:
            return backlog.pop() if backlog else await stream.read()

        writer = LineWriter(stream.write)
        reader = LineReader(read, self._host.settings.mcp.max_request, lambda line, is_message: None, writer)
        await endpoint.sdk.run(reader, writer, endpoint.sdk.create_initialization_options())


def _error(number: int | str | None, error: MCPError) -> dict[str, Any]:
    return {
        "jsonrpc": types.JSONRPC_VERSION,
        "id": number,
        "error": {"code": error.code, "message": error.message},
    }
