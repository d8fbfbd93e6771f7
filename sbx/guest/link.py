"""The guest's end of the channel: two virtio-serial ports, and the dispatch of the host's requests.

A handler takes the request's arguments by keyword and returns something that JSON can hold. It runs as root,
outside the frozen workload, and in a thread unless it is a coroutine. Under emulation a new process costs
tens of milliseconds, and a new Python half a second, so handlers that run at every admission start none.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import os
import select
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from sbx.channel import frames, packets
from sbx.channel.mux import Mux, Stream, in_background

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Callable[..., Any])

CALLS: dict[str, Handler] = {}
STREAMS: dict[str, Handler] = {}
log = logging.getLogger(__name__)

# The driver hands over one page a read, and takes at most 32 KiB a write, but it loops over a vector.
_PAGE = 4096
_WRITE = 32 * 1024
_HIGH_WATER = 128 * 1024
_STARTED = Path("/run/sbx/started")


def operation(name: str, *, streaming: bool = False) -> Callable[[H], H]:
    """A streaming handler also gets the stream, first, and calls `answer` on it before using it."""

    def register(handler: H) -> H:
        table, blocks = STREAMS if streaming else CALLS, not inspect.iscoroutinefunction(handler)
        table[name] = functools.partial(asyncio.to_thread, handler) if blocks else handler
        return handler

    return register


async def answer(stream: Stream, value: Any = None) -> None:
    await stream.write(packets.encode(packets.RESULT, frames.dump({"value": value})))


def _open_port(name: str) -> int:
    while True:
        for port in Path("/sys/class/virtio-ports").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (port / "name").read_text().strip() == name:
                    return os.open(f"/dev/{port.name}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.02)


class HostChannel:
    def __init__(self) -> None:
        self.mux: Mux | None = None
        self._loop = asyncio.get_running_loop()
        self._data = _open_port(packets.DATA_PORT)
        self._sync = _open_port(packets.SYNC_PORT)
        self._incoming = memoryview(bytearray(64 * _PAGE))
        self._pages = [self._incoming[at : at + _PAGE] for at in range(0, len(self._incoming), _PAGE)]
        self._outgoing = bytearray()
        self._blocked = False

    async def run(self) -> None:
        """Wait for sync tokens. A port with no host is always readable, so the poll is edge-triggered."""
        if _STARTED.exists():
            self._ask_for_token()
        _STARTED.touch()
        changes = select.epoll()
        changes.register(self._sync, select.EPOLLIN | select.EPOLLET)
        changed = asyncio.Event()
        self._loop.add_reader(changes.fileno(), changed.set)
        received = b""
        while True:
            await changed.wait()
            changed.clear()
            changes.poll(0)
            with contextlib.suppress(BlockingIOError):
                while part := os.read(self._sync, _PAGE):
                    received += part
            *lines, received = received.split(b"\n")
            if lines:
                self._start(packets.marker(lines[-1][-packets.TOKEN_LENGTH :]))

    def _ask_for_token(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._sync, b"\n")

    def _start(self, marker: bytes) -> None:
        self._drop()
        self.mux = Mux(self._write, self._accept, is_host=False, marker=marker)
        self._write(marker)
        self._loop.add_reader(self._data, self._read)

    def _drop(self) -> None:
        if self.mux:
            self.mux.close()
        self.mux = None
        self._outgoing.clear()
        self._blocked = False
        self._loop.remove_reader(self._data)
        self._loop.remove_writer(self._data)

    def _read(self) -> None:
        assert self.mux
        try:
            count = os.readv(self._data, self._pages)
            if count:
                self.mux.feed(self._incoming[:count])
            elif self.mux.synchronized:
                self._drop()
        except BlockingIOError:
            pass
        except frames.ProtocolError as error:
            log.error("out of step with the host: %s", error)
            self._drop()
            self._ask_for_token()

    def _write(self, data: bytes) -> None:
        if not self._outgoing and not self._blocked:
            self._loop.call_soon(self._flush)  # frames of one turn of the loop leave together
        self._outgoing += data
        if len(self._outgoing) > _HIGH_WATER and self.mux:
            self.mux.pause()

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._outgoing:
                del self._outgoing[: os.write(self._data, self._outgoing[:_WRITE])]
        if self._outgoing and not self._blocked:
            self._loop.add_writer(self._data, self._flush)
        elif self._blocked and not self._outgoing:
            self._loop.remove_writer(self._data)
        self._blocked = bool(self._outgoing)
        if len(self._outgoing) <= _HIGH_WATER // 2 and self.mux:
            self.mux.resume()

    def _accept(self, stream: Stream, header: dict[str, Any]) -> None:
        in_background(self._serve(stream, header["op"]))

    async def _serve(self, stream: Stream, op: str) -> None:
        try:
            _, payload = await packets.read(stream.read_exactly)
            args = frames.parse(payload)
            if op in STREAMS:
                await STREAMS[op](stream, **args)
            elif op in CALLS:
                await answer(stream, await CALLS[op](**args))
            else:
                raise LookupError(f"its sbx is too old to know `{op}`; stop and start the sandbox")
        except Exception as error:
            if not isinstance(error, OSError | LookupError | EOFError):
                log.exception("%s failed", op)
            with contextlib.suppress(ConnectionError):
                await stream.write(packets.encode(packets.ERROR, frames.dump({"message": str(error)})))
        finally:
            stream.close()
