"""The POSTs that a download needs: a git fetch and an LFS batch. No I/O.

A rule that is meant for reading allows these, so each may hold only what its protocol has a use for.
See gitprotocol-pack(5) and gitprotocol-v2(5).
"""

import re
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sbx.config.units import show_size
from sbx.egress import payloads
from sbx.http.messages import MalformedError
from sbx.policy.decision import Request
from sbx.policy.urlpaths import read_path

# git's own server takes 10 MiB, which is some 200,000 object ids.
MAX_FETCH = 16 << 20
MAX_REF_NAMES = 256 << 10
MAX_OPTIONS = 8 << 10
MAX_LFS_BATCH = 256 << 10

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_NAME = rb"[^\x00-\x20\x7f]{0,1024}"
_LENGTH = re.compile(rb"[0-9a-f]{4}")
_FLUSH_OR_DELIMITER = (b"0000", b"0001")
# Most of a large request is such lines, which are matched many at a time. A possessive repeat would do all at
# once, but early releases of Python 3.11 end one in the middle of a line.
_OBJECT_LINES = re.compile(
    rb"(?:(?:0032(?:want|have)|0035shallow) [0-9a-f]{40}\n"
    rb"|(?:004a(?:want|have)|004dshallow) [0-9a-f]{64}\n){1,1000}"
)
_OBJECT_LINE = re.compile(rb"(?:want|have|shallow|oid) %b" % _ID)
_REF_LINE = re.compile(rb"(?:ref-prefix|want-ref|deepen-not) %b" % _NAME)
_OPTION_LINE = re.compile(
    b"|".join(
        [
            rb"want %b(?: [!-~]{0,256})+" % _ID,  # before version 2, the first one lists the capabilities
            rb"command=(?:ls-refs|fetch|object-info|bundle-uri)",
            rb"(?:agent|session-id|object-format|server-option|promisor-remote)=[ -~]{0,1024}",
            rb"(?:filter|packfile-uris) %b" % _NAME,
            rb"(?:deepen|deepen-since) [0-9]{1,20}",
            rb"done|thin-pack|no-progress|include-tag|ofs-delta|deepen-relative|sideband-all|wait-for-done",
            rb"peel|symrefs|unborn|size",
        ]
    )
)


def _check_fetch(content: bytes) -> None:
    at = ref_names = options = 0
    while at < len(content):
        if run := _OBJECT_LINES.match(content, at):
            at = run.end()
            continue
        head = content[at : at + 4]
        length = int(head, 16) if _LENGTH.fullmatch(head) else 0
        line = content[at + 4 : at + length].removesuffix(b"\n")
        if head in _FLUSH_OR_DELIMITER:
            length = 4
            options += length
        elif length <= 4 or at + length > len(content):
            raise MalformedError("it is not a git fetch: a pkt-line has no valid length")
        elif _REF_LINE.fullmatch(line):
            ref_names += length
        elif _OPTION_LINE.fullmatch(line):
            options += length
        elif not _OBJECT_LINE.fullmatch(line):
            raise MalformedError("it is not a git fetch: it has a line that a fetch does not need")
        if ref_names > MAX_REF_NAMES:
            raise MalformedError(f"a git fetch has over {show_size(MAX_REF_NAMES)} of ref names", 413)
        if options > MAX_OPTIONS:
            raise MalformedError(f"a git fetch has over {show_size(MAX_OPTIONS)} of options", 413)
        at += length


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


def _check_lfs_batch(content: bytes) -> None:
    try:
        msgspec.convert(payloads.json_object(content), _LfsBatch)
    except (msgspec.ValidationError, UnicodeError):
        raise MalformedError("it is not an LFS batch request, or holds more than one needs") from None


class Download(NamedTuple):
    limit: int
    check: Callable[[bytes], None]

    def read(self, content: bytes, coding: bytes) -> bytes:
        """The body to send, uncompressed, since gzip has room for any data beside its content."""
        plain = payloads.decompressed(content, coding, self.limit)
        self.check(plain)
        return plain


_BY_ENDING = {
    "/git-upload-pack": Download(MAX_FETCH, _check_fetch),
    "/info/lfs/objects/batch": Download(MAX_LFS_BATCH, _check_lfs_batch),
}


def download_of(request: Request) -> Download | None:
    if request.method != "POST":
        return None
    readings = [each.casefold().rstrip("/") for each in read_path(request.path) or [request.path]]
    return next((found for end, found in _BY_ENDING.items() for path in readings if path.endswith(end)), None)
