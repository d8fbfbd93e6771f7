"""Responses with a Content-Encoding from a secret's host.

Stores label archives that way, and clients check their digests. So the guest gets the server's own bytes,
each after a decompressed copy has been searched for secrets. Only a body that must be masked is decompressed.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Iterator

from sbx.egress import decoding
from sbx.egress.scrubbing import ResponseScrubber
from sbx.http.messages import HttpResponse, MalformedError, header
from sbx.secrets.scrub import Scrubber

# The head waits for this much of the body, for this long. An error that quotes a key arrives within both.
_PREVIEW_SIZE, _PREVIEW_TIME = 48 << 10, 0.25
_MAX_HELD = 4 << 20
# These are no files, and no event of theirs may wait for the rest of a compressed block.
_EVENTS = re.compile(rb"event-?stream|ndjson|jsonl|json-seq|stream\+json|grpc")


async def scrubber_for(scrubber: Scrubber, response: HttpResponse) -> ResponseScrubber:
    codings = decoding.codings_of(response.headers)
    is_later_range = response.status == 206 and not re.match(
        rb"bytes 0-", header(response.headers, b"content-range")
    )
    if not codings or response.length == 0 or is_later_range:
        return ResponseScrubber(scrubber, response, decode=False)
    if response.length is None and _EVENTS.search(header(response.headers, b"content-type").lower()):
        return ResponseScrubber(scrubber, response)
    await response.body.fill(decoding.SIGNATURE_SIZE)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PREVIEW_TIME):
            await response.body.fill(_PREVIEW_SIZE)
    start = response.body.peek(_PREVIEW_SIZE)
    if not decoding.may_be(codings[0], start):
        return ResponseScrubber(scrubber, response, decode=False)
    search = scrubber.stream()
    for piece in decoding.Chain(codings).feed(start):
        search.feed(piece)
        if search.found:
            return ResponseScrubber(scrubber, response)
        await asyncio.sleep(0)
    return _Unchanged(scrubber, response, decoding.Chain(codings))


class _Unchanged(ResponseScrubber):
    """A secret that turns up after the head has gone out ends the response, before any of its bytes."""

    def __init__(self, scrubber: Scrubber, response: HttpResponse, chain: decoding.Chain) -> None:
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
