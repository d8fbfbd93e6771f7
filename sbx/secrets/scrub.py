"""Masking secrets in data that passes by.

Invariants:
- The output is as long as the input, so lengths and framing that were already sent stay true.
- However a stream is split, the output is the same.
- A stream holds back only a tail that could still grow into a secret. No secret holds a newline, so a line
  or an event is never delayed.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote

MASK = b"*"
# The start of a secret is masked from this length, or from a third of the whole: error messages cut keys
# short. Anything shorter may be no more than the service's public prefix.
_MIN_PREFIX = 20
_SHORTEST_ENCODED = 8


def _encodings(value: str) -> Iterator[bytes]:
    raw = value.encode()
    yield raw
    yield quote(value, safe="").encode()
    escaped = json.dumps(value)[1:-1].encode()
    yield escaped
    yield escaped.replace(b"/", b"\\/")
    for offset in range(3):
        # Base64 at each alignment, without the characters that also depend on the neighbours.
        whole = base64.b64encode(bytes(offset) + raw)
        core = whole[(offset * 8 + 5) // 6 : (offset + len(raw)) * 8 // 6]
        if len(core) >= _SHORTEST_ENCODED:
            yield core
            yield core.replace(b"+", b"-").replace(b"/", b"_")


class Scrubber:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._patterns: dict[bytes, bytes] = {}  # each encoding, and the prefix that is enough to match it
        self._alphabet: set[int] = set()
        self.keep_only(values)

    def add(self, value: str) -> None:
        """Streams that are already open look for it too."""
        for pattern in filter(None, _encodings(value)):
            self._patterns[pattern] = pattern[: max(_MIN_PREFIX, len(pattern) // 3)]
            self._alphabet.update(pattern)

    def keep_only(self, values: Iterable[str]) -> None:
        """Streams that are already open follow."""
        self._patterns.clear()
        self._alphabet.clear()
        for value in values:
            self.add(value)

    def finds(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._patterns.values()))

    def scrub(self, data: bytes) -> bytes:
        return _masked(data, self._spans(data))

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="surrogatepass")).decode(errors="replace")

    def stream(self) -> "ScrubStream":
        return ScrubStream(self)

    def _spans(self, data: bytes) -> list[tuple[int, int]]:
        spans = []
        for pattern, start in self._patterns.items():
            at = data.find(start)
            while at >= 0:
                length = len(pattern) if data.startswith(pattern, at) else len(start)
                while length < len(pattern) and data.startswith(pattern[length : length + 1], at + length):
                    length += 1
                spans.append((at, at + length))
                at = data.find(start, at + 1)
        return spans

    def _undecided_from(self, data: bytes) -> int:
        """Where the longest tail begins that is the start of a secret, and not yet all of it."""
        earliest = len(data)
        if data and data[-1] in self._alphabet:
            for pattern in self._patterns:
                at = data.find(pattern[0], max(0, len(data) - len(pattern) + 1), earliest)
                while at >= 0 and not pattern.startswith(data[at:]):
                    at = data.find(pattern[0], at + 1, earliest)
                if at >= 0:
                    earliest = at
        return earliest


class ScrubStream:
    """Call `finish` at a true end. After a failure call nothing, and the held tail is never seen."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._held = b""
        self._masked_prefix = 0  # how much of the held tail belongs to a match that began before it
        self.found = False

    @property
    def undecided(self) -> int:
        """How many bytes are held back."""
        return len(self._held)

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """With `last`, nothing is held back, and the stream is ready for another message."""
        data = self._held + data
        spans = self._scrubber._spans(data)
        self.found |= bool(spans)
        if self._masked_prefix:
            spans.append((0, self._masked_prefix))
        cut = len(data) if last else self._scrubber._undecided_from(data)
        self._held = data[cut:]
        self._masked_prefix = max([end - cut for start, end in spans if start <= cut < end], default=0)
        return _masked(data, spans)[:cut]

    def finish(self) -> bytes:
        return self.feed(b"", last=True) if self._held else b""


def _masked(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    if not spans:
        return data
    copy = bytearray(data)
    for start, end in spans:
        copy[start:end] = MASK * (end - start)
    return bytes(copy)
