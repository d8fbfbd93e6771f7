"""MCP's messages: their framing as lines, the client's side of both protocols, and masking secrets in them.

The legacy protocol has a handshake, and the server sends notifications at any time. The modern one puts its
version in every request, and sends notifications only in response to `subscriptions/listen`.
"""

import asyncio
import contextlib
import hashlib
import json
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Self

import anyio
import mcp_types as types
import msgspec
from mcp import ConnectionClosedError, MCPError
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions, Outbound
from mcp.shared.message import SessionMessage
from mcp_types import INVALID_REQUEST, ErrorData, JSONRPCError, JSONRPCMessage, jsonrpc_message_adapter
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.mcp.servers import is_credential
from sbx.secrets.scrub import Scrubber
from sbx.version import __version__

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
    """Ends when the pipe closes or the peer misbehaves. In the second case `fault` says how.

    The SDK's stdio transports are tied to a process's own pipes, and do not limit a peer's rate or backlog.
    """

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


Json = dict[str, Any]

_CLIENT = {"name": "sbx", "version": __version__}
_LIST_CHANGES = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}
_LISTEN_TIMEOUT = 2


class ProtocolClient:
    dispatcher: Outbound  # set once connected

    def __init__(self, questions: Collection[str]) -> None:
        # Roots are never offered: they are guest paths, and a file server would treat them as host paths.
        self._offered: Json = {method.partition("/")[0]: {} for method in questions}
        self._version: str | None = None
        self._listener: asyncio.Task[None] | None = None
        self.listening = asyncio.Event()
        self.server_info: Json = {}
        self.tools: dict[str, Json] = {}

    @property
    def modern(self) -> bool:
        return self._version == LATEST_MODERN_VERSION

    @property
    def capabilities(self) -> Json:
        data = self.server_info.get("capabilities")
        return (
            {key: value for key, value in data.items() if isinstance(value, dict)}
            if isinstance(data, dict)
            else {}
        )

    async def negotiate(self) -> None:
        """Try the legacy handshake first: some legacy servers exit or hang on an unknown method."""
        hello = {
            "protocolVersion": LATEST_HANDSHAKE_VERSION,
            "capabilities": self._offered,
            "clientInfo": _CLIENT,
        }
        try:
            self.server_info = await self.dispatcher.send_raw_request(
                "initialize", hello, {"cancel_on_abandon": False}
            )
        except ConnectionClosedError:
            raise
        except MCPError as refusal:
            self._version = LATEST_MODERN_VERSION
            try:
                self.server_info = await self.send("server/discover", {})
            except MCPError:
                raise refusal from None
            await self.listen(())
            return
        self._version = str(self.server_info.get("protocolVersion"))
        if self._version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise PeerError(f"it speaks the unknown protocol version {self._version[:40]}")
        await self.dispatcher.notify("notifications/initialized", None, self._options("", {}))

    async def send(self, method: str, params: Json) -> Json:
        if self.modern:
            envelope = {
                types.PROTOCOL_VERSION_META_KEY: self._version,
                types.CLIENT_INFO_META_KEY: _CLIENT,
                types.CLIENT_CAPABILITIES_META_KEY: self._offered,
                types.LOG_LEVEL_META_KEY: "debug",
            }
            params = params | {"_meta": params.get("_meta", {}) | envelope}
        return await self.dispatcher.send_raw_request(method, params, self._options(method, params))

    def _options(self, method: str, params: Json) -> CallOptions:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: str(self._version)}
        if self.modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            if key := inbound.NAME_BEARING_METHODS.get(method):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(params[key])
            schema = self.tools.get(params["name"], {}).get("inputSchema") if method == "tools/call" else None
            if schema and inbound.find_invalid_x_mcp_header(schema) is None:
                headers |= inbound.mcp_param_headers(
                    inbound.x_mcp_header_map(schema), params.get("arguments") or {}
                )
        return {"headers": headers}

    async def listen(self, uris: Collection[str]) -> None:
        """Subscribe to a modern server's list changes, and to changes of these resources."""
        self.stop_listening()
        self.listening.clear()
        self._listener = asyncio.create_task(self._listen(sorted(uris)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.listening.wait(), _LISTEN_TIMEOUT)

    async def _listen(self, uris: list[str]) -> None:
        wanted = _LIST_CHANGES | {"resourceSubscriptions": uris}
        with contextlib.suppress(MCPError):
            while True:
                await self.send("subscriptions/listen", {"notifications": wanted})
                await asyncio.sleep(_LISTEN_TIMEOUT)
        self.listening.set()

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()


_ITEMS = 12
_DEPTH = 4


def scrubbed(value: Any, scrubber: Scrubber) -> Any:
    encoded = msgspec.json.encode(value)
    # Encoding changes the look of a secret that holds a quote or a backslash.
    suspect = b'\\"' in encoded or b"\\\\" in encoded or scrubber.finds(encoded)
    return _masked(value, scrubber) if suspect else value


def _masked(value: Any, scrubber: Scrubber) -> Any:
    if isinstance(value, dict):
        return {scrubber.scrub_text(key): _masked(item, scrubber) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, scrubber) for item in value]
    if isinstance(value, str) or scrubber.finds(msgspec.json.encode(value)):
        return scrubber.scrub_text(str(value))
    return value


def digest(value: Any) -> tuple[str, int]:
    """SHA-256 and size of the value as compact JSON with sorted keys."""
    data = msgspec.json.encode(value, order="sorted")
    return hashlib.sha256(data).hexdigest(), len(data)


def excerpt(value: Any, scrubber: Scrubber, limit: int = 200, *, guess: bool = True) -> str:
    """Shorten each part separately, so that one long argument cannot hide the others.

    Known secrets are masked. `guess` also masks what only looks like one: good for a log, not an approval.
    """
    short = _shortened(scrubbed(value, scrubber), limit // 3, _DEPTH, guess)
    return one_line(short if isinstance(short, str) else msgspec.json.encode(short).decode(), limit)


def _shortened(value: Any, limit: int, depth: int, guess: bool) -> Any:
    if isinstance(value, str):
        if guess and "://" in value[:limit] and "?" in value[:limit]:
            value = value.partition("?")[0] + "?..."
        return value if len(value) <= limit else value[:limit] + "..."
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        items = [_shortened(item, limit, depth - 1, guess) for item in value[:_ITEMS]]
        return [*items, "..."] if len(value) > _ITEMS else items
    return {
        key[:limit]: "***"
        if guess and is_credential(key[:limit])
        else _shortened(value[key], limit, depth - 1, guess)
        for key in list(value)[:_ITEMS]
    } | ({"...": "..."} if len(value) > _ITEMS else {})
