"""The guest's only network: redirected TCP becomes a stream to the host, and the host can dial in."""

import asyncio
import contextlib
import itertools
import socket
import struct
from pathlib import Path

from sbx.channel.mux import Stream
from sbx.guest import container, programs
from sbx.guest.dns import Names
from sbx.guest.link import HostChannel
from sbx.guest.operations import answer, in_background, operation

_ADDRESS = "198.18.0.1"
_REDIRECT_PORT = 1
_SO_ORIGINAL_DST = 80
_READ = 64 * 1024


async def serve(link: HostChannel) -> None:
    loop = asyncio.get_running_loop()
    names = Names(Path("/run/sbx/names"))
    resolver = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    resolver.bind((_ADDRESS, 53))
    listener = socket.create_server((_ADDRESS, _REDIRECT_PORT), backlog=4096)
    listener.setblocking(False)

    def resolve() -> None:
        with contextlib.suppress(OSError):
            query, client = resolver.recvfrom(1500)
            if reply := names.reply(query):
                resolver.sendto(reply, client)

    def accept() -> None:
        try:
            client, (_, source) = listener.accept()
        except OSError:
            return
        try:
            original = client.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            port, address = struct.unpack_from("!2xH4s", original)
            if link.mux is None or not link.mux.synchronized:
                raise ConnectionResetError
            stream = link.mux.open({"host": names.name_of(socket.inet_ntoa(address)), "port": port})
        except OSError:
            _reset(client)
            return
        in_background(carry(stream, client, (source, address, port)))

    async def carry(stream: Stream, client: socket.socket, ends: programs.Ends) -> None:
        programs.connections[stream.number] = ends
        try:
            await _relay(stream, client)
        finally:
            if programs.connections.get(stream.number) is ends:
                del programs.connections[stream.number]

    loop.add_reader(resolver, resolve)
    loop.add_reader(listener, accept)


def _reset(peer: socket.socket) -> None:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


async def _relay(stream: Stream, peer: socket.socket) -> None:
    """On bare sockets, not asyncio's streams: every copy counts when the CPU is emulated."""
    loop = asyncio.get_running_loop()
    peer.setblocking(False)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def to_host() -> None:
        try:
            while data := await loop.sock_recv(peer, _READ):
                await stream.write(data)
            stream.write_eof()
        except OSError:
            if not stream.closed.is_set():
                stream.abort()

    sending = loop.create_task(to_host())
    closed = loop.create_task(stream.closed.wait())
    clean = False
    try:
        while data := await stream.read(1 << 20):
            await loop.sock_sendall(peer, data)
        peer.shutdown(socket.SHUT_WR)
        await asyncio.wait((sending, closed), return_when=asyncio.FIRST_COMPLETED)
        stream.close()
        clean = True
    except OSError:
        stream.abort()
    finally:
        sending.cancel()
        closed.cancel()
        await asyncio.wait((sending,))
        if clean:
            peer.close()
        else:
            _reset(peer)


@operation("dial", streaming=True)
async def dial(stream: Stream, host: str, port: int) -> None:
    failure = OSError()
    # The project's container comes first. What it publishes with Docker is in the guest's own network.
    places = [*container.places_of(port), None] if host == "localhost" else [None]
    for pid, address in itertools.product(places, ("127.0.0.1", "::1") if host == "localhost" else (host,)):
        with container.joined(pid, container.NETWORK) if pid else contextlib.nullcontext():
            peer = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        peer.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(peer, (address, port))
        except OSError as error:
            peer.close()
            failure = error
            continue
        await answer(stream)
        await _relay(stream, peer)
        return
    raise OSError(f"nothing answers on {host}:{port}") from failure
