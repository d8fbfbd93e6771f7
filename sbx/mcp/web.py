"""HTTP/1.1 on a stream from the guest, presented to the SDK as ASGI. No port is opened on the host."""

import asyncio
import re
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

import h11
import msgspec

from sbx.channel.mux import Stream

Message = MutableMapping[str, Any]

_MAX_HEAD = 32 * 1024
_BODY_TIMEOUT = 120
_HOLD = 0.1
_EVENTS = b"text/event-stream"
_ANSWER = re.compile(rb'event: message\r?\ndata: \{"jsonrpc":"2.0","id":[^,]*,"(result|error)":')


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
        await self.send(
            {"status": status, "headers": _json_headers(body) + [(b"connection", b"close")] * close}
        )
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


class Shortcut:
    """Turns an event stream that is over at once, with one message, into plain JSON.

    The SDK answers each call of the old generation with a stream. That is three writes to the guest in place
    of one, and a client spends longer on setting up its parser than on the call.
    """

    def __init__(self, send: Callable[[Message], Awaitable[None]]) -> None:
        self._send = send
        self._held: list[Message] = []
        self._timer: asyncio.TimerHandle | None = None
        self._releasing: asyncio.Task[None] | None = None

    async def send(self, message: Message) -> None:
        if "status" in message and dict(message["headers"]).get(b"content-type", b"").startswith(_EVENTS):
            self._held = [message]
            self._timer = asyncio.get_running_loop().call_later(_HOLD, self._release)
        elif self._releasing or not self._held:
            if self._releasing:
                await self._releasing
            await self._send(message)
        elif len(self._held) == 1 and message.get("more_body") and _ANSWER.match(message["body"]):
            self._held.append(message)
        elif len(self._held) == 2 and not message.get("more_body") and not message.get("body"):
            self.close()
            head, event = self._held
            body = event["body"].partition(b"data: ")[2].rstrip()
            headers = [each for each in head["headers"] if each[0] != b"content-type"]
            await self._send({"status": head["status"], "headers": headers + _json_headers(body)})
            await self._send({"body": body})
        else:
            self._held.append(message)
            await self._release()

    def _release(self) -> "asyncio.Task[None]":
        async def send_held() -> None:
            for message in self._held:
                await self._send(message)

        self.close()
        self._releasing = asyncio.create_task(send_held())
        return self._releasing

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()


def _json_headers(body: bytes) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
