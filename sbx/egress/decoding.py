"""Decompresses a response in bounded pieces, so that the scrubber sees plain bytes.

The decoders of HTTP client libraries are not public API, and a small input must not fill the memory.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

from sbx.http.messages import MalformedError

_PIECE = 64 * 1024
# zstandard has no output limit, so limit its input: a block of 4 bytes or more yields at most 128 KiB.
_ZSTD_INPUT = 64
_ZSTD_WINDOW = 8 << 20


class Decompressor(Protocol):
    @property
    def complete(self) -> bool: ...

    def feed(self, data: bytes) -> Iterator[bytes]: ...


def _damaged() -> MalformedError:
    return MalformedError("its compressed body is damaged")


class _Zlib:
    def __init__(self) -> None:
        self._inflater: zlib._Decompress | None = None

    @property
    def complete(self) -> bool:
        return self._inflater is None or self._inflater.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == _PIECE and not self.complete):
            if self._inflater is None or self._inflater.eof:
                # Some servers send "deflate" without the zlib wrapper that it calls for.
                wrapped = data[0] == 0x1F or data[0] & 0x8F == 8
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
                    raise _damaged() from None
                part = self._frame.unused_data if self._frame.eof else b""
                if piece:
                    yield piece


_DECODERS: dict[bytes, Callable[[], Decompressor]] = {
    b"gzip": _Zlib,
    b"x-gzip": _Zlib,
    b"deflate": _Zlib,
    b"br": _Brotli,
    b"zstd": _Zstd,
}


def decompressor_for(coding: bytes) -> Decompressor:
    if coding not in _DECODERS:
        raise MalformedError("its content coding is unknown, so it cannot be checked for secrets")
    return _DECODERS[coding]()
