"""Reads a whole request body as JSON, a form or multipart. No I/O.

The body goes on to a server with a parser of its own, so whatever two parsers could read differently is
refused, with a MalformedError.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import parse_qsl

from sbx.config.units import show_size
from sbx.egress.decoding import decompressor_for
from sbx.http.messages import MalformedError

# Commas and brackets, in strings too: counting those is fast, and no context window holds this many.
MAX_ELEMENTS = 1_000_000
_MAX_FIELDS = 1000
_MAX_PART_HEAD = 4096

# Codings without a signature are left out, since their bytes can also be valid JSON.
_SIGNATURES = {b"gzip": b"\x1f\x8b", b"x-gzip": b"\x1f\x8b", b"zstd": b"\x28\xb5\x2f\xfd"}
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
    if coding not in _SIGNATURES or not content.startswith(_SIGNATURES[coding]):
        raise MalformedError("its body is compressed, and not with gzip or zstd as it says")
    decompressor, plain = decompressor_for(coding), bytearray()
    for piece in decompressor.feed(content):
        plain += piece
        if len(plain) > limit:
            raise too_large(limit)
    if not decompressor.complete:
        raise MalformedError("its compressed body is cut short")
    return bytes(plain)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise MalformedError("its JSON repeats a key")
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


def json_object(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_ELEMENTS and sum(map(content.count, (b",", b"[", b"{"))) > MAX_ELEMENTS:
        raise MalformedError(f"its JSON has over {MAX_ELEMENTS:,} commas and brackets", 413)
    try:
        found = json.loads(content.decode(), object_pairs_hook=_unique, parse_constant=_no_constant)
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
