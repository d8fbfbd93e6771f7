"""JSON-RPC messages, one a line, as the stream pair that the SDK works on."""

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
        # JavaScript leaves half a character where it cuts a string short, and the SDK's parser refuses that.
        mended = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
        return jsonrpc_message_adapter.validate_json(mended.encode(errors="replace"), by_name=False)
    except (ValueError, RecursionError):
        return None


class _Numbered(msgspec.Struct):
    id: int | str | None = None


def _complaint(line: bytes) -> SessionMessage:
    """With the request's id where that can be made out, so that its sender stops waiting."""
    try:
        number = msgspec.json.decode(line, type=_Numbered).id
    except (ValueError, RecursionError):
        number = None
    error = ErrorData(code=INVALID_REQUEST, message="sbx: this is not a JSON-RPC message")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=number, error=error))


class _Closing:
    async def aclose(self) -> None:
        """Whoever made the pipe closes it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass


class LineWriter(_Closing):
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


class LineReader(_Closing):
    """Ends when the pipe does, or at a fault, which is then in `fault`."""

    def __init__(
        self,
        read: Callable[[], Awaitable[bytes]],
        limit: int,
        inspect: Callable[[bytes, bool], None],
        answers: LineWriter | None = None,
    ) -> None:
        """`inspect` sees each line and whether it is a message, and may raise PeerError.

        With `answers`, a bad line gets an error there, and while they go unread nothing more is read.
        """
        self._read = read
        self._limit = limit
        self._inspect = inspect
        self._answers = answers
        self._partial = bytearray()
        self._lines: deque[bytes] = deque()
        self._streak = 0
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
                    await self._answers.send(_complaint(line))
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
        self._streak += 1
        if self._streak % _LINES_PER_TURN == 0:
            await asyncio.sleep(0)  # a peer that always has more must not hold the loop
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
