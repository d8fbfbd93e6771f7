"""Requests and responses, whichever version of HTTP carries them.

Names are in lower case. Headers that belong to one hop are gone, and each side writes its own framing.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Protocol

from sbx.http.limits import LARGEST_CHUNK
from sbx.http.pipes import Pipe, Signal

Header = tuple[bytes, bytes]
Headers = list[Header]

HOP_BY_HOP = frozenset(
    b"connection keep-alive transfer-encoding upgrade http2-settings expect host alt-svc "
    b"proxy-connection proxy-authorization proxy-authenticate".split()
)


class MalformedError(ConnectionError):
    """The peer broke the protocol. The text never quotes what it sent."""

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
        # Brings more, if it does not come by itself.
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
        """What is there already."""
        if len(self._data) <= limit:
            data, self._data = bytes(self._data), b""
        else:
            rest = self._data if isinstance(self._data, bytearray) else bytearray(self._data)
            data, self._data = bytes(rest[:limit]), rest
            del rest[:limit]
        if self.on_taken:
            self.on_taken(len(data))
        return data

    async def read(self, limit: int = 2 * LARGEST_CHUNK) -> bytes:
        """b"" at the end."""
        while not self._data and not self.ended:
            if self._error:
                raise self._error
            await self.pull()
        return self.take(limit)


@dataclass(slots=True)
class Request:
    method: bytes
    authority: bytes
    target: bytes
    headers: Headers
    length: int | None  # None: known only at its end
    body: Body
    upgrade: bool = False  # asks for the one protocol that the server can switch to
    expects_continue: bool = False


@dataclass(slots=True)
class Response:
    status: int
    reason: bytes
    headers: Headers
    length: int | None
    body: Body


class Reply(Protocol):
    """The way back to the guest. A reply that is left unfinished is broken off."""

    @property
    def started(self) -> bool:
        """Whether the head has gone out. Until then, `start` may be called again."""

    async def proceed(self) -> None:
        """Ask for the body, if the client waits for that."""

    def start(self, response: Response) -> None:
        """The head goes out with the first `send`."""

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None: ...

    async def switch(self, response: Response) -> tuple[Pipe, bytes]:
        """Accept an upgrade. Returns the connection, and what was read beyond the request."""


class Call(Protocol):
    """One request on its way upstream. Its head goes out with the first `send`."""

    async def send(self, data: bytes, end: bool) -> None: ...

    async def response(self) -> Response: ...

    def switched(self) -> tuple[Pipe, bytes]: ...

    def close(self) -> None:
        """Break off whatever is unfinished."""


Handler = Callable[[Request, Reply], Coroutine[None, None, None]]


def whole_response(status: int, reason: bytes, headers: Headers, content: bytes) -> Response:
    body = Body()
    body.put(content)
    body.end()
    return Response(status, reason, [*headers, (b"content-length", b"%d" % len(content))], len(content), body)


async def send_whole(reply: Reply, response: Response) -> None:
    """Send a response whose body is already complete."""
    reply.start(response)
    await reply.send(response.body.take(response.body.waiting), True)


def header(headers: Headers, name: bytes) -> bytes:
    """Every value of that name, joined."""
    return b", ".join([value for key, value in headers if key == name])


def without(headers: Headers, *names: bytes) -> Headers:
    return [each for each in headers if each[0] not in names]
