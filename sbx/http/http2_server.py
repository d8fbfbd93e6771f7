"""The HTTP/2 server that guests talk to. Each request runs in its own task."""

import asyncio
import logging
import re

from h2 import events

from sbx.http import http2
from sbx.http.limits import MAX_REQUEST_HEAD, BufferBudget
from sbx.http.messages import Handler, HttpRequest, HttpResponse, MalformedError, without
from sbx.http.pipes import Pipe

log = logging.getLogger(__name__)

_METHOD = re.compile(rb"[A-Z][A-Z_-]{0,31}")
_TARGET = re.compile(rb"/[\x21-\x7e]*")


class Http2Server(http2.Http2Connection):
    def __init__(self, pipe: Pipe, budget: BufferBudget, handle: Handler) -> None:
        super().__init__(pipe, budget, client_side=False, max_head=MAX_REQUEST_HEAD)
        self._handle = handle

    def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.RequestReceived):
            return
        special, headers = http2.split_head(event.headers)
        method, target = special.get(b":method", b""), special.get(b":path", b"")
        if not _METHOD.fullmatch(method) or not _TARGET.fullmatch(target) or method == b"CONNECT":
            raise MalformedError("its method or path holds a character that is not allowed")
        declared = http2.declared_length(headers)
        reply = _Http2Writer(self, event.stream_id)
        reply.remaining = declared
        reply.expects_continue = special.get(b"expect", b"").lower() == b"100-continue"
        authority = special.get(b":authority") or special.get(b"host", b"")
        length = 0 if event.stream_ended else declared
        if event.stream_ended and declared is None and method in (b"POST", b"PUT", b"PATCH"):
            headers.append((b"content-length", b"0"))  # an HTTP/1.1 server may insist on it
        reply.task = asyncio.create_task(
            self._handle(HttpRequest(method, authority, target, headers, length, reply.body), reply)
        )
        reply.task.add_done_callback(reply.on_done)


class _Http2Writer(http2.Http2Stream):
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
        fields = [(bytes(name), value) for name, value in without(response.headers, b"te")]
        self.head = [(b":status", b"%d" % response.status), *fields]

    async def switch(self, response: HttpResponse) -> tuple[Pipe, bytes]:
        raise MalformedError("HTTP/2 cannot switch protocols")

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self.task:
            self.task.cancel()

    def on_done(self, task: asyncio.Task[None]) -> None:
        self.task = None
        self.close()
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, OSError):
            log.error("a request failed", exc_info=error)
