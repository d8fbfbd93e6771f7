"""WebSocket frames (RFC 6455): whole messages from the guest, and the gaps between a server's. No I/O."""

import functools
from typing import NamedTuple

from sbx.http.messages import MalformedError
from sbx.proxy.decoding import too_large

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
_MAX_FRAMES = 1 << 14
_MAX_HEAD = 14


class _Head(NamedTuple):
    final: bool
    opcode: int  # with the reserved bits, so that a frame that sets one has no known opcode
    mask: bytes
    size: int
    length: int


def _head(data: bytes) -> _Head | None:
    """None if it is not all there yet."""
    if len(data) < 2:
        return None
    length = data[1] & 0x7F
    end = 2 + {126: 2, 127: 8}.get(length, 0)
    size = end + (4 if data[1] & 0x80 else 0)
    if len(data) < size:
        return None
    length = int.from_bytes(data[2:end]) if end > 2 else length
    return _Head(bool(data[0] & 0x80), data[0] & 0x7F, data[end:size], size, length)


@functools.cache
def _xor_table(key: int) -> bytes:
    return bytes(each ^ key for each in range(256))


def payload_of(frames: list[bytes]) -> bytes:
    parts = []
    for each in frames:
        head = _head(each)
        assert head is not None
        part = bytearray(memoryview(each)[head.size :])
        for at, key in enumerate(head.mask):
            part[at::4] = part[at::4].translate(_xor_table(key))
        parts.append(part)
    return b"".join(parts)


def server_frame(opcode: int, payload: bytes) -> bytes:
    """For a payload under 64 KiB."""
    length = bytes([len(payload)]) if len(payload) < 126 else b"\x7e" + len(payload).to_bytes(2)
    return bytes([0x80 | opcode]) + length + payload


class Message(NamedTuple):
    frames: list[bytes]  # as they were sent
    is_control: bool


class MessageReader:
    """Holds a message's frames until its last one. A control frame between them goes ahead."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unparsed = bytearray()
        self._frames: list[bytes] = []
        self._size = 0

    @property
    def held(self) -> int:
        return self._size + len(self._unparsed)

    def feed(self, data: bytes) -> None:
        self._unparsed += data

    def take(self) -> Message | None:
        while head := _head(bytes(self._unparsed[:_MAX_HEAD])):
            is_control = head.opcode in (CLOSE, PING, PONG) and head.final and head.length < 126
            expected = (CONTINUATION,) if self._frames else (TEXT, BINARY)
            if not head.mask or not (is_control or head.opcode in expected):
                raise MalformedError("a WebSocket frame is compressed, unmasked or out of order")
            end = head.size + head.length
            if self._size + end > self._limit:
                raise too_large(self._limit)
            if len(self._frames) >= _MAX_FRAMES:
                raise MalformedError("a WebSocket message has too many frames", 413)
            if len(self._unparsed) < end:
                break
            frame = bytes(memoryview(self._unparsed)[:end])
            del self._unparsed[:end]
            if is_control:
                return Message([frame], True)
            self._frames.append(frame)
            self._size += end
            if head.final:
                message, self._frames, self._size = Message(self._frames, False), [], 0
                return message
        return None


class MessageGaps:
    """Follows a stream of frames, to tell when a message can be put into it."""

    def __init__(self) -> None:
        self._partial_head = b""
        self._left = 0
        self._in_message = False

    @property
    def at_gap(self) -> bool:
        return not (self._partial_head or self._left or self._in_message)

    def feed(self, data: bytes) -> None:
        data, at = self._partial_head + data, self._left
        while head := _head(data[at : at + _MAX_HEAD]):
            at += head.size + head.length
            if head.opcode < CLOSE:
                self._in_message = not head.final
        self._partial_head, self._left = data[at:], max(at - len(data), 0)
