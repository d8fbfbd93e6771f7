"""Reads git's requests over HTTP: the ref updates of a push, a fetch, and an LFS batch. No I/O.

A rule that is meant for reading allows the last two, so each may hold only what its protocol has a use for.
See gitprotocol-pack(5) and gitprotocol-v2(5).
"""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sbx.base.values import show_size
from sbx.http.messages import MalformedError
from sbx.http.urlpaths import read_path
from sbx.policy.decision import RefUpdate, Request
from sbx.proxy import decoding

MAX_COMMANDS_SIZE = 1 << 20
RESULT_TYPE = b"application/x-git-receive-pack-result"

_FLUSH = b"0000"
_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_COMMAND = re.compile(rb"(%b) (%b) ([^\0\n]{1,4096})" % (_ID, _ID))
_SHALLOW = re.compile(rb"shallow %b" % _ID)
_CERTIFICATE_FIELD = re.compile(rb"(?:certificate version|pusher|pushee|nonce|push-option) [^\0\n]*\n")
_SIGNATURE_LINE = re.compile(rb"(?:-----(?:BEGIN|END) [A-Z ]+-----|[A-Za-z]+: [^\0\n]*|[A-Za-z0-9+/=]*)\n")


class Push:
    """A strict parser: it rejects any line that a server might interpret differently."""

    def __init__(self) -> None:
        self.seen = bytearray()
        self.updates: list[RefUpdate] = []
        self._capabilities: list[bytes] = []
        self._at = 0
        self._part = "commands"  # in a signed push: "fields", "signed", "signature", then "end"

    def feed(self, data: bytes) -> bool:
        """Returns whether the list of updates is complete."""
        self.seen += data
        while len(prefix := bytes(self.seen[self._at : self._at + 4])) == 4:
            if prefix == _FLUSH and self._part in ("commands", "end"):
                return True
            length = int(prefix, 16) if _LENGTH.fullmatch(prefix) else 0
            if length <= 4:
                raise MalformedError("it is not a git push: a pkt-line has no valid length")
            if self._at + length > MAX_COMMANDS_SIZE:
                raise MalformedError("a git push lists over 1 MiB of refs", 413)
            if len(self.seen) < self._at + length:
                break
            self._line(bytes(self.seen[self._at + 4 : self._at + length]))
            self._at += length
        return False

    def _line(self, line: bytes) -> None:
        if self._part != "commands":
            return self._certificate_line(line)
        text, _, capabilities = line.removesuffix(b"\n").partition(b"\0")
        self._capabilities += capabilities.split()
        if text == b"push-cert" and not self.updates:
            self._part = "fields"
        elif not _SHALLOW.fullmatch(text):
            self._command(text)
        return None

    def _certificate_line(self, line: bytes) -> None:
        part = self._part
        if part == "fields" and line == b"\n":
            self._part = "signed"
        elif part == "signed" and line.startswith(b"-----BEGIN ") and _SIGNATURE_LINE.fullmatch(line):
            self._part = "signature"
        elif part == "signed" and line.endswith(b"\n"):
            self._command(line[:-1])
        elif part == "signature" and line == b"push-cert-end\n":
            self._part = "end"
        elif not (
            (part == "fields" and _CERTIFICATE_FIELD.fullmatch(line))
            or (part == "signature" and _SIGNATURE_LINE.fullmatch(line))
        ):
            raise MalformedError("the certificate of a signed git push has an unexpected line")

    def _command(self, text: bytes) -> None:
        if not (match := _COMMAND.fullmatch(text)):
            raise MalformedError("it is not a git push: a line is not a ref update")
        try:
            self.updates.append(RefUpdate(match[3].decode(), match[1].decode(), match[2].decode()))
        except UnicodeDecodeError:
            raise MalformedError("the name of a git ref is not UTF-8") from None

    def refusal(self, refused: Collection[str], explanation: str) -> bytes | None:
        """A report that fails every update, or None if the client asked for no report."""
        asked = set(self._capabilities)
        if not self.updates or not asked & {b"report-status", b"report-status-v2"}:
            return None
        report = _packet(b"unpack ok\n")
        for update in self.updates:
            own_fault = update.name in refused or not refused
            why = "not allowed by sbx" if own_fault else "another ref of this push is not allowed"
            report += _packet(f"ng {update.name} {why}\n".encode())
        report += _FLUSH
        if not asked & {b"side-band-64k", b"side-band"}:
            return report
        return _band(2, explanation.encode()) + _band(1, report) + _FLUSH


def _packet(payload: bytes) -> bytes:
    return b"%04x%b" % (len(payload) + 4, payload)


def _band(number: int, data: bytes) -> bytes:
    most = 995  # what the smaller side-band can carry
    return b"".join(_packet(bytes([number]) + data[at : at + most]) for at in range(0, len(data), most))


# git's own server takes 10 MiB, which is some 200,000 object ids.
MAX_FETCH = 16 << 20
MAX_REF_NAMES = 256 << 10
MAX_OPTIONS = 8 << 10
MAX_LFS_BATCH = 256 << 10

_NAME = rb"[^\x00-\x20\x7f]{0,1024}"
_PACKET_LENGTH = re.compile(rb"[0-9a-f]{4}")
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
        length = int(head, 16) if _PACKET_LENGTH.fullmatch(head) else 0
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
        msgspec.convert(decoding.json_object(content), _LfsBatch)
    except (msgspec.ValidationError, UnicodeError):
        raise MalformedError("it is not an LFS batch request, or holds more than one needs") from None


class Download(NamedTuple):
    limit: int
    check: Callable[[bytes], None]

    def read(self, content: bytes, coding: bytes) -> bytes:
        """The body to send, uncompressed, since gzip has room for any data beside its content."""
        plain = decoding.decompressed(content, coding, self.limit)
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
