"""HTTP/1.1 on a stream from the guest, presented to the SDK as ASGI. No port is opened on the host."""

import asyncio
from collections.abc import MutableMapping
from http import HTTPStatus
from typing import Any

import h11
import msgspec

from sbx.channel.mux import Stream

Message = MutableMapping[str, Any]

_MAX_HEAD = 32 * 1024
_BODY_TIMEOUT = 120


class TooLargeError(Exception):
    pass


class Client:
    """One connection. Errors are h11.ProtocolError, OSError and TimeoutError."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
        self._body: bytes | None = None
        self._unsent = b""
        self._method = b""

    async def _next(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self.stream.read())
        return event

    async def request(self) -> h11.Request | None:
        """The next request's head, or None when the connection is over."""
        if self._http.our_state is not h11.IDLE:
            if (self._http.our_state, self._http.their_state) != (h11.DONE, h11.DONE):
                return None
            self._http.start_next_cycle()
        event = await self._next()
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        return event

    async def body(self, limit: int) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self.stream.write(self._http.send(h11.InformationalResponse(status_code=100, headers=[])))
        body = bytearray()
        async with asyncio.timeout(_BODY_TIMEOUT):
            while isinstance(event := await self._next(), h11.Data):
                body += event.data
                if len(body) > limit:
                    raise TooLargeError
        self._body = bytes(body)
        return self._body

    async def discard_body(self) -> None:
        """Clients that are still writing do not look at an answer."""
        async with asyncio.timeout(_BODY_TIMEOUT):
            while isinstance(await self._next(), h11.Data):
                pass

    async def upgrade(self, protocol: bytes) -> bytes:
        """Leave HTTP. Returns what the client has already sent beyond it."""
        headers = [(b"connection", b"upgrade"), (b"upgrade", protocol)]
        await self.stream.write(self._http.send(h11.InformationalResponse(status_code=101, headers=headers)))
        return bytes(self._http.trailing_data[0])

    async def answer(self, status: int, value: Any, *, close: bool = False) -> None:
        body = msgspec.json.encode(value)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.send({"status": status, "headers": headers + [(b"connection", b"close")] * close})
        await self.send({"body": body})

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        try:
            if not self._http.trailing_data[0] and (data := await self.stream.read()):
                self._http.receive_data(data)
            if self._http.trailing_data[0]:  # the next request, which waits its turn
                await self.stream.closed.wait()
        except OSError:
            pass
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if "status" in message:
            status, headers = message["status"], list(message.get("headers", ()))
            self._unsent = self._http.send(
                h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
            )
            if any(name == b"content-length" for name, _ in headers):
                return  # the body is ready, and goes in the same write
        else:
            if message.get("body") and self._method != b"HEAD":
                self._unsent += self._http.send(h11.Data(data=message["body"]))
            if not message.get("more_body"):
                self._unsent += self._http.send(h11.EndOfMessage())
        data, self._unsent = self._unsent, b""
        try:
            await self.stream.write(data)
        except OSError:
            self._http.send_failed()


def scope(request: h11.Request) -> Message:
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method.decode(),
        "scheme": "http",
        "path": "/",
        "query_string": b"",
        "headers": list(request.headers),
    }
