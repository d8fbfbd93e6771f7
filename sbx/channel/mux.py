"""Many streams over one byte pipe.

Invariants:
- A stream holds at most its window of unread bytes; a peer that sends more is in breach.
- The peer can have at most MAX_STREAMS open, and only MAX_WIDE streams have the wide window, so what it
  can make us buffer is bounded.
- Control frames and short writes overtake bulk data, and bulk streams take turns frame by frame.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from sbx.channel import frames
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError

WINDOW = 64 * 1024
WIDE_WINDOW = 1024 * 1024
MAX_WIDE = 16
MAX_STREAMS = 1024
_SHORT = 4096
_MAX_BACKLOG = 64 * MAX_STREAMS
_COUNT = struct.Struct("!I")
_tasks: set[asyncio.Task[None]] = set()


class Stream:
    """One two-way byte stream, with one reader at a time. A broken one raises ConnectionResetError."""

    def __init__(self, mux: "Mux", number: int, quiet: bool = False) -> None:
        self._mux = mux
        self.number = number
        self.quiet = quiet  # left out of the channel's `traffic`, which tells whether a sandbox is idle
        self._received = bytearray()
        self._window = WINDOW
        self._allowed = WINDOW  # what the peer may still send
        self._consumed = 0
        self._credit = WINDOW  # what we may still send
        self._read_ended = False
        self._write_ended = False
        self._broken = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writing = asyncio.Lock()
        self.closed = asyncio.Event()

    @property
    def lost(self) -> bool:
        """Whether the whole channel closed, not only this stream."""
        return self._mux.closed

    async def read(self, limit: int = MAX_PAYLOAD) -> bytes:
        """Up to `limit` bytes, or b"" at the end."""
        while not self._received:
            if self._broken:
                raise ConnectionResetError("the stream was reset")
            if self._read_ended:
                return b""
            self._readable.clear()
            await self._readable.wait()
        with memoryview(self._received) as view:
            data = bytes(view[:limit])
        del self._received[:limit]
        self._consumed += len(data)
        if self._consumed >= self._window // 4 and not self._read_ended:
            self._grant()
        return data

    async def read_exactly(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            part = await self.read(count - len(data))
            if not part:
                raise EOFError
            data += part
        return bytes(data)

    async def write(self, data: bytes) -> None:
        """Returns once the peer has room for all of it. Concurrent writes do not interleave."""
        async with self._writing:
            sent = 0
            while sent < len(data):
                if len(data) - sent > _SHORT or self._mux.congested:
                    await self._mux.turn()
                if self._write_ended:
                    raise ConnectionResetError("the stream is closed")
                if not self._credit:
                    self._writable.clear()
                    await self._writable.wait()
                    continue
                part = data[sent : sent + min(self._credit, MAX_PAYLOAD)]
                self._credit -= len(part)
                sent += len(part)
                self._mux.send(frames.DATA, self.number, part)

    def write_eof(self) -> None:
        if not self._write_ended:
            self._write_ended = True
            self._mux.send(frames.EOF, self.number)

    def close(self) -> None:
        """Finish: the peer reads what was written, then the end."""
        self._leave(frames.CLOSE)

    def abort(self) -> None:
        """Break off: the peer reads what was written, then an error."""
        self._leave(frames.RESET)

    def _leave(self, kind: int) -> None:
        if not self.closed.is_set():
            self._mux.send(kind, self.number)
        self._received.clear()
        self._end(broken=True)
        self._mux.forget(self.number)

    def _end(self, broken: bool) -> None:
        self._broken = self._broken or broken
        self._read_ended = self._write_ended = True
        self._readable.set()
        self._writable.set()
        self.closed.set()

    def _grant(self) -> None:
        more, self._consumed = self._consumed, 0
        if self._window == WINDOW and self._mux.widen(self.number):
            more += WIDE_WINDOW - WINDOW
            self._window = WIDE_WINDOW
        self._allowed += more
        self._mux.send(frames.CREDIT, self.number, _COUNT.pack(more))

    def _handle(self, kind: int, payload: bytes) -> None:
        if kind == frames.DATA:
            self._allowed -= len(payload)
            if self._allowed < 0 or self._read_ended:
                raise ProtocolError("data beyond the window")
            self._received += payload
            self._readable.set()
        elif kind == frames.CREDIT:
            if len(payload) != _COUNT.size:
                raise ProtocolError("bad credit")
            self._credit += _COUNT.unpack(payload)[0]
            if self._credit > WIDE_WINDOW:
                raise ProtocolError("credit beyond the window")
            self._writable.set()
        elif kind == frames.EOF:
            self._read_ended = True
            self._readable.set()
        else:
            self._end(broken=kind == frames.RESET)


class Mux:
    """The transport calls `feed`, `pause` and `resume`. Whoever is handed a stream must close it."""

    def __init__(
        self,
        write: Callable[[bytes], None],
        accept: Callable[[Stream, dict[str, Any]], None],
        *,
        is_host: bool,
        marker: bytes = b"",
    ) -> None:
        self._write = write
        self._accept = accept
        self._decoder = frames.FrameDecoder(marker)
        self._streams: dict[int, Stream] = {}
        self._next = 1 if is_host else 2
        self._accepted: set[int] = set()
        self._wide: set[int] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._paused = False
        self._backlog = 0
        self.closed = False
        self.traffic = 0

    @property
    def synchronized(self) -> bool:
        return self._decoder.synchronized

    @property
    def congested(self) -> bool:
        return self._backlog > MAX_STREAMS

    def open(self, header: dict[str, Any], quiet: bool = False) -> Stream:
        if self.closed:
            raise ConnectionResetError("the channel is closed")
        number, self._next = self._next, self._next + 2
        stream = self._streams[number] = Stream(self, number, quiet)
        self.send(frames.OPEN, number, frames.dump(header))
        return stream

    def feed(self, data: bytes | memoryview) -> None:
        """Raises ProtocolError, after which the channel must be closed."""
        for kind, number, payload in self._decoder.feed(data):
            if kind == frames.OPEN:
                self._opened(number, payload)
            elif stream := self._streams.get(number):
                stream._handle(kind, payload)
            self._count(number, payload)
            if self._backlog > _MAX_BACKLOG:
                raise ProtocolError("the peer sends but does not read")

    def _opened(self, number: int, payload: bytes) -> None:
        if number % 2 == self._next % 2 or number in self._streams or len(payload) > frames.MAX_OPEN:
            raise ProtocolError("bad stream")
        header = frames.parse(payload)
        if len(self._accepted) >= MAX_STREAMS:
            self.send(frames.RESET, number)
            return
        stream = self._streams[number] = Stream(self, number)
        self._accepted.add(number)
        self._accept(stream, header)

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        if not self.closed:
            self._backlog += self._paused
            self._count(number, payload)
            self._write(frames.encode(kind, number, payload))

    def _count(self, number: int, payload: bytes) -> None:
        if (stream := self._streams.get(number)) and not stream.quiet:
            self.traffic += len(payload)

    async def turn(self) -> None:
        """Wait in line until the transport has room."""
        if self._paused or self._waiting:
            place = asyncio.get_running_loop().create_future()
            self._waiting.append(place)
            try:
                await place
            finally:
                asyncio.get_running_loop().call_soon(self._call_next)

    def _call_next(self) -> None:
        while self._waiting and not self._paused:
            place = self._waiting.popleft()
            if not place.done():
                place.set_result(None)
                return

    def pause(self) -> None:
        self._paused = not self.closed

    def resume(self) -> None:
        self._paused = False
        self._backlog = 0
        self._call_next()

    def widen(self, number: int) -> bool:
        if len(self._wide) < MAX_WIDE:
            self._wide.add(number)
        return number in self._wide

    def forget(self, number: int) -> None:
        self._streams.pop(number, None)
        self._accepted.discard(number)
        self._wide.discard(number)

    def close(self) -> None:
        self.closed = True
        for stream in self._streams.values():
            stream._end(broken=True)
        self._streams.clear()
        self.resume()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """Start a task, and hold it until it ends: the event loop keeps only a weak reference."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def relay(stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Join a stream to a socket: copy both ways, passing on half-closes, and close both at the end."""

    async def inward() -> None:
        while data := await reader.read(MAX_PAYLOAD):
            await stream.write(data)
        stream.write_eof()

    async def outward() -> None:
        while data := await stream.read():
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()

    sending = asyncio.ensure_future(inward())
    closed = asyncio.ensure_future(stream.closed.wait())

    def break_off(task: asyncio.Future[None]) -> None:
        # When the peer closed first, what it sent before that is still to be delivered.
        if not task.cancelled() and task.exception() and not stream.closed.is_set():
            stream.abort()

    sending.add_done_callback(break_off)
    try:
        await outward()
        await asyncio.wait((sending, closed), return_when=asyncio.FIRST_COMPLETED)
        stream.close()
    except OSError:
        pass
    finally:
        sending.cancel()
        closed.cancel()
        stream.abort()
        writer.close()
