"""The host's end of the channel, and the guest's console."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbx.channel import sync
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Mux, Stream
from sbx.text import one_line
from sbx.vm.domain import socket_path

_HIGH_WATER = 64 * 1024
_CONSOLE_KEPT = 64 * 1024


class GuestLink(asyncio.Protocol):
    """One connection to the guest agent. `on_fault` is called if it breaks, but not after `close`."""

    def __init__(
        self, accept: Callable[[Stream, dict[str, Any]], None], on_fault: Callable[[str], None]
    ) -> None:
        self._token = os.urandom(sync.TOKEN_LENGTH // 2).hex().encode()
        self._on_fault = on_fault
        self._transports: list[asyncio.Transport] = []
        self._handshake_done = asyncio.Event()
        self.console = bytearray()
        self.hung_up = False
        self.mux = Mux(self._write, accept, is_host=True, marker=sync.marker(self._token))

    async def connect(self, run_dir: Path) -> None:
        """Connect to QEMU's sockets. The guest need not be running yet."""
        loop = asyncio.get_running_loop()
        ends = {
            sync.DATA_PORT: self,
            sync.SYNC_PORT: _Listener(self._on_token_request),
            "console": _Listener(self._on_console),
        }
        for name, protocol in ends.items():
            path = str(socket_path(run_dir, name))
            transport, _ = await loop.create_unix_connection(lambda chosen=protocol: chosen, path)  # type: ignore[misc]
            self._transports.append(transport)
        self._transports[0].set_write_buffer_limits(_HIGH_WATER)

    async def handshake(self) -> None:
        """Synchronise with the running guest. Raises ConnectionResetError if the machine ends first."""
        if not self.mux.closed:
            self._transports[1].write(b"\n" + self._token + b"\n")
        await self._handshake_done.wait()
        if self.mux.closed:
            raise ConnectionResetError

    def close(self) -> None:
        self.mux.close()
        self._handshake_done.set()
        for transport in self._transports:
            transport.abort()

    def fail(self, why: str) -> None:
        if not self.mux.closed:
            self._on_fault(why)
            self.close()

    def _write(self, data: bytes) -> None:
        if not self._transports[0].is_closing():
            self._transports[0].write(data)

    def _on_token_request(self, _: bytes) -> None:
        if self.mux.synchronized:
            self.fail("the guest agent restarted")

    def _on_console(self, data: bytes) -> None:
        self.console += data
        del self.console[:-_CONSOLE_KEPT]

    def data_received(self, data: bytes) -> None:
        try:
            self.mux.feed(data)
            if self.mux.synchronized and not self._handshake_done.is_set():
                self._write(sync.marker(self._token))
                self._handshake_done.set()
        except ProtocolError as error:
            self.fail(f"the guest broke the protocol: {one_line(str(error), 200)}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.hung_up = self.hung_up or not self.mux.closed
        self.fail("the machine closed its channel")

    def pause_writing(self) -> None:
        self.mux.pause()

    def resume_writing(self) -> None:
        self.mux.resume()


class _Listener(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data

    def data_received(self, data: bytes) -> None:
        self._on_data(data)
