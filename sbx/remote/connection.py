"""Many streams over one pipe to another machine. Each is a socket here, and a thread carries them all."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.channel.mux import Mux, Stream
from sbx.channel.relay import relay

# Each side begins with it, so that whatever a login script prints is skipped.
_MARKER = b"\0sbx serve\0"
# The client sends something this often, in seconds. After that many silent beats the connection is dead.
_BEAT, _SILENT_BEATS = 10, 4

Handler = Callable[[socket.socket, dict[str, Any]], None]


def in_background(work: Callable[..., object], *args: object) -> threading.Thread:
    """A thread that leaves signals to the main one, which they would otherwise not interrupt."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work(*args)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread


def copy(read: Callable[[], bytes], write: Callable[[bytes], object], end: socket.socket) -> None:
    """Until either side ends. Then nothing more is written to `end`."""
    with contextlib.suppress(OSError):
        while data := read():
            write(data)
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_WR)


class Connection:
    """Only the client opens streams. The server's `handler` gets each, and must not block."""

    def __init__(self, pipe: socket.socket, handler: Handler | None = None) -> None:
        self._pipe, self._handler = pipe, handler
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._silent = 0
        self._mux = Mux(self._write, self._accept, is_host=handler is None, marker=_MARKER)
        self._opening = threading.Lock()
        self._started, self.ended = threading.Event(), threading.Event()
        in_background(self._carry_all)
        self._started.wait()

    @property
    def closed(self) -> bool:
        return self._mux.closed

    @property
    def was_answered(self) -> bool:
        return self._mux.synchronized

    def open(self, header: dict[str, Any]) -> socket.socket:
        """If the connection is lost, the socket reads as ended."""
        ours, theirs = socket.socketpair()

        def begin() -> None:
            try:
                self._spawn(self._carry(self._mux.open(header), theirs))
            except ConnectionError:
                theirs.close()

        with self._opening:
            if self.closed:
                theirs.close()
            else:
                self._loop.call_soon_threadsafe(begin)
        return ours

    def close(self) -> None:
        """What was written to a closed socket is sent first."""
        with self._opening:
            if not self.closed:
                self._loop.call_soon_threadsafe(self._loop.call_later, 0.02, self._writer.close)
        self.ended.wait(2)

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _accept(self, stream: Stream, header: dict[str, Any]) -> None:
        if not (self._handler and header):
            stream.close()
            return
        ours, theirs = socket.socketpair()
        self._spawn(self._carry(stream, theirs))
        self._handler(ours, header)

    async def _carry(self, stream: Stream, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        await relay(stream, reader, writer)
        with contextlib.suppress(OSError):  # or asyncio would print it
            await writer.wait_closed()

    async def _beat(self) -> None:
        """It counts beats, not time, so that being suspended is not taken for the other side's silence."""
        while self._silent <= _SILENT_BEATS:
            await asyncio.sleep(_BEAT)
            self._silent += self.was_answered  # until then, ssh may be asking the user something
            if self.was_answered and not self._handler:
                self._loop.call_later(_BEAT, self._mux.open({}).close)
        self._writer.transport.abort()

    def _carry_all(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._run())

    async def _run(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._pipe)
        self._write(_MARKER)
        self._started.set()
        beat = self._loop.create_task(self._beat())
        with contextlib.suppress(OSError, ProtocolError):
            while data := await reader.read(MAX_PAYLOAD):
                self._silent = 0
                self._mux.feed(data)
        beat.cancel()
        with self._opening:
            self._mux.close()
        self._writer.close()
        self.ended.set()
        await asyncio.sleep(0)  # for streams that were opened meanwhile
        await asyncio.gather(beat, self._writer.wait_closed(), *self._tasks, return_exceptions=True)
