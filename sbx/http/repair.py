"""Rewrites what curl and browsers accept from a server, and a strict parser does not, into one clean form.

Only responses are repaired. A request that two parsers could read differently is refused.
"""

import re

from sbx.http.messages import CONTROL, Headers, MalformedError, header, without

_NAME = rb"[\w!#$%&'*+.^`|~-]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_FRAMING = rb"(?i:content-length|transfer-encoding):"
_OTHERS = rb"(?:(?!%b)%b:%b\r\n)*" % (_FRAMING, _NAME, _TEXT)
_CLEAN = re.compile(
    rb"HTTP/1\.[01] \d{3} %b\r\n%b(?:(?i:content-length: \d++|transfer-encoding: chunked)\r\n%b)?\r\n"
    % (_TEXT, _OTHERS, _OTHERS)
)
_FIELD = re.compile(rb"(?m)^(%b)[ \t]*:(.*)" % _NAME)
_STATUS = re.compile(rb"(?i:HTTP)/([12](?:\.[01])?)[ \t]+(\d{3})(?!\d)[ \t]*(.*)")


def is_clean(head: bytes) -> bool:
    return _CLEAN.fullmatch(head) is not None


def repaired_head(head: bytes) -> bytes:
    first, _, rest = head.partition(b"\n")
    if not (status := _STATUS.fullmatch(CONTROL.sub(b" ", first).strip())):
        raise MalformedError("its answer is not HTTP")
    fields = fields_in(rest)
    spelling = {name.lower(): name for name, _ in fields}
    headers = [(name.lower(), value) for name, value in fields]
    codings = _items(header(headers, b"transfer-encoding").lower()) - {b"identity"}
    headers = without(headers, b"transfer-encoding")
    if codings:
        headers = [*without(headers, b"content-length"), (b"transfer-encoding", b", ".join(sorted(codings)))]
    lines = [b"%b: %b\r\n" % (spelling[name], value) for name, value in repaired_fields(headers)]
    return b"HTTP/1.%d %b %b\r\n%b\r\n" % (status[1] != b"1.0", status[2], status[3], b"".join(lines))


def fields_in(lines: bytes) -> Headers:
    """Lines that are not headers are dropped, as browsers drop them."""
    return _FIELD.findall(re.sub(rb"\r?\n[ \t]+", b" ", lines))


def repaired_fields(headers: Headers) -> Headers:
    headers = [(name, CONTROL.sub(b" ", value).strip()) for name, value in headers]
    lengths = {each.lstrip(b"+0") or b"0" for each in _items(header(headers, b"content-length"))}
    if len(lengths) > 1:
        raise MalformedError("its answer states several different lengths")
    return [*without(headers, b"content-length"), *((b"content-length", each) for each in lengths)]


def _items(value: bytes) -> set[bytes]:
    return {each.strip() for each in value.split(b",")} - {b""}
