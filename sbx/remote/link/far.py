"""The sandbox's real supervisor, as the link reaches it."""

import asyncio
import socket
from typing import cast

from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.channel.mux import Stream
from sbx.control import wire
from sbx.control.client import P, SupervisorCall, T
from sbx.remote import hosts, stubs
from sbx.remote.calling import Server, lost
from sbx.state import paths
from sbx.state.sandbox import SandboxRecord


class _SocketStream:
    """A socket, where ports and the gateway expect a stream from the guest."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.closed = asyncio.Event()

    async def read(self, limit: int = MAX_PAYLOAD) -> bytes:
        return await self._reader.read(limit)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def write_eof(self) -> None:
        if not self._writer.is_closing():
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()
        self.closed.set()

    abort = close


class FarSupervisor:
    def __init__(self, stub: SandboxRecord) -> None:
        self.address, self.id = str(stub.host), stubs.remote_id(stub)

    def server(self, wake: bool = False) -> Server:
        """It blocks."""
        return hosts.at(self.address).server(self.id, wake).using(project=paths.empty_dir())

    def _send(self, request: wire.Request, start: bool) -> socket.socket:
        stream = self.server(wake=start).connection.open(
            {"op": "control", "sandbox": self.id, "start": start}
        )
        try:
            wire.send(stream, packets.REQUEST, wire.encode(request))
        except ConnectionError:
            stream.close()
            raise lost(self.address) from None
        return stream

    async def open(
        self, request: wire.Request, start: bool
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection(sock=await asyncio.to_thread(self._send, request, start))

    async def ask(self, call: SupervisorCall[P, T], *args: P.args, **options: P.kwargs) -> tuple[T, Stream]:
        """The caller closes the stream."""
        reader, writer = await self.open(call.request(*args, **options), start=False)
        try:
            while (packet := wire.report(*await packets.read(reader.readexactly)))[0] == packets.NOTICE:
                pass
            return call.result(packet[1]), cast(Stream, _SocketStream(reader, writer))
        except BaseException as error:
            writer.close()
            if isinstance(error, EOFError | ConnectionError | ProtocolError):
                raise lost(self.address) from None
            raise

    def tell(self, call: SupervisorCall[P, None], *args: P.args, **options: P.kwargs) -> None:
        """It blocks, so that nothing else happens here until that is in force."""
        with self._send(call.request(*args, **options), start=False) as stream:
            try:
                call.result(wire.report(*wire.receive(stream))[1])
            except (EOFError, ConnectionError):
                raise lost(self.address) from None
