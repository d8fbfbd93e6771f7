"""The transports to an MCP server: HTTP for a URL, and lines of JSON for a process on the host.

The guest's shim sends such lines too. A transport's `failure` says how it ended, completing "the server ...".
"""

import asyncio
import contextlib
import json
import os
import re
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import anyio
import httpx2
import mcp_types as types
import msgspec
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.oauth import Challenge, OAuthError, UserAuth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sbx.base.values import show_size
from sbx.config.settings import NetworkSettings
from sbx.http.transports import AsyncTransport
from sbx.mcp import oauth
from sbx.mcp.launch import Launch
from sbx.secrets.scrub import Scrubber

_MAX_UNSENT = 32
_LINES_PER_TURN = 16


class PeerError(Exception):
    """The other side broke the protocol or a limit. The text completes "the server ..."."""


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    with contextlib.suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    try:
        # JavaScript can truncate a string inside a surrogate pair, and the SDK's parser rejects that.
        repaired = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
        return types.jsonrpc_message_adapter.validate_json(repaired.encode(errors="replace"), by_name=False)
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
    error = types.ErrorData(code=types.INVALID_REQUEST, message="sbx: this is not a JSON-RPC message")
    return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=number, error=error))


class LineWriter(ObjectSendStream[SessionMessage]):
    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._unsent = 0
        self.has_room = asyncio.Event()
        self.has_room.set()

    async def send(self, item: SessionMessage) -> None:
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

    async def aclose(self) -> None:
        """Whoever made the pipe closes it."""


@dataclass(eq=False, repr=False)
class LineReader(ObjectReceiveStream[SessionMessage]):
    """Ends when the pipe closes or the peer misbehaves. In the second case `fault` says how.

    The SDK's stdio transports are tied to a process's own pipes, and do not limit a peer's rate or backlog.
    """

    _read: Callable[[], Awaitable[bytes]]
    _limit: int
    # Called with each line and whether it is a message. It may raise PeerError.
    _inspect: Callable[[bytes, bool], None]
    # Errors for invalid lines are sent to this, and reading pauses while it is full.
    _answers: LineWriter | None = None

    def __post_init__(self) -> None:
        self._partial = bytearray()
        self._lines: deque[bytes] = deque()
        self._lines_read = 0
        self.fault: str | None = None

    async def receive(self) -> SessionMessage:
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
        raise anyio.EndOfStream

    async def aclose(self) -> None:
        """Whoever made the pipe closes it."""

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


@dataclass(eq=False, repr=False)
class HttpTransport(httpx2.AsyncBaseTransport):
    """It is also the transport of its httpx client, where it bounds what a server can send."""

    _name: str
    _launch: Launch
    limit: int
    _network: NetworkSettings
    _scrubber: Scrubber
    failure: str = ""
    diagnostics: str = ""
    _token: str = ""

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[Any, Any]]:
        url, limit = self._launch.server.url, self.limit
        assert url
        self._inner = AsyncTransport(self._network)
        client = httpx2.AsyncClient(
            transport=self,
            # Not compressed, so that the size limit counts what would be held in memory.
            headers=self._launch.headers | {"Accept-Encoding": "identity"},
            timeout=httpx2.Timeout(30, read=None),
            auth=self._launch.auth,
            trust_env=False,
        )
        if self._launch.server.sse:
            session = sse_client(url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=limit)
        else:
            session = streamable_http_client(url, http_client=client, max_sse_event_size=limit)
        try:
            async with contextlib.aclosing(client), session as streams:
                yield streams
        except* OAuthError as errors:
            self.failure = oauth.explain(self._name, cast(OAuthError, errors.exceptions[0]))
        except* httpx2.HTTPError as errors:
            self.failure = self.failure or f"failed: {type(errors.exceptions[0]).__name__}"

    async def _mask_tokens(self, auth: UserAuth, sent: str) -> None:
        if sent != self._token:
            self._scrubber.add(sent.removeprefix("Bearer "))
            if (tokens := await auth.get_tokens()) and tokens.refresh_token:
                self._scrubber.add(tokens.refresh_token)
            self._token = sent

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        auth, sent = self._launch.auth, request.headers.get("authorization", "")
        if auth:
            await self._mask_tokens(auth, sent)
        try:
            response = await self._inner.handle_async_request(request)
        except httpx2.TransportError as error:
            self.failure = f"cannot be reached: {error or type(error).__name__}"
            raise
        failure = None
        if auth and Challenge.from_response(response, auth.server_url):
            await response.aclose()  # the SDK needs only the challenge, and would read any amount
            challenge = [("www-authenticate", each) for each in response.headers.get_list("www-authenticate")]
            return httpx2.Response(response.status_code, headers=challenge)
        opening = request.method == "POST" or self._launch.server.sse
        if response.status_code == 401 and opening and not (sent or self._launch.credentials()):
            failure = f"wants a login: run `sbx mcp login {self._name}` on the host"
        elif response.status_code in (401, 403) and opening:
            what = "its login" if auth else "the credentials that it was added with"
            failure = f"refused {what} (HTTP {response.status_code})"
        elif re.search(r"(?i)gzip|deflate|\bbr\b|zstd", response.headers.get("content-encoding", "")):
            failure = "compressed its answer, though asked not to"
        if failure:
            await response.aclose()
            self.failure = failure
            raise httpx2.ReadError(failure)
        kind = response.headers.get("content-type", "")
        if response.is_error and not kind.startswith("application/json"):
            # The SDK would hide the status code. Only this call fails, so `failure` is not set.
            await response.aclose()
            message = f"the server answered HTTP {response.status_code}"
            data = {"code": types.INTERNAL_ERROR, "message": message}
            return httpx2.Response(response.status_code, json={"jsonrpc": "2.0", "id": None, "error": data})
        if not kind.startswith("text/event-stream"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Bounded(response.stream, self)
        return response

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, inner: httpx2.AsyncByteStream, owner: HttpTransport) -> None:
        self._inner = inner
        self._owner = owner

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._inner:
            size += len(chunk)
            if size > self._owner.limit:
                self._owner.failure = f"sent a message of more than {show_size(self._owner.limit)}"
                raise httpx2.ReadError(self._owner.failure)
            yield chunk

    async def aclose(self) -> None:
        await self._inner.aclose()


_CHUNK = 64 * 1024
_MAX_DIAGNOSTICS = 16 * 1024
_EXIT_TIMEOUT = 0.25


@dataclass(eq=False, repr=False)
class StdioTransport:
    _launch: Launch
    _limit: int
    _on_line: Callable[[], None]
    failure: str = "could not be started"
    _stderr: bytes = b""
    _stray_output: bytes = b""

    @property
    def diagnostics(self) -> str:
        said, stray = (each.decode(errors="replace") for each in (self._stderr, self._stray_output))
        return said.strip() + (f"\nits standard output held text that is not MCP: {stray}" if stray else "")

    def _inspect(self, line: bytes, is_message: bool) -> None:
        """Skip stray output, as other clients do. A garbled message is fatal: its caller would hang."""
        self._on_line()
        if not is_message and line.strip():
            self._stray_output = line[:_MAX_DIAGNOSTICS]
            if b'"jsonrpc"' in line:
                raise PeerError("garbled a message")

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[LineReader, LineWriter]]:
        launch = self._launch
        async with contextlib.AsyncExitStack() as stack:
            if network := launch.own_network:
                await stack.enter_async_context(network.serving())
            far_end, lifeline = os.pipe()
            held = stack.enter_context(os.fdopen(lifeline, "wb"))
            try:
                keeper = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(far_end)),
                    *launch.command,
                    env=launch.env,
                    cwd=launch.folder,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=(far_end, *launch.handles, *(network.handles if network else ())),
                    start_new_session=True,
                )
            finally:
                os.close(far_end)
            stdin, stdout, stderr = keeper.stdin, keeper.stdout, keeper.stderr
            assert stdin and stdout and stderr

            async def write(data: bytes) -> None:
                await stdin.drain()
                stdin.write(data)

            listening = asyncio.create_task(self._listen(stderr))
            reader = LineReader(lambda: stdout.read(_CHUNK), self._limit, self._inspect)
            try:
                yield reader, LineWriter(write)
            finally:
                stdin.close()
                exiting = asyncio.gather(keeper.wait(), listening, _discard(stdout), return_exceptions=True)
                await asyncio.wait([exiting], timeout=0 if reader.fault else _EXIT_TIMEOUT)
                status = keeper.returncode
                exited = "stopped answering" if status is None else f"exited with status {status}"
                self.failure = reader.fault or exited
                held.close()
                await asyncio.wait([exiting], timeout=5)
                exiting.cancel()

    async def _listen(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(_CHUNK):
            self._stderr += data
            if len(self._stderr) > _MAX_DIAGNOSTICS:
                # Cut at a line boundary: the scrubber would not recognise the tail of a secret.
                self._stderr = self._stderr[-_MAX_DIAGNOSTICS:].partition(b"\n")[2]
            await asyncio.sleep(0.005)  # an endless log slows its writer, not the supervisor


async def _discard(pipe: asyncio.StreamReader) -> None:
    while await pipe.read(_CHUNK):
        await asyncio.sleep(0)
