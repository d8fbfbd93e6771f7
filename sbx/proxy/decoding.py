"""Decompresses bodies in bounded pieces, and reads a request's as JSON, a form or multipart. No I/O.

The decoders of HTTP client libraries are not public API, and a small input must not fill the memory.
A request goes on to a server with a parser of its own, so whatever two parsers could read differently is
refused, with a MalformedError.
"""

import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import parse_qsl

from sbx.base.values import show_size
from sbx.http.messages import Headers, MalformedError, header

_PIECE = 64 * 1024
# zstandard has no output limit, so limit its input: a block of 4 bytes or more yields at most 128 KiB.
_ZSTD_INPUT = 64
_ZSTD_WINDOW = 8 << 20
_MAX_CODINGS = 3
SIGNATURE_SIZE = 3


def _damaged() -> MalformedError:
    return MalformedError("its compressed body is damaged")


class _Zlib:
    def __init__(self, padded: bool = False) -> None:
        """Only a response may be `padded`. In a request, padding would be data that no check has read."""
        self._padded = padded
        self._inflater: zlib._Decompress | None = None
        self._is_gzip = self._in_padding = False

    @property
    def complete(self) -> bool:
        return self._inflater is None or self._inflater.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == _PIECE and not self.complete):
            if self._inflater is None or self._inflater.eof:
                # gzip(1) ignores what follows the last member, and tar pads it with zeros.
                self._in_padding |= self._padded and self._is_gzip and data[0] != 0x1F
                if self._in_padding:
                    return
                # Some servers send "deflate" without the zlib wrapper that it calls for.
                self._is_gzip = data[0] == 0x1F
                wrapped = self._is_gzip or data[0] & 0x8F == 8
                self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)
            try:
                piece = self._inflater.decompress(data, _PIECE)
            except zlib.error:
                raise _damaged() from None
            data = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            yield piece


class _Brotli:
    def __init__(self) -> None:
        import brotli

        self._failure = brotli.error
        self._decompressor = brotli.Decompressor()

    @property
    def complete(self) -> bool:
        return bool(self._decompressor.is_finished())

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or ((piece or not self._decompressor.can_accept_more_data()) and not self.complete):
            try:
                piece, data = self._decompressor.process(data, output_buffer_limit=_PIECE), b""
            except self._failure:
                raise _damaged() from None
            yield piece


class _Zstd:
    def __init__(self) -> None:
        import zstandard

        self._failure = zstandard.ZstdError
        self._factory = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._frame = self._factory.decompressobj()

    @property
    def complete(self) -> bool:
        return self._frame.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _ZSTD_INPUT):
            part = data[at : at + _ZSTD_INPUT]
            while part:
                if self._frame.eof:
                    self._frame = self._factory.decompressobj()
                try:
                    piece = self._frame.decompress(part)
                except self._failure:
                    raise MalformedError("its zstd body is damaged, or needs a window of over 8M") from None
                part = self._frame.unused_data if self._frame.eof else b""
                if piece:
                    yield piece


class _Bzip2:
    def __init__(self) -> None:
        import bz2

        self._factory = bz2.BZ2Decompressor
        self._stream = self._factory()

    @property
    def complete(self) -> bool:
        return self._stream.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (piece and not self.complete):
            if self._stream.eof:
                self._stream = self._factory()
            try:
                piece = self._stream.decompress(data, _PIECE)
            except OSError:
                raise _damaged() from None
            data = self._stream.unused_data if self._stream.eof else b""
            yield piece


_DECODERS: dict[bytes, type[_Zlib | _Brotli | _Zstd | _Bzip2]] = {
    b"gzip": _Zlib,
    b"x-gzip": _Zlib,
    b"deflate": _Zlib,
    b"br": _Brotli,
    b"zstd": _Zstd,
    b"bzip2": _Bzip2,
    b"x-bzip2": _Bzip2,
}
# Clients also take zlib's wrapper as gzip, and a zstd file may begin with a frame to skip.
_SIGNATURES = {
    b"gzip": rb"\x1f\x8b|[\x08\x18(8HXhx]",
    b"zstd": rb"\x28\xb5\x2f|[\x50-\x5f]\x2a\x4d",
    b"bzip2": rb"BZh",
}


def codings_of(headers: Headers) -> list[bytes]:
    """Outermost first. Other labels, such as aws-chunked or UTF-8, name nothing that a client would undo."""
    labels = (each.strip() for each in reversed(header(headers, b"content-encoding").lower().split(b",")))
    codings = [each.removeprefix(b"x-") for each in labels if each in _DECODERS]
    if len(codings) > _MAX_CODINGS:
        raise MalformedError(f"its body is compressed more than {_MAX_CODINGS} times")
    return codings


def may_be(coding: bytes, start: bytes) -> bool:
    """False for a body that only has the label."""
    if coding == b"gzip" and start[:1] != b"\x1f" and int.from_bytes(start[:2]) % 31:
        return False
    return bool(start) and re.match(_SIGNATURES.get(coding, b""), start) is not None


class Chain:
    """Undoes several codings in turn."""

    def __init__(self, codings: list[bytes]) -> None:
        self._stages = [_Zlib(padded=True) if each == b"gzip" else _DECODERS[each]() for each in codings]

    @property
    def complete(self) -> bool:
        return all(each.complete for each in self._stages)

    @property
    def lags(self) -> bool:
        """Whether input may be waiting for the rest of its block."""
        return any(isinstance(each, _Zstd | _Bzip2) and not each.complete for each in self._stages)

    def feed(self, data: bytes, stage: int = 0) -> Iterator[bytes]:
        if stage == len(self._stages) or not data:
            yield data
            return
        for piece in self._stages[stage].feed(data):
            yield from self.feed(piece, stage + 1)
            yield b""  # an inner stage may give nothing for a long time


# Commas and brackets, in strings too: counting those is fast, and no context window holds this many.
MAX_ELEMENTS = 1_000_000
_MAX_FIELDS = 1000
_MAX_PART_HEAD = 4096

# Codings without a signature are left out, since their bytes can also be valid JSON.
_PACKED_SIGNATURES = {b"gzip": b"\x1f\x8b", b"x-gzip": b"\x1f\x8b", b"zstd": b"\x28\xb5\x2f\xfd"}
_BOUNDARY = re.compile(r'(?i:multipart/form-data; *boundary=)("?)([\w\'()+./:=?-]{1,70})\1', re.ASCII)
_PART_HEADER = re.compile(
    rb'content-disposition: *form-data; *name="(?P<name>[\w.\[\]-]+)"(?P<file>; *filename="[^"\\\r\n]+")?'
    rb"|content-type: *[\w.+/-]+(?:; *charset=utf-8)?|content-length: *\d+"
    rb"|content-transfer-encoding: *(?:binary|8bit)",
    re.IGNORECASE,
)


def too_large(limit: int) -> MalformedError:
    return MalformedError(f"its body is over {show_size(limit)}, and cannot be checked", 413)


def decompressed(content: bytes, coding: bytes, limit: int) -> bytes:
    coding = coding.lower()
    if coding in (b"", b"identity"):
        return content
    if coding not in _PACKED_SIGNATURES or not content.startswith(_PACKED_SIGNATURES[coding]):
        raise MalformedError("its body is compressed, and not with gzip or zstd as it says")
    decompressor, plain = _DECODERS[coding](), bytearray()
    for piece in decompressor.feed(content):
        plain += piece
        if len(plain) > limit:
            raise too_large(limit)
    if not decompressor.complete:
        raise MalformedError("its compressed body is cut short")
    return bytes(plain)


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise MalformedError("it repeats a key or a name")
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


def json_object(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_ELEMENTS and sum(map(content.count, (b",", b"[", b"{"))) > MAX_ELEMENTS:
        raise MalformedError(f"its JSON has over {MAX_ELEMENTS:,} commas and brackets", 413)
    try:
        found = json.loads(content.decode(), object_pairs_hook=unique, parse_constant=_no_constant)
    except (ValueError, RecursionError):
        raise MalformedError("its body is not JSON in UTF-8, or is nested too deeply") from None
    if not isinstance(found, dict):
        raise MalformedError("its JSON is not an object")
    return found


def form_fields(text: str) -> list[tuple[str, str]]:
    """Of a query or a form. Some servers also split at a semicolon, so both readings are given."""
    try:
        return [
            field
            for reading in dict.fromkeys((text, text.replace(";", "&")))
            for field in parse_qsl(reading, keep_blank_values=True, max_num_fields=_MAX_FIELDS)
        ]
    except ValueError:
        raise MalformedError(f"it has over {_MAX_FIELDS} parameters") from None


def multipart_fields(content: bytes, content_type: str) -> Iterator[tuple[str, bytes, bool]]:
    """Each part's name and content, and whether it is a file."""
    if not (named := _BOUNDARY.fullmatch(content_type)):
        raise MalformedError("its multipart boundary cannot be read")
    mark = b"--" + named[2].encode()
    # Split wherever the mark is, since lenient parsers do not need a CRLF before it.
    first, *parts = content.split(mark, _MAX_FIELDS + 1)
    if first or not parts or parts.pop() not in (b"--", b"--\r\n"):
        raise MalformedError("its multipart body does not start and end at its boundary")
    for part in parts:
        end = part.find(b"\r\n\r\n", 2, _MAX_PART_HEAD)
        headers = [_PART_HEADER.fullmatch(line) for line in part[2 : max(end, 2)].split(b"\r\n")]
        names = [each for each in headers if each and each["name"]]
        framed = part.startswith(b"\r\n") and part.endswith(b"\r\n")
        if not framed or not all(headers) or len(names) != 1:
            raise MalformedError("a part of its multipart body has headers that cannot be read")
        yield names[0]["name"].decode(), part[end + 4 : -2], bool(names[0]["file"])
