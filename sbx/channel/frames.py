"""The frame codec. It does no I/O, and refuses any length above MAX_PAYLOAD."""

import json
import struct
from collections.abc import Iterator
from typing import Any

OPEN, DATA, EOF, CLOSE, RESET, CREDIT = range(1, 7)

HEADER = struct.Struct("!BII")  # kind, stream, length
MAX_PAYLOAD = 128 * 1024
MAX_OPEN = 1024


class ProtocolError(Exception):
    """The peer broke the rules."""


def encode(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


class FrameDecoder:
    """Bytes in, frames out. Given a marker, it first skips everything up to and including that."""

    def __init__(self, marker: bytes = b"") -> None:
        self._buffer = bytearray()
        self._marker = marker

    @property
    def synchronized(self) -> bool:
        return not self._marker

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, int, bytes]]:
        buffer = self._buffer
        buffer += data
        if self._marker:
            found = buffer.find(self._marker)
            if found < 0:
                del buffer[: -len(self._marker)]
                return
            del buffer[: found + len(self._marker)]
            self._marker = b""
        while len(buffer) >= HEADER.size:
            kind, stream, length = HEADER.unpack_from(buffer)
            if not OPEN <= kind <= CREDIT or length > MAX_PAYLOAD:
                raise ProtocolError(f"bad frame: kind {kind}, length {length}")
            end = HEADER.size + length
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                payload = bytes(view[HEADER.size : end])
            del buffer[:end]
            yield kind, stream, payload


def dump(message: dict[str, Any]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def parse(payload: bytes) -> dict[str, Any]:
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message is not an object")
    return message
