"""The HTTP/1.1 client. It reads from the upstream only when the guest is ready for more."""

import re
from collections.abc import Callable

import httptools

from sbx.http import http1, repair
from sbx.http.chunks import ChunkReader
from sbx.http.limits import MAX_RESPONSE_HEAD, BufferBudget
from sbx.http.messages import Body, HttpRequest, HttpResponse, MalformedError, without
from sbx.http.pipes import Pipe

END_OF_HEAD = re.compile(rb"\n\r?\n")


class NoResponseError(ConnectionResetError):
    """The connection closed before any response arrived, as an idle connection can at any time."""


class Http1Request(http1.MessageParser):
    def __init__(
        self, pipe: Pipe, budget: BufferBudget, request: HttpRequest, release: Callable[[bool], None]
    ) -> None:
        """`release` is called on close, with whether the connection can be reused."""
        super().__init__(MAX_RESPONSE_HEAD)
        self._pipe = pipe
        self._budget = budget
        self._request = request
        self._release: Callable[[bool], None] | None = release
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: ChunkReader | None = None
        self._partial_head = b""
        self._repaired = self._keeps_alive = False
        self._response: HttpResponse | None = None
        self._received_any = self._sent = self._reusable = self._until_close = False
        self._after_upgrade = b""
        self._head = b"%b %b HTTP/1.1\r\nHost: %b\r\n%b%b%b\r\n" % (
            request.method,
            request.target,
            request.authority,
            http1.lines(request.headers),
            http1.CHUNKED if request.length is None else b"",
            http1.UPGRADE % b"websocket" if request.upgrade else b"",
        )

    async def send(self, data: bytes, end: bool) -> None:
        data = self._head + (http1.chunk(data, end) if self._request.length is None else data)
        self._head = b""
        if data:
            await self._pipe.write(data)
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

    def switched(self) -> tuple[Pipe, bytes]:
        return self._pipe, self._after_upgrade

    def close(self) -> None:
        if self._release:
            release, self._release = self._release, None
            release(self._reusable and self._sent and not self._repaired)
            # Break the reference cycles, so that the buffers are freed at once.
            del self._parser
            self._response = self._body = None

    async def _pull(self) -> None:
        data = await self._pipe.read(self._budget.chunk)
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
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._after_upgrade = data
        except httptools.HttpParserError as error:
            self._reusable = False
            if self._response is None:
                raise http1.parse_failure(error) from None
            self._response.body.fail(http1.parse_failure(error))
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
            self._reusable = self._keeps_alive and not chunks.has_excess

    def _take_head(self, data: bytes) -> tuple[bytes, bytes]:
        """A whole head in its clean form, and what follows it. Both are empty until it has arrived."""
        searched = max(len(self._partial_head) - 2, 0)
        data = self._partial_head + data if self._partial_head else data.lstrip(b"\r\n")
        if not b"HTTP/".startswith(data[:5].upper()):
            raise MalformedError("its answer is not HTTP")
        if not (end := END_OF_HEAD.search(data, searched)):
            self._partial_head = data
            return b"", b""
        head, self._partial_head = data[: end.end()], b""
        if not repair.is_clean(head):
            # Such a server may disagree about where its answer ends, so the connection is not used again.
            head, self._repaired = repair.repaired_head(head), True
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
            self._keeps_alive = self._parser.should_keep_alive()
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
