"""Byte pipes: one interface for a stream from the guest, a socket and a TLS session."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from sbx.http.limits import LARGEST_CHUNK, BufferBudget


class Pipe(Protocol):
    """A failure is an OSError. A read may be cancelled; after a cancelled write the pipe must be aborted."""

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
        self._paused = False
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
            if self._paused:
                self._paused = False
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
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[: max(self._budget.chunk - len(self._received), 4096)]

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._buffer[:nbytes]
        if len(self._received) >= self._budget.chunk:
            self._paused = True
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
