"""The POSTs that a download needs: a git fetch, an LFS batch and npm's audit. No I/O.

A rule that is meant for reading allows these, so each may hold only what its protocol has a use for.
See gitprotocol-pack(5) and gitprotocol-v2(5).
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sbx.config.units import show_size
from sbx.egress import payloads
from sbx.http.messages import MalformedError
from sbx.policy.decision import Request
from sbx.policy.urlpaths import read_path

# Names of refs, capabilities and filters. The headers of a GET can hold as much.
MAX_FREE_TEXT = 64 * 1024

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_NAME = rb"[^\x00-\x20\x7f]{1,1024}"
_LENGTH = re.compile(rb"[0-9a-f]{4}")
# Most of a large request is such lines, which are matched in one go.
_OBJECT_LINES = re.compile(
    rb"(?:(?:0032(?:want|have)|0035shallow) [0-9a-f]{40}\n"
    rb"|(?:004a(?:want|have)|004dshallow) [0-9a-f]{64}\n)*+"
)
_OBJECT_LINE = re.compile(rb"(?:want|have|shallow) %b" % _ID)
_OTHER_LINE = re.compile(
    b"|".join(
        [
            rb"want %b(?: [!-~]{0,256})+" % _ID,  # before version 2, the first one lists the capabilities
            rb"command=(?:ls-refs|fetch|object-info|bundle-uri)",
            rb"(?:agent|session-id|object-format|server-option|promisor-remote)=[ -~]{0,1024}",
            rb"(?:ref-prefix|want-ref|deepen-not|filter|packfile-uris) (?:%b)?" % _NAME,
            rb"(?:deepen|deepen-since) [0-9]{1,20}",
            rb"oid %b" % _ID,
            rb"done|thin-pack|no-progress|include-tag|ofs-delta|deepen-relative|sideband-all|wait-for-done",
            rb"peel|symrefs|unborn|size",
        ]
    )
)
_FLUSH, _DELIMITER = 0, 1


def _check_fetch(content: bytes) -> None:
    at = free_text = 0
    while (run := _OBJECT_LINES.match(content, at)) and (at := run.end()) < len(content):
        length = int(content[at : at + 4], 16) if _LENGTH.match(content, at) else -1
        if length in (_FLUSH, _DELIMITER):
            length = 4
        elif length <= 4 or at + length > len(content):
            raise MalformedError("it is not a git fetch: a pkt-line has no valid length")
        elif _OBJECT_LINE.fullmatch(line := content[at + 4 : at + length].removesuffix(b"\n")):
            free_text -= length
        elif not _OTHER_LINE.fullmatch(line):
            raise MalformedError("it is not a git fetch: it has a line that a fetch does not need")
        at, free_text = at + length, free_text + length
        if free_text > MAX_FREE_TEXT:
            raise MalformedError(f"a git fetch has over {show_size(MAX_FREE_TEXT)} of names and options", 413)


_Word = Annotated[str, Meta(pattern=r"\A[\w.-]{0,64}\Z")]


class _LfsObject(msgspec.Struct, forbid_unknown_fields=True):
    oid: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0, le=1 << 50)]


class _LfsRef(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=1024)] = ""


class _LfsBatch(msgspec.Struct, forbid_unknown_fields=True):
    # Either only asks for URLs. The upload itself is a PUT, which needs its own rule.
    operation: Literal["download", "upload"]
    objects: list[_LfsObject]
    transfers: Annotated[list[_Word], Meta(max_length=16)] | None = None
    ref: _LfsRef | None = None
    hash_algo: _Word = ""


_Package = Annotated[str, Meta(pattern=r"\A[!-~]{1,214}\Z")]
_Version = Annotated[str, Meta(pattern=r"\A[!-~]{0,256}\Z")]


def _json_check(shape: Any, what: str) -> Callable[[bytes], None]:
    def check(content: bytes) -> None:
        try:
            msgspec.convert(payloads.json_object(content), shape)
        except (msgspec.ValidationError, UnicodeError):
            raise MalformedError(f"it is not {what}, or holds more than one needs") from None

    return check


class Download(NamedTuple):
    limit: int
    check: Callable[[bytes], None]

    def read(self, content: bytes, coding: bytes) -> bytes:
        """The body to send, uncompressed, since gzip has room for any data beside its content."""
        plain = payloads.decompressed(content, coding, self.limit)
        self.check(plain)
        return plain


_BY_ENDING = {
    "/git-upload-pack": Download(16 << 20, _check_fetch),
    "/info/lfs/objects/batch": Download(256 << 10, _json_check(_LfsBatch, "an LFS batch request")),
    "/security/advisories/bulk": Download(1 << 20, _json_check(dict[_Package, list[_Version]], "an audit")),
    # This one is a lock file, whose fields differ between clients.
    "/security/audits/quick": Download(4 << 20, _json_check(dict, "an audit")),
}


def download_of(request: Request) -> Download | None:
    if request.method != "POST":
        return None
    readings = [each.casefold().rstrip("/") for each in read_path(request.path) or [request.path]]
    return next((found for end, found in _BY_ENDING.items() for path in readings if path.endswith(end)), None)
