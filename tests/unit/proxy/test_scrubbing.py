"""Scrubbing inside each framing, under any split."""

import gzip
import zlib

import brotli
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from sbx.http.messages import Body, HttpResponse, MalformedError
from sbx.proxy.scrubbing import ResponseScrubber, WebSocketScrubber
from sbx.secrets.scrub import Scrubber

KEY = b"sk-0123456789abcdef"
SCRUBBER = Scrubber([KEY.decode()])
PACKERS = {
    b"gzip": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    b"deflate": lambda data: zlib.compress(data, wbits=-15),
    b"br": lambda data: brotli.compress(data, quality=1),
    b"zstd": lambda data: zstandard.compress(data[:9]) + zstandard.compress(data[9:]),
}

texts = st.lists(st.sampled_from([KEY, KEY[:7], b"s", b"\n", b"x" * 130]), max_size=5).map(b"".join)
sizes = st.integers(1, 60)


def masked(data):
    return data.replace(KEY, b"*" * len(KEY))


def split(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def through(header, parts):
    scrubber = ResponseScrubber(SCRUBBER, HttpResponse(200, b"OK", [header], None, Body()))
    for part in [*parts, None]:
        yield from (piece for piece, _ in scrubber.feed(part or b"", part is None))


@given(st.sampled_from(list(PACKERS)), texts, sizes)
def test_a_compressed_body(coding, text, size):
    assert b"".join(through((b"content-encoding", coding), split(PACKERS[coding](text), size))) == masked(
        text
    )


@pytest.mark.parametrize("coding", PACKERS)
def test_a_bomb_comes_in_bounded_pieces_and_a_cut_body_is_an_error(coding):
    packed, header = PACKERS[coding](bytes(8 << 20)), (b"content-encoding", coding)
    lengths = [len(piece) for piece in through(header, [packed])]
    assert sum(lengths) == 8 << 20 and max(lengths) <= 2 << 20
    with pytest.raises(MalformedError):
        list(through(header, [PACKERS[coding](KEY * 9)[:-3]]))


@given(st.lists(texts, max_size=3), sizes)
def test_grpc_messages(messages, size):
    data = b"".join(b"\0" + len(each).to_bytes(4) + each for each in messages)
    assert b"".join(through((b"content-type", b"application/grpc"), split(data, size))) == masked(data)


@given(st.lists(texts, max_size=3), st.integers(1, 200), sizes)
def test_websocket_messages_across_fragments_and_pings(messages, fragment, size):
    def wire(mask):
        for message in messages:
            for number, part in enumerate(split(mask(message), fragment) or [b""]):
                yield Frame(Opcode.CONT if number else Opcode.BINARY, part, fin=False)
                yield Frame(Opcode.PING, mask(KEY))
            yield Frame(Opcode.CONT, b"")

    sent, due = (b"".join(each.serialize(mask=False) for each in wire(mask)) for mask in (bytes, masked))
    assert b"".join(map(WebSocketScrubber(SCRUBBER).feed, split(sent, size))) == due


def test_what_cannot_be_read_is_not_passed_on():
    with pytest.raises(MalformedError):
        WebSocketScrubber(SCRUBBER).feed(b"\xc1\x01x")
    with pytest.raises(MalformedError):
        list(through((b"content-type", b"application/grpc+proto"), [b"\1\0\0\0\1x"]))
