"""Requests and responses, independent of the HTTP version.

Header names are in lower case. Hop-by-hop headers are removed, and each side writes its own framing.
"""

import re
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Protocol

from sbx.http.limits import LARGEST_CHUNK
from sbx.http.pipes import Pipe, Signal

Header = tuple[bytes, bytes]
Headers = list[Header]

# What no header may hold.
CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
HOP_BY_HOP = frozenset(
    b"connection keep-alive transfer-encoding upgrade http2-settings expect host alt-svc "
    b"proxy-connection proxy-authorization proxy-authenticate".split()
)


class MalformedError(ConnectionError):
    """The peer violated the protocol. The message never quotes what it sent."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


class Body:
    """Filled by a connection, and read by one task."""

    __slots__ = ("_arrived", "_data", "_error", "ended", "on_taken", "pull", "trailers")

    def __init__(self) -> None:
        # A lone piece, which is the usual case, passes through without being copied.
        self._data: bytes | bytearray = b""
        self._error: Exception | None = None
        self._arrived = Signal()
        self.ended = False
        self.trailers: Headers = []
        # Waits for more data. A connection that reads on demand replaces it.
        self.pull: Callable[[], Awaitable[None]] = self._arrived.wait
        self.on_taken: Callable[[int], None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._data)

    @property
    def done(self) -> bool:
        return self.ended and not self._data

    def put(self, data: bytes) -> None:
        if not self._data:
            self._data = data
        elif isinstance(self._data, bytearray):
            self._data += data
        else:
            self._data = bytearray(self._data) + data
        self._arrived.wake()

    def put_back(self, data: bytes) -> "Body":
        """A body that gives `data`, which was read from this one, and then the rest."""
        whole = Body()

        async def pull() -> None:
            whole.put(await self.read())
            whole.ended = self.done

        whole.put(data)
        whole.pull, whole.ended = pull, self.done
        return whole

    def end(self) -> None:
        self.ended = True
        self._arrived.wake()

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self._error = error
            self._arrived.wake()

    def take(self, limit: int = 2 * LARGEST_CHUNK) -> bytes:
        """The buffered data, without waiting."""
        if len(self._data) <= limit:
            data, self._data = bytes(self._data), b""
        else:
            rest = self._data if isinstance(self._data, bytearray) else bytearray(self._data)
            data, self._data = bytes(rest[:limit]), rest
            del rest[:limit]
        if self.on_taken:
            self.on_taken(len(data))
        return data

    async def fill(self, size: int) -> None:
        """Wait until `size` bytes are buffered, or no more will come."""
        while len(self._data) < size and not (self.ended or self._error):
            await self.pull()

    def peek(self, limit: int) -> bytes:
        return bytes(self._data[:limit])

    async def read(self, limit: int = 2 * LARGEST_CHUNK) -> bytes:
        """Returns b"" at the end of the body."""
        while not self._data and not self.ended:
            if self._error:
                raise self._error
            await self.pull()
        return self.take(limit)


@dataclass(slots=True)
class HttpRequest:
    method: bytes
    authority: bytes
    target: bytes
    headers: Headers
    length: int | None  # None: known only at its end
    body: Body
    upgrade: bool = False  # asks for the one protocol that the server can switch to
    expects_continue: bool = False


@dataclass(slots=True)
class HttpResponse:
    status: int
    reason: bytes
    headers: Headers
    length: int | None
    body: Body


class ResponseWriter(Protocol):
    """Sends one response to the guest. If it is left unfinished, the connection or stream is reset."""

    @property
    def started(self) -> bool:
        """Whether the head has gone out. Until then, `start` may be called again."""

    async def send_continue(self) -> None:
        """Send 100 Continue, if the client is waiting for it."""

    def start(self, response: HttpResponse) -> None:
        """The head goes out with the first `send`."""

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None: ...

    async def switch(self, response: HttpResponse) -> tuple[Pipe, bytes]:
        """Accept an upgrade. Returns the connection, and what was read beyond the request."""


class OutgoingRequest(Protocol):
    """A request to an upstream server. Its head is sent with the first `send`."""

    async def send(self, data: bytes, end: bool) -> None: ...

    async def response(self) -> HttpResponse: ...

    def switched(self) -> tuple[Pipe, bytes]: ...

    def close(self) -> None:
        """Abort the request if it is unfinished."""


Handler = Callable[[HttpRequest, ResponseWriter], Coroutine[None, None, None]]


def whole_response(status: int, reason: bytes, headers: Headers, content: bytes) -> HttpResponse:
    body = Body()
    body.put(content)
    body.end()
    return HttpResponse(
        status, reason, [*headers, (b"content-length", b"%d" % len(content))], len(content), body
    )


async def send_whole(reply: ResponseWriter, response: HttpResponse) -> None:
    """Send a response whose body is already complete."""
    reply.start(response)
    await reply.send(response.body.take(response.body.waiting), True)


def header(headers: Headers, name: bytes) -> bytes:
    """All values of the header, joined with commas."""
    return b", ".join([value for key, value in headers if key == name])


def without(headers: Headers, *names: bytes) -> Headers:
    return [each for each in headers if each[0] not in names]
