"""What both versions of HTTP share: requests, responses, byte pipes and the limits on their memory.

Header names are in lower case. Hop-by-hop headers are removed, and each side writes its own framing.
"""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import IO, Protocol, cast

# Limits on the memory that one guest's connections can use. docs/proxy.md lists them.
MAX_REQUEST_HEAD = 64 * 1024
MAX_RESPONSE_HEAD = 128 * 1024
LARGEST_CHUNK = 256 * 1024


def keep_buffers_mapped() -> None:
    """Stop glibc from returning freed buffers to the kernel: the page faults cost more than TLS does.

    After a large block is freed, glibc keeps up to twice that much. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 * LARGEST_CHUNK)


class BufferBudget:
    """Divides buffer space among connections, so that memory grows much more slowly than their number."""

    def __init__(self) -> None:
        self.chunk = LARGEST_CHUNK  # how much a connection moves at a time
        self.large_windows = 12  # how many more HTTP/2 streams may get a large window
        self.held_bytes = 0  # of bodies that wait on disk for approval
        self.read_ahead = 0  # of bodies that are in memory because a rule had to read them
        self.model_bytes = 0  # the same for requests to models, which can be much larger
        self._connections = 0

    def count(self, change: int) -> None:
        self._connections += change
        self.chunk = max(4 * 1024, min(LARGEST_CHUNK, (1 << 20) // max(self._connections, 1)))


class Pipe(Protocol):
    """A stream from the guest, a socket or a TLS session.

    A failure is an OSError. A read may be cancelled; after a cancelled write the pipe must be aborted.
    """

    async def read(self, limit: int = ..., /) -> bytes: ...

    async def write(self, data: bytes, /) -> None: ...

    def write_eof(self) -> None: ...

    def abort(self) -> None: ...


class Signal:
    """Wakes one waiting task. Unlike asyncio.Event it keeps no state: a wake with no waiter is lost."""

    __slots__ = ("_waiter",)

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class SocketPipe(asyncio.BufferedProtocol):
    """A socket that reads at most one chunk ahead, so that TCP flow control slows the sender.

    asyncio's StreamReader has a fixed buffer limit, whereas this one follows the shared budget.
    """

    _buffer = memoryview(bytearray(LARGEST_CHUNK))  # shared: `buffer_updated` copies out of it at once
    _transport: asyncio.Transport

    def __init__(self, budget: BufferBudget) -> None:
        self._budget = budget
        self._received = b""
        self._ended = False
        self._failed = False
        self._congested = False
        self._readable = Signal()
        self._writable = Signal()

    @property
    def idle(self) -> bool:
        """Whether it is open with no unread data, and so can be reused."""
        return not (self._received or self._ended)

    async def read(self, limit: int = LARGEST_CHUNK, /) -> bytes:
        while not self._received:
            if self._failed:
                raise ConnectionResetError("the connection was reset")
            if self._ended:
                return b""
            self._transport.resume_reading()
            await self._readable.wait()
        data, self._received = self._received[:limit], self._received[limit:]
        return data

    def unread(self, data: bytes) -> None:
        self._received = data + self._received

    async def write(self, data: bytes, /) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("the connection is closed")
        self._transport.write(data)
        while self._congested:
            await self._writable.wait()

    def write_eof(self) -> None:
        if not self._transport.is_closing():
            self._transport.write_eof()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # A write then returns only when the kernel has all of it, so that `abort` loses nothing.
        self._transport.set_write_buffer_limits(0)
        self._budget.count(+1)
        # Routers drop a connection that is idle for minutes, and a model can take longer to respond.
        peer = transport.get_extra_info("socket")
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # a link also runs on a Mac
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[: max(self._budget.chunk - len(self._received), 4096)]

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._buffer[:nbytes]
        if len(self._received) >= self._budget.chunk:
            self._transport.pause_reading()
        self._readable.wake()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.wake()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._budget.count(-1)
        self._failed = not self._ended
        self._ended = True
        self._readable.wake()
        self.resume_writing()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._writable.wake()


async def splice(
    budget: BufferBudget,
    guest: tuple[Pipe, bytes],
    upstream: tuple[Pipe, bytes],
    on_send: Callable[[bytes], bytes],
    on_receive: Callable[[bytes], bytes],
) -> None:
    """Copy both ways. Each pipe comes with what was already read from it. A hook may change data or raise."""

    async def copy(source: Pipe, data: bytes, hook: Callable[[bytes], bytes], sink: Pipe) -> None:
        while data := data or await source.read(budget.chunk):
            if data := hook(data):
                await sink.write(data)
            data = b""
        await finish(sink)

    sending = asyncio.create_task(copy(*guest, on_send, upstream[0]))
    receiving = asyncio.create_task(copy(*upstream, on_receive, guest[0]))
    try:
        await asyncio.gather(sending, receiving)
    finally:
        sending.cancel()
        receiving.cancel()


async def finish(pipe: Pipe) -> None:
    """End the writing side cleanly."""
    close_notify = getattr(pipe, "send_close_notify", None)
    if close_notify:
        await close_notify()
    pipe.write_eof()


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

    def declare(self, content: bytes) -> Body:
        """Give it the length of a new content, and return that as the body to send."""
        self.length = len(content)
        self.headers = [*without(self.headers, b"content-length"), (b"content-length", b"%d" % self.length)]
        return whole_body(content)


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
        raise MalformedError("only HTTP/1.1 can switch protocols")


Handler = Callable[[HttpRequest, ResponseWriter], Coroutine[None, None, None]]


def whole_body(content: bytes) -> Body:
    body = Body()
    body.put(content)
    body.end()
    return body


def file_body(file: IO[bytes], size: int, budget: BufferBudget) -> Body:
    body = Body()

    async def pull() -> None:
        body.put(file.read(budget.chunk))
        body.ended = file.tell() == size

    body.pull, body.ended = pull, not size
    return body


def whole_response(status: int, reason: bytes, headers: Headers, content: bytes) -> HttpResponse:
    headers = [*headers, (b"content-length", b"%d" % len(content))]
    return HttpResponse(status, reason, headers, len(content), whole_body(content))


async def send_whole(reply: ResponseWriter, response: HttpResponse) -> None:
    """Send a response whose body is already complete."""
    reply.start(response)
    await reply.send(response.body.take(response.body.waiting), True)


def header(headers: Headers, name: bytes) -> bytes:
    """All values of the header, joined with commas."""
    return b", ".join([value for key, value in headers if key == name])


def without(headers: Headers, *names: bytes) -> Headers:
    return [each for each in headers if each[0] not in names]
