"""The HTTP/2 client."""

import asyncio
import contextlib

from h2 import events

from sbx.http import http2, repair
from sbx.http.http1_client import NoResponseError
from sbx.http.limits import MAX_RESPONSE_HEAD, BufferBudget
from sbx.http.messages import HttpRequest, HttpResponse, MalformedError
from sbx.http.pipes import Pipe, Signal

# What to assume until the server's settings arrive.
_DEFAULT_MAX_STREAMS = 100


class Http2Client(http2.Http2Connection):
    def __init__(self, pipe: Pipe, budget: BufferBudget, scheme: bytes) -> None:
        super().__init__(pipe, budget, client_side=True, max_head=MAX_RESPONSE_HEAD)
        self._scheme = scheme
        self.task = asyncio.create_task(self._serve())

    @property
    def has_room(self) -> bool:
        limit = min(self.protocol.remote_settings.max_concurrent_streams, _DEFAULT_MAX_STREAMS)
        return not self.closing and len(self.streams) < limit

    def open_request(self, request: HttpRequest) -> "Http2Request":
        """The caller must `send` before any other await, because streams must open in order of their ids."""
        stream = Http2Request(self, self.protocol.get_next_available_stream_id())
        stream.bodiless = request.method == b"HEAD"
        stream.head = [
            (b":method", request.method),
            (b":scheme", self._scheme),
            (b":authority", request.authority),
            (b":path", request.target),
            *(
                (bytes(name), value)
                for name, value in request.headers
                if name != b"te" or value == b"trailers"
            ),
        ]
        return stream

    def close(self) -> None:
        self.task.cancel()
        self._pipe.abort()

    async def _serve(self) -> None:
        with contextlib.suppress(OSError):
            await self.run(b"")
        self._pipe.abort()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.ResponseReceived):
            stream = self.streams.get(event.stream_id)
            if isinstance(stream, Http2Request):
                stream.on_response(event)

    def on_goaway(self, last_stream_id: int) -> None:
        for number, stream in self.streams.items():
            if number > last_stream_id:
                stream.fail(NoResponseError("the server is closing the connection"))


class Http2Request(http2.Http2Stream):
    def __init__(self, connection: Http2Client, number: int) -> None:
        super().__init__(connection, number)
        self.bodiless = False
        self._response: HttpResponse | None = None
        self._answered = Signal()

    async def response(self) -> HttpResponse:
        while self._response is None:
            if self.error:
                raise self.error
            await self._answered.wait()
        return self._response

    def switched(self) -> tuple[Pipe, bytes]:
        raise MalformedError("HTTP/2 cannot switch protocols")

    def on_response(self, event: events.ResponseReceived) -> None:
        special, headers = http2.split_head(repair.repaired_fields(list(event.headers)))
        status = int(special[b":status"])
        if not 200 <= status <= 999:
            raise MalformedError("its status is not one")
        self.remaining = 0 if self.bodiless or status in (204, 304) else http2.declared_length(headers)
        self._response = HttpResponse(status, b"", headers, self.remaining, self.body)
        self._answered.wake()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._answered.wake()
