"""GOAWAY is hidden from h2, wherever the input is split."""

import pytest

from sbx.http.http2 import GoawayFilter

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
