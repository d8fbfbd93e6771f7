"""The HTTP/2 client and server. On each connection, one task reads and another writes.

A stream's flow-control window reopens only as its body is read, so a slow reader does not block other streams
or use more memory.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Sequence
from typing import Any

import h2.config
import h2.connection
import h2.exceptions
from h2 import events
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from sbx.http.http1 import NoResponseError, repaired_fields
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
    ResponseWriter,
    Signal,
    without,
)

log = logging.getLogger(__name__)

MAX_H2_STREAMS = 256
_WINDOW = 65535
_LARGE_WINDOW = 2 << 20
_CONNECTION_WINDOW = 16 << 20
_MAX_UNSENT = 1 << 20
_PREFACE_SIZE = 24
_FRAME_HEADER_SIZE = 9
_GOAWAY, _HIDDEN_GOAWAY = 0x07, 0xF7
# A frame that arrives with the stand-in type gets another unassigned one, and is ignored.
_RETYPED = {_GOAWAY: _HIDDEN_GOAWAY, _HIDDEN_GOAWAY: 0xF8}
_NAME = re.compile(rb":?[a-z0-9!#$%&'*+.^_`|~-]+")


class _Protocol(h2.connection.H2Connection):
    MAX_CLOSED_STREAMS = 1024  # h2's default lets a guest fill 65,536 entries on each connection


class GoawayFilter:
    """Gives GOAWAY frames an unassigned type, so that h2 reports them without acting on them.

    h2 has no graceful shutdown: after a GOAWAY it rejects every frame, although RFC 9113, 6.8 lets accepted
    streams finish. Only frame lengths are read here; h2 still parses and checks every frame.
    """

    def __init__(self, preface_size: int) -> None:
        self._next_frame = preface_size  # offset in the data that comes next
        self._partial = b""  # the start of a frame header, up to its type

    def feed(self, received: bytes) -> bytes:
        data, at = bytearray(self._partial + received), self._next_frame
        while at + 3 < len(data):
            data[at + 3] = _RETYPED.get(data[at + 3], data[at + 3])
            at += _FRAME_HEADER_SIZE + int.from_bytes(data[at : at + 3])
        self._partial, self._next_frame = bytes(data[at:]), max(at - len(data), 0)
        del data[at:]
        return bytes(data)


class Http2Stream:
    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.connection = connection
        self.number = number
        self.body = Body()
        self.body.on_taken = self._acknowledge
        self.remaining: int | None = None  # bytes left of the declared content-length
        self.head: Headers = []  # still to be sent
        self.finished = False
        self.error: Exception | None = None
        self.writable = Signal()
        self._window = _WINDOW
        self._unacknowledged = 0
        connection.streams[number] = self

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None:
        connection, protocol, number = self.connection, self.connection.protocol, self.number
        closing = end and not trailers
        at = 0
        try:
            if self.error:
                raise self.error
            if self.head:
                self.finished = closing and not data
                fields = [(bytes(name), value) for name, value in self.head]  # hpack takes no subclass
                protocol.send_headers(number, fields, end_stream=self.finished)
                self.head = []
            while at < len(data):
                room = min(protocol.local_flow_control_window(number), protocol.max_outbound_frame_size)
                if room <= 0 or connection.congested:
                    connection.flush()
                    await self.writable.wait()
                    if self.error:
                        raise self.error
                    continue
                self.finished = closing and at + room >= len(data)
                protocol.send_data(number, data[at : at + room], end_stream=self.finished)
                at += room
            if end and trailers:
                protocol.send_headers(number, list(trailers), end_stream=True)
            elif end and not self.finished:
                protocol.end_stream(number)
        except h2.exceptions.H2Error:
            raise ConnectionResetError("the HTTP/2 stream is closed") from None
        self.finished = end
        connection.flush()

    def on_data(self, data: bytes, counted: int) -> None:
        self._unacknowledged += counted - len(data)
        if self.remaining is not None:
            self.remaining -= len(data)
            if self.remaining < 0:
                raise MalformedError("a body is longer than its declared length")
        self.body.put(data)

    def on_end(self) -> None:
        if self.remaining:
            raise MalformedError("a body is shorter than its declared length")
        self.body.end()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.body.fail(error)
        self.writable.wake()

    def close(self) -> None:
        connection = self.connection
        if connection.streams.pop(self.number, None) is None:
            return
        if self._window == _LARGE_WINDOW:
            connection.budget.large_windows += 1
        self.body.on_taken = None
        self.fail(ConnectionResetError("the HTTP/2 stream is closed"))
        if not (self.finished and self.body.ended):
            answered = self.finished and not connection.protocol.config.client_side
            with contextlib.suppress(h2.exceptions.H2Error):
                code = ErrorCodes.NO_ERROR if answered else ErrorCodes.CANCEL
                connection.protocol.reset_stream(self.number, code)
            connection.flush()

    def _acknowledge(self, count: int) -> None:
        self._unacknowledged += count
        if self._unacknowledged < self._window // 4 or self.body.ended or self.error:
            return
        more, self._unacknowledged = self._unacknowledged, 0
        budget = self.connection.budget
        if self._window == _WINDOW and budget.large_windows:
            budget.large_windows -= 1
            self._window = _LARGE_WINDOW
            more += _LARGE_WINDOW - _WINDOW
        with contextlib.suppress(h2.exceptions.H2Error, KeyError):
            self.connection.protocol.increment_flow_control_window(more, self.number)
        self.connection.flush()


class Http2Connection:
    def __init__(self, pipe: Pipe, budget: BufferBudget, *, client_side: bool, max_head: int) -> None:
        self.budget = budget
        self.streams: dict[int, Http2Stream] = {}
        self.protocol = _Protocol(h2.config.H2Configuration(client_side, header_encoding=None))
        self.protocol.decoder.max_header_list_size = max_head
        self.protocol.local_settings = Settings(
            client_side,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_H2_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: max_head,
            },
        )
        self.protocol.initiate_connection()
        self.protocol.increment_flow_control_window(_CONNECTION_WINDOW - _WINDOW)
        self.closing = False  # no new stream may be opened
        self._goaway_filter = GoawayFilter(0 if client_side else _PREFACE_SIZE)
        self._pipe = pipe
        self._unsent = bytearray(self.protocol.data_to_send())
        self._unacknowledged = 0
        self._flush_requested = Signal()
        self._drained = Signal()

    @property
    def congested(self) -> bool:
        self._unsent += self.protocol.data_to_send()
        return len(self._unsent) >= self.budget.chunk

    def flush(self) -> None:
        self._flush_requested.wake()

    async def run(self, data: bytes) -> None:
        """Run until the connection ends. On a protocol error, send GOAWAY and raise MalformedError."""
        writer = asyncio.create_task(self._write())
        try:
            while data := data or await self._pipe.read(self.budget.chunk):
                self._receive(data)
                data = b""
                # Stop reading from a peer that sends PING or SETTINGS frames and does not read the replies.
                while self.congested and len(self._unsent) > _MAX_UNSENT and not writer.done():
                    await self._drained.wait()
        except MalformedError:
            self._fail_streams()  # before their handlers can run again
            with contextlib.suppress(h2.exceptions.H2Error):
                self.protocol.close_connection(ErrorCodes.PROTOCOL_ERROR)
            self.flush()
            await asyncio.sleep(0)
            raise
        finally:
            writer.cancel()
            self._fail_streams()

    def _fail_streams(self) -> None:
        self.closing = True
        for stream in list(self.streams.values()):
            stream.fail(ConnectionResetError("the HTTP/2 connection ended"))

    async def _write(self) -> None:
        try:
            while True:
                self._unsent += self.protocol.data_to_send()
                if not self._unsent:
                    await self._flush_requested.wait()
                    continue
                data, self._unsent = bytes(self._unsent), bytearray()
                await self._pipe.write(data)
                del data
                self._drained.wake()
                self._wake_senders()
        except OSError:
            self._pipe.abort()
            self._drained.wake()

    def _wake_senders(self) -> None:
        for stream in self.streams.values():
            stream.writable.wake()
        # The first stream to wake fills the buffer, so rotate the order for fairness.
        if len(self.streams) > 1:
            first = next(iter(self.streams))
            self.streams[first] = self.streams.pop(first)

    def _receive(self, data: bytes) -> None:
        try:
            for event in self.protocol.receive_data(self._goaway_filter.feed(data)):
                self._dispatch(event)
            if self._unacknowledged > _CONNECTION_WINDOW // 4:
                self.protocol.increment_flow_control_window(self._unacknowledged)
                self._unacknowledged = 0
        except h2.exceptions.DenialOfServiceError:
            limit = self.protocol.decoder.max_header_list_size // 1024
            raise MalformedError(f"the headers are over the limit of {limit} KiB", 431) from None
        except (h2.exceptions.H2Error, ValueError) as error:
            raise MalformedError(f"it breaks HTTP/2 ({type(error).__name__})") from None
        self.flush()

    def _dispatch(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived):
            self._unacknowledged += event.flow_controlled_length
            if stream:
                stream.on_data(event.data, event.flow_controlled_length)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._wake_senders()
        elif stream and isinstance(event, events.StreamEnded):
            stream.on_end()
        elif stream and isinstance(event, events.TrailersReceived):
            stream.body.trailers = split_head(event.headers)[1]
        elif stream and isinstance(event, events.StreamReset):
            stream.fail(ConnectionResetError("the HTTP/2 stream was reset"))
        elif isinstance(event, events.UnknownFrameReceived) and event.frame.type == _HIDDEN_GOAWAY:
            payload = event.frame.serialize()[_FRAME_HEADER_SIZE:]
            if event.frame.stream_id or len(payload) < 8:
                raise MalformedError("it breaks HTTP/2 (an invalid GOAWAY frame)")
            self.closing = True
            self.on_goaway(int.from_bytes(payload[:4]) & 0x7FFFFFFF)
        else:
            self.on_event(event)

    def on_goaway(self, last_stream_id: int) -> None:
        """The peer will not process streams above `last_stream_id`."""

    def on_event(self, event: events.Event) -> None:
        """Handle an event that is specific to the client or the server."""


def split_head(fields: Sequence[Any]) -> tuple[dict[bytes, bytes], Headers]:
    """Split off pseudo-headers and hop-by-hop headers. All are checked to be safe to write as HTTP/1.1."""
    special, headers = {}, []
    for name, value in fields:
        if not _NAME.fullmatch(name) or CONTROL.search(value):
            raise MalformedError("a header holds a character that is not allowed")
        if name.startswith(b":") or name in HOP_BY_HOP:
            special[name] = value
        else:
            headers.append((name, value))
    return special, headers


def declared_length(headers: Headers) -> int | None:
    lengths = [value for name, value in headers if name == b"content-length"]
    if len(lengths) > 1 or not all(value.isdigit() and len(value) < 19 for value in lengths):
        raise MalformedError("its content-length is not one number")
    return int(lengths[0]) if lengths else None


# What to assume until the server's settings arrive.
_DEFAULT_MAX_STREAMS = 100


class Http2Client(Http2Connection):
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
        stream = Http2Request(self, bodiless=request.method == b"HEAD")
        stream.head = [
            (b":method", request.method),
            (b":scheme", self._scheme),
            (b":authority", request.authority),
            (b":path", request.target),
            *(each for each in request.headers if each[0] != b"te" or each[1] == b"trailers"),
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


class Http2Request(Http2Stream):
    def __init__(self, connection: Http2Client, bodiless: bool) -> None:
        super().__init__(connection, connection.protocol.get_next_available_stream_id())
        self._bodiless = bodiless
        self._response: HttpResponse | None = None
        self._answered = Signal()

    async def response(self) -> HttpResponse:
        while self._response is None:
            if self.error:
                raise self.error
            await self._answered.wait()
        return self._response

    def on_response(self, event: events.ResponseReceived) -> None:
        special, headers = split_head(repaired_fields(list(event.headers)))
        status = int(special[b":status"])
        if not 200 <= status <= 999:
            raise MalformedError("its status code is not valid")
        self.remaining = 0 if self._bodiless or status in (204, 304) else declared_length(headers)
        self._response = HttpResponse(status, b"", headers, self.remaining, self.body)
        self._answered.wake()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._answered.wake()


_METHOD = re.compile(rb"[A-Z][A-Z_-]{0,31}")
_TARGET = re.compile(rb"/[\x21-\x7e]*")


class Http2Server(Http2Connection):
    """Each request runs in its own task."""

    def __init__(self, pipe: Pipe, budget: BufferBudget, handle: Handler) -> None:
        super().__init__(pipe, budget, client_side=False, max_head=MAX_REQUEST_HEAD)
        self._handle = handle

    def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.RequestReceived):
            return
        special, headers = split_head(event.headers)
        method, target = special.get(b":method", b""), special.get(b":path", b"")
        if not _METHOD.fullmatch(method) or not _TARGET.fullmatch(target) or method == b"CONNECT":
            raise MalformedError("its method or path holds a character that is not allowed")
        declared = declared_length(headers)
        reply = _Http2Writer(self, event.stream_id)
        reply.remaining = declared
        reply.expects_continue = special.get(b"expect", b"").lower() == b"100-continue"
        authority = special.get(b":authority") or special.get(b"host", b"")
        length = 0 if event.stream_ended else declared
        if event.stream_ended and declared is None and method in (b"POST", b"PUT", b"PATCH"):
            headers.append((b"content-length", b"0"))  # an HTTP/1.1 server may insist on it
        request = HttpRequest(method, authority, target, headers, length, reply.body)
        reply.task = asyncio.create_task(self._handle(request, reply))
        reply.task.add_done_callback(reply.on_done)


class _Http2Writer(Http2Stream, ResponseWriter):
    task: asyncio.Task[None] | None = None
    expects_continue = False
    _answering = False

    @property
    def started(self) -> bool:
        return self._answering and not self.head

    async def send_continue(self) -> None:
        if self.expects_continue:
            self.expects_continue = False
            self.head = [(b":status", b"100")]
            await self.send(b"", False)

    def start(self, response: HttpResponse) -> None:
        self._answering = True
        self.head = [(b":status", b"%d" % response.status), *without(response.headers, b"te")]

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self.task:
            self.task.cancel()

    def on_done(self, task: asyncio.Task[None]) -> None:
        self.task = None
        self.close()
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, OSError):
            log.error("a request failed", exc_info=error)
