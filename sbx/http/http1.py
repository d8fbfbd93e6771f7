"""The HTTP/1.1 server and client. llhttp parses.

A request that two parsers could read differently is refused. A response that curl and browsers accept, and a
strict parser does not, is rewritten into one clean form.
"""

import asyncio
import contextlib
import functools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import httptools

from sbx.http.messages import (
    CONTROL,
    HOP_BY_HOP,
    MAX_REQUEST_HEAD,
    MAX_RESPONSE_HEAD,
    Body,
    BufferBudget,
    Handler,
    Header,
    Headers,
    HttpRequest,
    HttpResponse,
    MalformedError,
    Pipe,
    Signal,
    finish,
    header,
    send_whole,
    without,
)

_CHUNKED = b"Transfer-Encoding: chunked\r\n"
_UPGRADE = b"Connection: Upgrade\r\nUpgrade: %b\r\n"

MAX_PIPELINED = 64
_MAX_NAME = 256
_LINE_OVERHEAD = 32  # as HTTP/2 counts it; it also bounds the number of lines


class _Name(bytes):
    """A lower-case header name that keeps its original case, for peers that depend on it."""

    original: bytes


@functools.lru_cache(maxsize=512)
def _name(original: bytes) -> _Name:
    if len(original) > _MAX_NAME:
        raise MalformedError(f"a header's name is over {_MAX_NAME} bytes", 431)
    name = _Name(original.lower())
    name.original = original
    return name


def _header_lines(headers: Iterable[Header]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (getattr(name, "original", name), value) for name, value in headers])


def _chunk(data: bytes, end: bool, trailers: Iterable[Header] = ()) -> bytes:
    last = b"0\r\n%b\r\n" % _header_lines(trailers) if end else b""
    return b"%x\r\n%b\r\n%b" % (len(data), data, last) if data else last


class _MessageParser:
    """The parser's callbacks that requests and responses have in common."""

    def __init__(self, max_head: int) -> None:
        self._max_head = max_head
        self._unparsed_size = 0  # bytes fed since the last complete head or piece of body
        self.on_message_begin()

    def on_message_begin(self) -> None:
        self._size = 0
        self._start = b""  # the target, or the reason phrase
        self._headers: Headers = []
        self._hop: dict[bytes, bytes] = {}
        self._length: int | None = None
        self._body: Body | None = None

    def on_url(self, part: bytes) -> None:
        self._start += part
        self._size += len(part)

    on_status = on_url

    def on_header(self, original: bytes, value: bytes) -> None:
        self._size += len(original) + len(value) + _LINE_OVERHEAD
        if self._size > self._max_head:
            raise self._too_large()
        name, value = _name(original), value.rstrip(b" \t")
        if name in HOP_BY_HOP:
            self._hop[name] = self._hop[name] + b", " + value if name in self._hop else value
        elif self._body is not None:
            self._body.trailers.append((name, value))
        else:
            self._headers.append((name, value))
            if name == b"content-length":
                self._length = int(value)

    def on_body(self, data: bytes) -> None:
        self._unparsed_size = 0
        if self._body is not None:
            self._body.put(data)

    def _is_chunked(self) -> bool:
        coding = self._hop.get(b"transfer-encoding")
        if coding is not None and coding.lower() != b"chunked":
            raise MalformedError("the only transfer coding that is supported is chunked")
        return coding is not None

    def _check_progress(self) -> None:
        if self._unparsed_size > self._max_head:
            raise self._too_large()

    def _too_large(self) -> MalformedError:
        return MalformedError(f"the headers are over the limit of {self._max_head // 1024} KiB", 431)


def _parse_failure(error: Exception) -> MalformedError:
    """Unwrap an error raised in a callback. The parser's own messages never quote the input."""
    cause = error.__context__
    return cause if isinstance(cause, MalformedError) else MalformedError(str(error))


_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
# How long a client that has stopped sending is served while no data moves.
HALF_CLOSE_TIMEOUT = 3


class Http1Server(_MessageParser):
    """One task reads ahead, so that it notices a disconnect. Another handles the requests in order."""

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
                raise _parse_failure(error) from None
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
        fields = _header_lines(kept + self._headers)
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
        body.on_taken = lambda count: self._room.wake()
        expects = hop.get(b"expect", b"").lower() == b"100-continue"
        request = HttpRequest(method, authority, target, self._headers, length, body, upgrade, expects)
        self._queue.append(_Http1Writer(self, request, parser.should_keep_alive(), version == "1.1"))

    def on_message_complete(self) -> None:
        if self._body is not None:
            self._body.end()


class _Http1Writer:
    def __init__(self, server: Http1Server, request: HttpRequest, keep_alive: bool, http11: bool) -> None:
        self.request = request
        self.keep_alive = keep_alive and http11 and not request.upgrade
        self.started = False
        self.finished = False
        self._server = server
        self._http11 = http11
        self._chunked = False
        self._head = b""

    async def send_continue(self) -> None:
        if self.request.expects_continue and self._http11:
            self.request.expects_continue = False
            await self._server.pipe.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def start(self, response: HttpResponse) -> None:
        self.keep_alive = self.keep_alive and self.request.body.ended
        self._chunked = response.length is None and self._http11
        self._head = b"HTTP/1.1 %d %b\r\n%b%b%b\r\n" % (
            response.status,
            response.reason,
            _header_lines(response.headers),
            _CHUNKED if self._chunked else b"",
            b"" if self.keep_alive else b"Connection: close\r\n",
        )

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None:
        data = self._head + (_chunk(data, end, trailers) if self._chunked else data)
        self.started, self._head = True, b""
        if data:
            await self._server.pipe.write(data)
        self._server.writes += 1
        self.finished = end
        if end and self.request.body.waiting:
            self.request.body.take(self.request.body.waiting)

    async def switch(self, response: HttpResponse) -> tuple[Pipe, bytes]:
        self.started = True
        fields = _UPGRADE % self._server.upgrade + _header_lines(response.headers)
        await self._server.pipe.write(b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % fields)
        return self._server.pipe, self._server.beyond_upgrade


_NAME = rb"[\w!#$%&'*+.^`|~-]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_FRAMING = rb"(?i:content-length|transfer-encoding):"
_OTHERS = rb"(?:(?!%b)%b:%b\r\n)*" % (_FRAMING, _NAME, _TEXT)
_CLEAN = re.compile(
    rb"HTTP/1\.[01] \d{3} %b\r\n%b(?:(?i:content-length: \d++|transfer-encoding: chunked)\r\n%b)?\r\n"
    % (_TEXT, _OTHERS, _OTHERS)
)
_FIELD = re.compile(rb"(?m)^(%b)[ \t]*:(.*)" % _NAME)
_STATUS = re.compile(rb"(?i:HTTP)/([12](?:\.[01])?)[ \t]+(\d{3})(?!\d)[ \t]*(.*)")


def repaired_head(head: bytes) -> bytes:
    first, _, rest = head.partition(b"\n")
    if not (status := _STATUS.fullmatch(CONTROL.sub(b" ", first).strip())):
        raise MalformedError("its answer is not HTTP")
    fields = _fields_in(rest)
    spelling = {name.lower(): name for name, _ in fields}
    headers = [(name.lower(), value) for name, value in fields]
    codings = _items(header(headers, b"transfer-encoding").lower()) - {b"identity"}
    headers = without(headers, b"transfer-encoding")
    if codings:
        headers = [*without(headers, b"content-length"), (b"transfer-encoding", b", ".join(sorted(codings)))]
    block = _header_lines((spelling[name], value) for name, value in repaired_fields(headers))
    return b"HTTP/1.%d %b %b\r\n%b\r\n" % (status[1] != b"1.0", status[2], status[3], block)


def _fields_in(block: bytes) -> Headers:
    """Lines that are not headers are dropped, as browsers drop them."""
    return _FIELD.findall(re.sub(rb"\r?\n[ \t]+", b" ", block))


def repaired_fields(headers: Headers) -> Headers:
    headers = [(name, CONTROL.sub(b" ", value).strip()) for name, value in headers]
    lengths = {each.lstrip(b"+0") or b"0" for each in _items(header(headers, b"content-length"))}
    if len(lengths) > 1:
        raise MalformedError("its answer states several different lengths")
    return [*without(headers, b"content-length"), *((b"content-length", each) for each in lengths)]


def _items(value: bytes) -> set[bytes]:
    return {each.strip() for each in value.split(b",")} - {b""}


_SIZE = re.compile(rb"[ \t]*([0-9A-Fa-f]{1,16})[ \t]*(?:;.*)?\r*")


class ChunkReader:
    """Reads a chunked response as curl does. llhttp always refuses odd extensions, trailers and line ends."""

    def __init__(self) -> None:
        self.trailers: Headers | None = None  # set at the end
        self.has_excess = False
        self._left = 0  # of the current chunk
        self._after_data = False
        self._line = b""
        self._trailer_lines: bytearray | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data) and self.trailers is None:
            if self._left:
                piece = data[at : at + self._left]
                at, self._left = at + len(piece), self._left - len(piece)
                yield piece
                continue
            end = data.find(b"\n", at)
            self._line += data[at:] if end < 0 else data[at:end]
            if len(self._line) + len(self._trailer_lines or b"") > MAX_RESPONSE_HEAD:
                raise MalformedError("its trailers, or the line before a chunk, are too long")
            if end < 0:
                return
            line, self._line, at = self._line, b"", end + 1
            self._take(line)
        self.has_excess |= at < len(data)

    def _take(self, line: bytes) -> None:
        is_blank = not line.strip(b"\r")
        if self._trailer_lines is not None:
            self._trailer_lines += line + b"\n"
            if is_blank:
                fields = [(name.lower(), value) for name, value in _fields_in(bytes(self._trailer_lines))]
                self.trailers = repaired_fields(without(fields, b"content-length", *HOP_BY_HOP))
        elif self._after_data and is_blank:
            self._after_data = False
        elif not self._after_data and (size := _SIZE.fullmatch(line)):
            self._left, self._after_data = int(size[1], 16), True
            self._trailer_lines = None if self._left else bytearray()
        else:
            raise MalformedError("a chunk of its body is not as long as it says")


_END_OF_HEAD = re.compile(rb"\n\r?\n")


class NoResponseError(ConnectionResetError):
    """The connection closed before any response arrived, as an idle connection can at any time."""


class Http1Request(_MessageParser):
    """Its head goes out with the first `send`. It reads only when the guest is ready for more."""

    def __init__(
        self, pipe: Pipe, budget: BufferBudget, request: HttpRequest, release: Callable[[bool], None]
    ) -> None:
        """`release` is called on close, with whether the connection can be reused."""
        super().__init__(MAX_RESPONSE_HEAD)
        self.pipe = pipe
        self._budget = budget
        self._request = request
        self._release: Callable[[bool], None] | None = release
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: ChunkReader | None = None
        self._partial_head = b""
        self._repaired = False
        self._response: HttpResponse | None = None
        self._received_any = self._sent = self._reusable = self._until_close = False
        self.beyond_head = b""  # after an upgrade or a CONNECT, what has been read of the next protocol
        self._head = b"%b %b HTTP/1.1\r\nHost: %b\r\n%b%b%b\r\n" % (
            request.method,
            request.target,
            request.authority,
            _header_lines(request.headers),
            _CHUNKED if request.length is None else b"",
            _UPGRADE % b"websocket" if request.upgrade else b"",
        )

    async def send(self, data: bytes, end: bool) -> None:
        data = self._head + (_chunk(data, end) if self._request.length is None else data)
        self._head = b""
        if data:
            await self.pipe.write(data)
        self._sent = end

    async def response(self) -> HttpResponse:
        try:
            while self._response is None:
                await self._pull()
        except ConnectionResetError:
            if self._received_any:
                raise
            raise NoResponseError("the connection ended with no answer") from None
        return self._response

    def close(self) -> None:
        if self._release:
            release, self._release = self._release, None
            release(self._reusable and self._sent and not self._repaired)
            # Break the reference cycles, so that the buffers are freed at once.
            del self._parser
            self._response = self._body = None

    async def _pull(self) -> None:
        data = await self.pipe.read(self._budget.chunk)
        if self._release is None or not (data or self._until_close):
            raise ConnectionResetError("the connection ended before the answer did")
        if not data and self._body:
            return self._body.end()
        self._received_any = True
        self._unparsed_size += len(data)
        try:
            while data and self._response is None:
                head, data = self._take_head(data)
                self._parser.feed_data(head)
            if self._chunks:
                self._read_chunks(self._chunks, data)
            elif self._request.method == b"CONNECT":
                self.beyond_head = data
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self.beyond_head = data
        except httptools.HttpParserError as error:
            self._reusable = False
            if self._response is None:
                raise _parse_failure(error) from None
            self._response.body.fail(_parse_failure(error))
        return self._check_progress()

    def _read_chunks(self, chunks: ChunkReader, data: bytes) -> None:
        assert self._body
        self._unparsed_size = 0  # the reader has a limit of its own
        try:
            for piece in chunks.feed(data):
                self._body.put(piece)
        except MalformedError as error:
            self._body.fail(error)
        if chunks.trailers is not None:
            self._body.trailers = chunks.trailers
            self._body.end()
            self._reusable = self._parser.should_keep_alive() and not chunks.has_excess

    def _take_head(self, data: bytes) -> tuple[bytes, bytes]:
        """A whole head in its clean form, and what follows it. Both are empty until it has arrived."""
        searched = max(len(self._partial_head) - 2, 0)
        data = self._partial_head + data if self._partial_head else data.lstrip(b"\r\n")
        if not b"HTTP/".startswith(data[:5].upper()):
            raise MalformedError("its answer is not HTTP")
        if not (end := _END_OF_HEAD.search(data, searched)):
            self._partial_head = data
            return b"", b""
        head, self._partial_head = data[: end.end()], b""
        if not _CLEAN.fullmatch(head):
            # Such a server may disagree about where its answer ends, so the connection is not used again.
            head, self._repaired = repaired_head(head), True
        return head, data[end.end() :]

    def on_message_begin(self) -> None:
        if getattr(self, "_response", None):
            raise MalformedError("it sent a second answer")
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status == 101:
            if not self._request.upgrade or self._hop.get(b"upgrade", b"").lower() != b"websocket":
                raise MalformedError("it switched to a protocol that was not asked for")
        elif status < 200:
            return
        self._unparsed_size = 0
        body = Body()
        length = self._length
        if self._request.method in (b"HEAD", b"CONNECT") or status in (101, 204, 304):
            length = 0
            if status == 204:  # a client of HTTP/2 would wait for that many bytes
                self._headers = without(self._headers, b"content-length")
            body.end()
            self._reusable = status != 101 and self._parser.should_keep_alive()
        else:
            self._chunks = ChunkReader() if self._is_chunked() else None
            self._until_close = not self._chunks and length is None
            self._body = body
            body.pull = self._pull
        self._response = HttpResponse(status, self._start, self._headers, length, body)

    def on_body(self, data: bytes) -> None:
        self._reusable = False  # a body on a response that must have none spoils the connection
        super().on_body(data)

    def on_message_complete(self) -> None:
        if self._body is not None:
            self._body.end()
            self._reusable = self._parser.should_keep_alive()
