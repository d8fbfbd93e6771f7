"""The HTTP/1.1 client. It reads from the upstream only when the guest is ready for more."""

from collections.abc import Callable

import httptools

from sbx.http import http1
from sbx.http.limits import MAX_RESPONSE_HEAD, BufferBudget
from sbx.http.messages import Body, HttpRequest, HttpResponse, MalformedError
from sbx.http.pipes import Pipe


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
            release(self._reusable and self._sent)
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
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._after_upgrade = data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            self._reusable = False
            if self._response is None:
                raise http1.parse_failure(error) from None
            self._response.body.fail(http1.parse_failure(error))
        return self._check_progress()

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
            body.end()
            self._reusable = status != 101 and self._parser.should_keep_alive()
        else:
            self._until_close = not self._is_chunked() and length is None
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
