"""Newline-delimited JSON-RPC, as the pair of streams that the SDK expects.

The SDK's stdio transports are tied to a process's own pipes, and do not limit a peer's rate or backlog.
"""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio
import msgspec
from mcp.shared.message import SessionMessage
from mcp_types import INVALID_REQUEST, ErrorData, JSONRPCError, JSONRPCMessage, jsonrpc_message_adapter

from sbx.config.units import show_size

_MAX_UNSENT = 32
_LINES_PER_TURN = 16


class PeerError(Exception):
    """The other side broke the protocol or a limit. The text completes "the server ..."."""


def _parse(line: bytes) -> JSONRPCMessage | None:
    try:
        return jsonrpc_message_adapter.validate_json(line, by_name=False)
    except ValueError:
        pass
    try:
        # JavaScript can truncate a string inside a surrogate pair, and the SDK's parser rejects that.
        repaired = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
        return jsonrpc_message_adapter.validate_json(repaired.encode(errors="replace"), by_name=False)
    except (ValueError, RecursionError):
        return None


class _MessageId(msgspec.Struct):
    id: int | str | None = None


def _invalid_request(line: bytes) -> SessionMessage:
    """An error response, with the request's id if it can be parsed, so that the sender stops waiting."""
    try:
        number = msgspec.json.decode(line, type=_MessageId).id
    except (ValueError, RecursionError):
        number = None
    error = ErrorData(code=INVALID_REQUEST, message="sbx: this is not a JSON-RPC message")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=number, error=error))


class _NoopClose:
    async def aclose(self) -> None:
        """Whoever made the pipe closes it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass


class LineWriter(_NoopClose):
    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._unsent = 0
        self.has_room = asyncio.Event()
        self.has_room.set()

    async def send(self, item: SessionMessage, /) -> None:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
        self._unsent += 1
        if self._unsent >= _MAX_UNSENT:
            self.has_room.clear()
        try:
            await self._write(line)
        except (OSError, RuntimeError):  # uvloop raises the latter for a closed pipe
            raise anyio.BrokenResourceError from None
        finally:
            self._unsent -= 1
            if self._unsent < _MAX_UNSENT:
                self.has_room.set()


class LineReader(_NoopClose):
    """Ends when the pipe closes or the peer misbehaves. In the second case `fault` says how."""

    def __init__(
        self,
        read: Callable[[], Awaitable[bytes]],
        limit: int,
        inspect: Callable[[bytes, bool], None],
        answers: LineWriter | None = None,
    ) -> None:
        """`inspect` is called with each line and whether it is a message. It may raise PeerError.

        If `answers` is given, errors for invalid lines are sent to it, and reading pauses while it is full.
        """
        self._read = read
        self._limit = limit
        self._inspect = inspect
        self._answers = answers
        self._partial = bytearray()
        self._lines: deque[bytes] = deque()
        self._lines_read = 0
        self.fault: str | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        try:
            while True:
                line = await self._line()
                message = _parse(line)
                self._inspect(line, message is not None)
                if message is not None:
                    return SessionMessage(message)
                if self._answers and line.strip():
                    await self._answers.send(_invalid_request(line))
        except PeerError as error:
            self.fault = str(error)
        except (EOFError, OSError, anyio.BrokenResourceError):
            pass
        raise StopAsyncIteration

    async def receive(self) -> SessionMessage:
        try:
            return await anext(self)
        except StopAsyncIteration:
            raise anyio.EndOfStream from None

    async def _line(self) -> bytes:
        self._lines_read += 1
        if self._lines_read % _LINES_PER_TURN == 0:
            await asyncio.sleep(0)  # a fast peer must not block the event loop
        if self._answers:
            await self._answers.has_room.wait()
        while not self._lines:
            if not (data := await self._read()):
                raise EOFError
            head, newline, rest = data.partition(b"\n")
            self._partial += head
            if len(self._partial) > self._limit:
                raise PeerError(f"sent a message of more than {show_size(self._limit)}")
            if newline:
                *whole, rest = rest.split(b"\n")
                self._lines.extend((bytes(self._partial), *whole))
                self._partial = bytearray(rest)
        return self._lines.popleft()
