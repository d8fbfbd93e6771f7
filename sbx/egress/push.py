"""Parses the ref updates of a git push over HTTP, and builds the report that rejects one. No I/O.

See gitprotocol-pack(5), "Reference Update Request and Packfile Transfer" and "Report Status".
"""

import re
from collections.abc import Collection

from sbx.http.messages import MalformedError
from sbx.policy.decision import RefUpdate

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
