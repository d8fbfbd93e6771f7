"""HTTP/2 towards an upstream."""

import asyncio
import contextlib

from h2 import events

from sbx.http import http2
from sbx.http.http1_client import NoAnswerError
from sbx.http.limits import MAX_RESPONSE_HEAD, Budget
from sbx.http.messages import MalformedError, Request, Response
from sbx.http.pipes import Pipe, Signal

# What to assume until the server's settings arrive.
_USUAL_STREAMS = 100


class Http2Client(http2.Connection):
    def __init__(self, pipe: Pipe, budget: Budget, scheme: bytes) -> None:
        super().__init__(pipe, budget, client_side=True, max_head=MAX_RESPONSE_HEAD)
        self._scheme = scheme
        self.task = asyncio.create_task(self._serve())

    @property
    def has_room(self) -> bool:
        most = min(self.protocol.remote_settings.max_concurrent_streams, _USUAL_STREAMS)
        return not self.closing and len(self.streams) < most

    def call(self, request: Request) -> "Http2Call":
        """The caller must `send` before it next waits, since streams open in the order of their numbers."""
        call = Http2Call(self, self.protocol.get_next_available_stream_id())
        call.bodiless = request.method == b"HEAD"
        call.head = [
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
        return call

    def close(self) -> None:
        self.task.cancel()
        self._pipe.abort()

    async def _serve(self) -> None:
        with contextlib.suppress(OSError):
            await self.run(b"")
        self._pipe.abort()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.ResponseReceived):
            call = self.streams.get(event.stream_id)
            if isinstance(call, Http2Call):
                call.on_response(event)

    def on_goaway(self, last_stream_id: int) -> None:
        for number, stream in self.streams.items():
            if number > last_stream_id:
                stream.fail(NoAnswerError("the server is closing the connection"))


class Http2Call(http2.Stream):
    def __init__(self, connection: Http2Client, number: int) -> None:
        super().__init__(connection, number)
        self.bodiless = False
        self._response: Response | None = None
        self._answered = Signal()

    async def response(self) -> Response:
        while self._response is None:
            if self.error:
                raise self.error
            await self._answered.wait()
        return self._response

    def switched(self) -> tuple[Pipe, bytes]:
        raise MalformedError("HTTP/2 cannot switch protocols")

    def on_response(self, event: events.ResponseReceived) -> None:
        special, headers = http2.split_head(event.headers)
        status = int(special[b":status"])
        if not 200 <= status <= 999:
            raise MalformedError("its status is not one")
        self.remaining = 0 if self.bodiless or status in (204, 304) else http2.declared_length(headers)
        self._response = Response(status, b"", headers, self.remaining, self.body)
        self._answered.wake()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._answered.wake()
