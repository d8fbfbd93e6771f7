"""GOAWAY is hidden from h2, wherever the input is split."""

import asyncio

import pytest

from sbx.http.http2 import GoawayFilter, Http2Connection
from sbx.http.messages import BufferBudget, MalformedError

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def frames(*types):
    return b"".join(b"\0\0\x08" + bytes([kind]) + bytes(5) + b"\x07" * 8 for kind in types)


@pytest.mark.parametrize("preface", [b"", PREFACE])
def test_only_the_type_of_a_frame_changes(preface):
    data = preface + frames(0, 7, 0xF7, 6, 7)
    for size in range(1, len(data) + 1):
        feed = GoawayFilter(len(preface)).feed
        output = b"".join(feed(data[at : at + size]) for at in range(0, len(data), size))
        assert output == preface + frames(0, 0xF7, 0xF8, 6, 0xF7)


class EndedPipe:
    async def read(self, limit):
        return b""

    async def write(self, data):
        pass


def last_streams(data):
    """What a client learns from the GOAWAY frames in `data`."""
    connection, seen = Http2Connection(EndedPipe(), BufferBudget(), client_side=True, max_head=1024), []
    connection.on_goaway = seen.append
    asyncio.run(connection.run(data))
    return seen


def test_only_a_real_goaway_is_reported():
    assert last_streams(frames(0xF7, 7)) == [0x07070707]


@pytest.mark.parametrize(
    "frame",
    [b"\0\0\x04\x07" + bytes(9), b"\0\0\x08\x07\0\0\0\0\x01" + bytes(8)],
    ids=["short", "on a stream"],
)
def test_an_invalid_goaway_is_a_protocol_error(frame):
    with pytest.raises(MalformedError):
        last_streams(frame)
