"""Scrubs secrets from responses, including compressed bodies, gRPC messages and WebSocket frames."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Iterator

from sbx.http.messages import Headers, HttpResponse, MalformedError, header, without
from sbx.proxy.decoding import SIGNATURE_SIZE, Chain, codings_of, may_be
from sbx.secrets.scrub import Scrubber

_GRPC_PREFIX = 5


def scrub_headers(scrubber: Scrubber, headers: Headers) -> Headers:
    names = [getattr(name, "original", name) for name, _ in headers]
    if not scrubber.finds(b"\n".join(names + [value for _, value in headers])):
        return headers
    return [
        (name, scrubber.scrub(value))
        for original, (name, value) in zip(names, headers, strict=True)
        if not scrubber.finds(original)
    ]


class ResponseScrubber:
    """Scrubs the head of `response` in place, and then its body."""

    def __init__(self, scrubber: Scrubber, response: HttpResponse, decode: bool = True) -> None:
        self._stream = scrubber.stream()
        self._decoder: Chain | None = None
        content_type = header(response.headers, b"content-type").lower()
        self._grpc = content_type.partition(b"+")[0] == b"application/grpc"
        self._prefix = b""
        self._left = 0  # of the current gRPC message
        if decode and response.length != 0 and (codings := codings_of(response.headers)):
            self._decoder = Chain(codings)
            response.headers = without(response.headers, b"content-encoding", b"content-length")
            response.length = None
        response.headers = scrub_headers(scrubber, response.headers)
        if response.reason != b"OK":
            response.reason = scrubber.scrub(response.reason)

    def feed(self, data: bytes, end: bool) -> Iterator[tuple[bytes, bool]]:
        """Pieces for the guest, each with whether it is the last. There is at least one."""
        if self._decoder:
            for piece in self._decoder.feed(data):
                yield self._scrub(piece, False), False
            if end and not self._decoder.complete:
                raise MalformedError("its compressed body is cut short")
            data = b""
        yield self._scrub(data, end), end

    def _scrub(self, data: bytes, end: bool) -> bytes:
        if not self._grpc:
            return self._stream.feed(data, last=end)
        # Hold nothing back at the end of a message: the next one may depend on the client's reply.
        return self._stream.feed(data, last=self._ends_message(data) or end)

    def _ends_message(self, data: bytes) -> bool:
        data, at = self._prefix + data, self._left
        while at < len(data):
            if data[at]:
                raise MalformedError("a compressed gRPC message cannot be checked for secrets")
            if at + _GRPC_PREFIX > len(data):
                break
            at += _GRPC_PREFIX + int.from_bytes(data[at + 1 : at + _GRPC_PREFIX])
        self._prefix, self._left = data[at:], max(at - len(data), 0)
        return at == len(data)


class WebSocketScrubber:
    """Scrubs frames from the server. A secret is found across frames, and frames keep their sizes."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._stream = scrubber.stream()
        self._unparsed = b""
        self._left = 0  # of the current data frame
        self._final = False
        self._clean = bytearray()
        # What goes out next, in order: bytes that are ready, or a count of scrubbed payload.
        self._order: deque[bytes | int] = deque()

    def feed(self, data: bytes) -> bytes:
        data, at = self._unparsed + data, 0
        while at < len(data):
            if self._left:
                payload = data[at : at + self._left]
                at += len(payload)
                self._left -= len(payload)
                self._clean += self._stream.feed(payload, last=self._final and not self._left)
            elif taken := self._start_frame(data[at : at + 127]):
                at += taken
            else:
                break
        self._unparsed = data[at:]
        return self._ready()

    def _start_frame(self, data: bytes) -> int:
        """How many bytes it took: a data frame's header, or a whole control frame. 0 if more are needed."""
        if len(data) < 2:
            return 0
        control, length = data[0] & 0x08, data[1] & 0x7F
        if data[0] & 0x70 or data[1] & 0x80 or (control and length > 125):
            raise MalformedError("a compressed or masked WebSocket frame cannot be checked for secrets")
        size = 2 + (length if control else {126: 2, 127: 8}.get(length, 0))
        if len(data) < size:
            return 0
        if control:
            self._order.append(data[:2] + self._scrubber.scrub(data[2:size]))
            return size
        self._left = int.from_bytes(data[2:size]) if size > 2 else length
        self._final = bool(data[0] & 0x80)
        self._order += (data[:size], self._left)
        if self._final and not self._left:
            self._clean += self._stream.finish()
        return size

    def _ready(self) -> bytes:
        out = bytearray()
        while self._order:
            item = self._order.popleft()
            if isinstance(item, bytes):
                out += item
                continue
            missing = item - len(self._clean)
            out += self._clean[:item]
            del self._clean[:item]
            if missing > 0:
                self._order.appendleft(missing)
                break
        if len(self._order) > 4096:
            raise MalformedError("a WebSocket message has too many empty frames")
        return bytes(out)


# The head waits for this much of the body, for this long. An error that quotes a key arrives within both.
_PREVIEW_SIZE, _PREVIEW_TIME = 48 << 10, 0.25
_MAX_HELD = 4 << 20
# These are no files, and no event of theirs may wait for the rest of a compressed block.
_EVENTS = re.compile(rb"event-?stream|ndjson|jsonl|json-seq|stream\+json|grpc")


async def scrubber_for(scrubber: Scrubber, response: HttpResponse) -> ResponseScrubber:
    """Only a body that must be masked is decompressed.

    Stores label archives with a Content-Encoding, and clients check their digests. So the guest gets the
    server's own bytes, each after a decompressed copy has been searched for secrets.
    """
    codings = codings_of(response.headers)
    is_later_range = response.status == 206 and not re.match(
        rb"bytes 0-", header(response.headers, b"content-range")
    )
    if not codings or response.length == 0 or is_later_range:
        return ResponseScrubber(scrubber, response, decode=False)
    if response.length is None and _EVENTS.search(header(response.headers, b"content-type").lower()):
        return ResponseScrubber(scrubber, response)
    await response.body.fill(SIGNATURE_SIZE)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PREVIEW_TIME):
            await response.body.fill(_PREVIEW_SIZE)
    start = response.body.peek(_PREVIEW_SIZE)
    if not may_be(codings[0], start):
        return ResponseScrubber(scrubber, response, decode=False)
    search = scrubber.stream()
    for piece in Chain(codings).feed(start):
        search.feed(piece)
        if search.found:
            return ResponseScrubber(scrubber, response)
        await asyncio.sleep(0)
    return _Unchanged(scrubber, response, Chain(codings))


class _Unchanged(ResponseScrubber):
    """A secret that turns up after the head has gone out ends the response, before any of its bytes."""

    def __init__(self, scrubber: Scrubber, response: HttpResponse, chain: Chain) -> None:
        super().__init__(scrubber, response, decode=False)
        self._chain, self._search = chain, scrubber.stream()
        self._decoded = self._held_size = 0
        # Each piece, after how many decompressed bytes must be known to be clean before it goes out.
        self._held: deque[tuple[int, bytes]] = deque()

    def feed(self, data: bytes, end: bool) -> Iterator[tuple[bytes, bool]]:
        for piece in self._chain.feed(data):
            self._decoded += len(piece)
            self._search.feed(piece)
            if self._search.found:
                raise MalformedError("its compressed body holds a secret")
            yield b"", False  # lets other tasks run
        self._held.append((self._decoded + self._chain.lags, data))
        clean, ready = self._decoded - self._search.undecided, []
        while self._held and (end or self._held[0][0] <= clean):
            ready.append(self._held.popleft()[1])
        self._held_size += len(data) - sum(map(len, ready))
        if self._held_size > _MAX_HELD:
            raise MalformedError("its compressed body cannot be checked for secrets")
        yield from super().feed(b"".join(ready), end)
