"""Reads a chunked response as curl does. llhttp always refuses odd extensions, trailers and line ends."""

import re
from collections.abc import Iterator

from sbx.http import repair
from sbx.http.limits import MAX_RESPONSE_HEAD
from sbx.http.messages import HOP_BY_HOP, Headers, MalformedError, without

_SIZE = re.compile(rb"[ \t]*([0-9A-Fa-f]{1,16})[ \t]*(?:;.*)?\r*")


class ChunkReader:
    def __init__(self) -> None:
        self.trailers: Headers | None = None  # set at the end
        self.has_excess = False
        self._left = 0  # of the current chunk
        self._after_data = False
        self._line = b""
        self._trailer_lines: bytearray | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data) and self.trailers is None:
            if self._left:
                piece = data[at : at + self._left]
                at, self._left = at + len(piece), self._left - len(piece)
                yield piece
                continue
            end = data.find(b"\n", at)
            self._line += data[at:] if end < 0 else data[at:end]
            if len(self._line) + len(self._trailer_lines or b"") > MAX_RESPONSE_HEAD:
                raise MalformedError("its trailers, or the line before a chunk, are too long")
            if end < 0:
                return
            line, self._line, at = self._line, b"", end + 1
            self._take(line)
        self.has_excess |= at < len(data)

    def _take(self, line: bytes) -> None:
        is_blank = not line.strip(b"\r")
        if self._trailer_lines is not None:
            self._trailer_lines += line + b"\n"
            if is_blank:
                fields = [
                    (name.lower(), value) for name, value in repair.fields_in(bytes(self._trailer_lines))
                ]
                self.trailers = repair.repaired_fields(without(fields, b"content-length", *HOP_BY_HOP))
        elif self._after_data and is_blank:
            self._after_data = False
        elif not self._after_data and (size := _SIZE.fullmatch(line)):
            self._left, self._after_data = int(size[1], 16), True
            self._trailer_lines = None if self._left else bytearray()
        else:
            raise MalformedError("a chunk of its body is not as long as it says")
