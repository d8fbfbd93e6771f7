"""Packets inside one stream (a call, its answer, a program's input and output), and the guest's two ports.

The control socket uses the same packets, so the supervisor relays a session without translating it.
"""

import struct
from collections.abc import Awaitable, Callable

from sbx.channel.frames import ProtocolError

REQUEST, RESULT, ERROR, NOTICE, STDIN, STDOUT, STDERR, REPLAY, RESIZE, SIGNAL, TAKEN, EXIT = range(1, 13)

HEADER = struct.Struct("!BI")  # kind, length
MAX_LENGTH = 4 * 1024 * 1024
# Input sent and not yet TAKEN. The guest buffers this much, so a signal never waits behind input.
INPUT_WINDOW = 192 * 1024


def encode(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def parse_header(header: bytes) -> tuple[int, int]:
    kind, length = HEADER.unpack(header)
    if not REQUEST <= kind <= EXIT or length > MAX_LENGTH:
        raise ProtocolError(f"bad packet: kind {kind}, length {length}")
    return kind, length


async def read(exactly: Callable[[int], Awaitable[bytes]]) -> tuple[int, bytes]:
    """The next packet. Raises EOFError at the end of the stream."""
    kind, length = parse_header(await exactly(HEADER.size))
    return kind, await exactly(length)


# Resynchronising after a reconnect or a restore, when either side may be in the middle of a frame.
# The host writes a fresh token and a newline on the sync port. The guest drops all its streams and writes the
# token's marker on the data port. The host, having skipped to that marker, writes it back, and the guest
# skips to it in turn. Frames follow. A guest agent that has restarted writes to the sync port to ask for all
# this.

DATA_PORT = "sbx.data"
SYNC_PORT = "sbx.sync"
TOKEN_LENGTH = 32


def marker(token: bytes) -> bytes:
    return b"\0sbx-sync:" + token
