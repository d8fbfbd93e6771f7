"""The HTTP/1.1 server that guests talk to, for both the proxy and the MCP gateway.

One task reads ahead, so that it notices a disconnect. Another handles the requests in order.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Callable, Sequence

import httptools

from sbx.http import http1
from sbx.http.limits import MAX_PIPELINED, MAX_REQUEST_HEAD, BufferBudget
from sbx.http.messages import Body, Handler, Header, HttpRequest, HttpResponse, MalformedError, send_whole
from sbx.http.pipes import Pipe, Signal, finish

_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
# How long a client that has stopped sending is served while no data moves.
HALF_CLOSE_TIMEOUT = 3


class Http1Server(http1.MessageParser):
    def __init__(
        self,
        pipe: Pipe,
        budget: BufferBudget,
        handle: Handler,
        refuse: Callable[[MalformedError], HttpResponse],
        *,
        max_head: int = MAX_REQUEST_HEAD,
        upgrade: bytes = b"websocket",
        on_disconnect: Callable[[], None] | None = None,
    ) -> None:
        """`upgrade` is the only protocol that a client may switch to.

        When the client disconnects, `on_disconnect` is called. Without it, the task in `serve` is cancelled.
        """
        super().__init__(max_head)
        self.upgrade = upgrade
        self._on_disconnect = on_disconnect
        self.pipe = pipe
        self.writes = 0
        self.beyond_upgrade = b""
        self._budget = budget
        self._handle = handle
        self._refuse = refuse
        self._parser = httptools.HttpRequestParser(self)
        self._queue: deque[_Http1Writer] = deque()
        self._error: MalformedError | None = None
        self._reading = True
        self._arrived = Signal()
        self._room = Signal()

    async def serve(self, first: bytes) -> None:
        """`first` is what has already been read from the pipe, and must not be empty."""
        worker = asyncio.current_task()
        assert worker is not None
        reader = asyncio.create_task(self._read(first, worker))
        try:
            while reply := await self._next():
                await self._handle(reply.request, reply)
                if not reply.finished:
                    raise ConnectionAbortedError
                if not reply.keep_alive:
                    await self._discard(reply.request.body)
                    break
            else:
                if self._error:
                    await self.reject(self._refuse(self._error))
            await finish(self.pipe)
        finally:
            reader.cancel()

    async def reject(self, response: HttpResponse) -> None:
        """Send a last response that belongs to no request."""
        await send_whole(_Http1Writer(self, HttpRequest(b"", b"", b"", [], 0, Body()), False, True), response)

    async def _next(self) -> "_Http1Writer | None":
        while not self._queue and self._reading:
            await self._arrived.wait()
        self._room.wake()
        return self._queue.popleft() if self._queue else None

    async def _discard(self, body: Body) -> None:
        """Many clients read the response only after sending their whole body."""
        with contextlib.suppress(OSError):
            while not body.done:
                async with asyncio.timeout(HALF_CLOSE_TIMEOUT):
                    await body.read()

    async def _read(self, data: bytes, worker: asyncio.Task[object]) -> None:
        try:
            while data and self._feed(data):
                self._arrived.wake()
                data = b""
                while len(self._queue) > 1 or (self._body and self._body.waiting > self._budget.chunk // 2):
                    await self._room.wait()
                data = await self.pipe.read(self._budget.chunk)
        except MalformedError as error:
            self._error = error
            self._queue.clear()
        except OSError:
            if not self._on_disconnect:
                worker.cancel()
                return
            self._queue.clear()
        self._reading = False
        self._arrived.wake()
        if self._body:
            self._body.fail(self._error or ConnectionResetError("the client left during its request"))
        if self._on_disconnect:
            self._on_disconnect()
        elif not data:
            # The client may only have half-closed, so keep serving it while the response makes progress.
            before = -1
            while before != self.writes:
                before = self.writes
                await asyncio.sleep(HALF_CLOSE_TIMEOUT)
            worker.cancel()

    def _feed(self, data: bytes) -> bool:
        """Returns whether more HTTP can follow."""
        while data:
            self._unparsed_size += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                raise http1.parse_failure(error) from None
            if self._body is not None:
                self.beyond_upgrade = data
                return False
            data = self._head_without_upgrade() + data
            self._parser = httptools.HttpRequestParser(self)
        self._check_progress()
        return True

    def _head_without_upgrade(self) -> bytes:
        """Other protocols would bypass inspection, so the Upgrade header is ignored, as HTTP allows."""
        kept = [each for each in self._hop.items() if each[0] != b"upgrade"]
        version = self._parser.get_http_version().encode()
        fields = http1.lines(kept + self._headers)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (self._parser.get_method(), self._start, version, fields)

    def on_headers_complete(self) -> None:
        parser, hop = self._parser, self._hop
        method, version = parser.get_method(), parser.get_http_version()
        if version not in ("1.1", "1.0") or method == b"CONNECT":
            raise MalformedError("it is not an HTTP/1.1 request for a path; no proxy setting is needed")
        if self._size > self._max_head:
            raise self._too_large()
        if len(self._queue) >= MAX_PIPELINED:
            raise MalformedError(f"over {MAX_PIPELINED} requests were sent ahead of their answers", 429)
        length = None if self._is_chunked() else self._length or 0
        upgrade = parser.should_upgrade()
        if upgrade and (hop[b"upgrade"].lower() != self.upgrade or method != b"GET" or length != 0):
            return
        authority, target = hop.get(b"host", b""), self._start
        if not target.startswith(b"/"):
            absolute = _ABSOLUTE.fullmatch(target)
            if not absolute or authority.lower() not in (b"", absolute[1].lower()):
                raise MalformedError("its target is neither a path nor a URL that agrees with Host")
            authority, target = absolute[1], b"/" + absolute[2].removeprefix(b"/")
        self._unparsed_size = 0
        self._body = body = Body()
        body.on_taken = self._on_taken
        expects = hop.get(b"expect", b"").lower() == b"100-continue"
        request = HttpRequest(method, authority, target, self._headers, length, body, upgrade, expects)
        self._queue.append(_Http1Writer(self, request, parser.should_keep_alive(), version == "1.1"))

    def on_message_complete(self) -> None:
        if self._body is not None:
            self._body.end()

    def _on_taken(self, count: int) -> None:
        self._room.wake()


class _Http1Writer:
    def __init__(self, server: Http1Server, request: HttpRequest, keep_alive: bool, http11: bool) -> None:
        self.request = request
        self.keep_alive = keep_alive and http11 and not request.upgrade
        self.started = False
        self.finished = False
        self._server = server
        self._body = request.body
        self._http11 = http11
        self._chunked = False
        self._head = b""

    async def send_continue(self) -> None:
        if self.request.expects_continue and self._http11:
            self.request.expects_continue = False
            await self._server.pipe.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def start(self, response: HttpResponse) -> None:
        self.keep_alive = self.keep_alive and self._body.ended
        self._chunked = response.length is None and self._http11
        self._head = b"HTTP/1.1 %d %b\r\n%b%b%b\r\n" % (
            response.status,
            response.reason,
            http1.lines(response.headers),
            http1.CHUNKED if self._chunked else b"",
            b"" if self.keep_alive else b"Connection: close\r\n",
        )

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None:
        data = self._head + (http1.chunk(data, end, trailers) if self._chunked else data)
        self.started, self._head = True, b""
        if data:
            await self._server.pipe.write(data)
        self._server.writes += 1
        self.finished = end
        if end and self._body.waiting:
            self._body.take(self._body.waiting)

    async def switch(self, response: HttpResponse) -> tuple[Pipe, bytes]:
        self.started = True
        fields = http1.UPGRADE % self._server.upgrade + http1.lines(response.headers)
        await self._server.pipe.write(b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % fields)
        return self._server.pipe, self._server.beyond_upgrade
