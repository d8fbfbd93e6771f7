"""Parsing and framing shared by the HTTP/1.1 client and server. llhttp parses, and requests strictly."""

import functools
from collections.abc import Iterable

from sbx.http.messages import HOP_BY_HOP, Body, Header, Headers, MalformedError

CHUNKED = b"Transfer-Encoding: chunked\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: %b\r\n"

_MAX_NAME = 256
_LINE_OVERHEAD = 32  # as HTTP/2 counts it; it also bounds the number of lines


class _Name(bytes):
    """A lower-case header name that keeps its original case, for peers that depend on it."""

    original: bytes


@functools.lru_cache(maxsize=512)
def _name(original: bytes) -> _Name:
    if len(original) > _MAX_NAME:
        raise MalformedError(f"a header's name is over {_MAX_NAME} bytes", 431)
    name = _Name(original.lower())
    name.original = original
    return name


def lines(headers: Iterable[Header]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (getattr(name, "original", name), value) for name, value in headers])


def chunk(data: bytes, end: bool, trailers: Iterable[Header] = ()) -> bytes:
    last = b"0\r\n%b\r\n" % lines(trailers) if end else b""
    return b"%x\r\n%b\r\n%b" % (len(data), data, last) if data else last


class MessageParser:
    """The parser's callbacks that requests and responses have in common."""

    def __init__(self, max_head: int) -> None:
        self._max_head = max_head
        self._unparsed_size = 0  # bytes fed since the last complete head or piece of body
        self.on_message_begin()

    def on_message_begin(self) -> None:
        self._size = 0
        self._start = b""  # the target, or the reason phrase
        self._headers: Headers = []
        self._hop: dict[bytes, bytes] = {}
        self._length: int | None = None
        self._body: Body | None = None

    def on_url(self, part: bytes) -> None:
        self._start += part
        self._size += len(part)

    on_status = on_url

    def on_header(self, original: bytes, value: bytes) -> None:
        self._size += len(original) + len(value) + _LINE_OVERHEAD
        if self._size > self._max_head:
            raise self._too_large()
        name, value = _name(original), value.rstrip(b" \t")
        if name in HOP_BY_HOP:
            self._hop[name] = self._hop[name] + b", " + value if name in self._hop else value
        elif self._body is not None:
            self._body.trailers.append((name, value))
        else:
            self._headers.append((name, value))
            if name == b"content-length":
                self._length = int(value)

    def on_body(self, data: bytes) -> None:
        self._unparsed_size = 0
        if self._body is not None:
            self._body.put(data)

    def _is_chunked(self) -> bool:
        coding = self._hop.get(b"transfer-encoding")
        if coding is not None and coding.lower() != b"chunked":
            raise MalformedError("the only transfer coding that is supported is chunked")
        return coding is not None

    def _check_progress(self) -> None:
        if self._unparsed_size > self._max_head:
            raise self._too_large()

    def _too_large(self) -> MalformedError:
        return MalformedError(f"the headers are over the limit of {self._max_head // 1024} KiB", 431)


def parse_failure(error: Exception) -> MalformedError:
    """Unwrap an error raised in a callback. The parser's own messages never quote the input."""
    cause = error.__context__
    return cause if isinstance(cause, MalformedError) else MalformedError(str(error))
