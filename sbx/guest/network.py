"""The guest's only network: redirected TCP becomes a stream to the host, and the host can dial in."""

import asyncio
import contextlib
import itertools
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from sbx.channel.mux import Stream, in_background
from sbx.guest import container
from sbx.guest.link import HostChannel, answer, operation

# Many clients refuse a name that leads to a private or reserved address. This block counts as public, and its
# owner runs no public service in it.
_FIRST = 0x1C120010  # 28.18.0.16
_COUNT = 2**17 - 32
_A = 1
_HEAD = struct.Struct("!6H")
_ADDRESS = "198.18.0.1"
_REDIRECT_PORT = 1
_SO_ORIGINAL_DST = 80
_READ = 64 * 1024

# The client's port, and the address and port that it asked for.
Ends = tuple[int, bytes, int]

# By the number of their stream.
connection_ends: dict[int, Ends] = {}


class Names:
    """Made-up addresses for names. No lookup leaves the guest: the name is sent with the connection instead.

    The table is also kept in a file, so that addresses which programs remember outlive this process.
    """

    def __init__(self, journal: Path) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._given = 0
        journal.touch()
        for name in journal.read_text().split():
            self._assign(name)
        self._journal = journal

    def _assign(self, name: str) -> None:
        address = socket.inet_ntoa(struct.pack("!I", _FIRST + self._given % _COUNT))
        self._given += 1
        self._addresses.pop(self._names.get(address, ""), None)
        self._addresses[name] = address
        self._names[address] = name

    def address_of(self, name: str) -> str:
        if name not in self._addresses:
            self._assign(name)
            with self._journal.open("a") as journal:
                journal.write(f"{name}\n")
        return self._addresses[name]

    def name_of(self, address: str) -> str:
        return self._names.get(address, address)

    def reply(self, query: bytes) -> bytes | None:
        """An address for an A question, and an empty answer for any other."""
        try:
            ident, flags, *_ = _HEAD.unpack_from(query)
            labels, at = [], _HEAD.size
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode("ascii"))
                at += 1 + length
            (kind,) = struct.unpack_from("!H", query, at + 1)
        except (struct.error, IndexError, UnicodeDecodeError):
            return None
        name = ".".join(labels).lower()
        # A bare word is a typo or a container that is not there, and should fail as it does anywhere.
        exists = len(labels) > 1 and len(name) <= 253 and name.isprintable() and " " not in name
        record = b""
        if exists and kind == _A:
            # Names below localhost are the asker's own loopback (RFC 6761).
            address = "127.0.0.1" if name.endswith(".localhost") else self.address_of(name)
            record = struct.pack("!HHHIH", 0xC00C, _A, 1, 600, 4) + socket.inet_aton(address)
        flags = 0x8480 | flags & 0x0100 | (0 if exists else 3)
        return _HEAD.pack(ident, flags, 1, bool(record), 0, 0) + query[_HEAD.size : at + 5] + record


def _inode(source: int, address: bytes, port: int) -> str | None:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                remote = f"{address[::-1].hex().upper()}:{port:04X}"
                if row[1].endswith(f":{source:04X}") and row[2].endswith(remote) and row[9] != "0":
                    return row[9]
    return None


def owner_of(inode: str) -> str | None:
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int, reverse=True):
        with contextlib.suppress(OSError):
            for handle in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(handle) == f"socket:[{inode}]":
                        return pid
    return None


def _with_parents(pid: str) -> Iterator[str]:
    """git, for one, leaves the connection to a helper. The walk ends below this process."""
    with contextlib.suppress(OSError):
        while int(pid) not in (0, 1, os.getpid()):
            yield os.readlink(f"/proc/{pid}/exe")
            pid = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1].decode()


@operation("programs_of")
def programs_of(number: int, among: list[str]) -> list[str] | None:
    """Which of these programs made the connection. The host asks only where a rule names one.

    None if the connection has no owner here, as when it comes from a container.
    """
    ends = connection_ends.get(number)
    if not (ends and (inode := _inode(*ends)) and (pid := owner_of(inode))):
        return None
    running = set(_with_parents(pid))
    return [each for each in among if os.path.realpath(each) in running]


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

    async def carry(stream: Stream, client: socket.socket, ends: Ends) -> None:
        connection_ends[stream.number] = ends
        try:
            await _relay(stream, client)
        finally:
            if connection_ends.get(stream.number) is ends:
                del connection_ends[stream.number]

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
    """`host` is always "localhost"."""
    # The project's container comes first. What it publishes with Docker is in the guest's own network.
    state = container.running()
    places = [state["services"].get(str(port), state["pid"]), None] if state else [None]
    for pid, address in itertools.product(places, ("127.0.0.1", "::1")):
        with container.joined(pid, container.NETWORK) if pid else contextlib.nullcontext():
            peer = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        peer.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(peer, (address, port))
        except OSError:
            peer.close()
            continue
        await answer(stream)
        await _relay(stream, peer)
        return
    raise OSError(f"nothing answers on {host}:{port}")
