import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.channel import frames, packets
from sbx.channel.frames import FrameDecoder, ProtocolError

FRAMES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 2**32 - 1), st.binary(max_size=40)))


def decode(decoder, data, cut):
    return [frame for at in range(0, len(data), cut) for frame in decoder.feed(data[at : at + cut])]


@given(FRAMES, st.integers(1, 50))
def test_frames_come_out_as_they_went_in_however_they_are_cut(sent, cut):
    assert decode(FrameDecoder(), b"".join(frames.encode(*frame) for frame in sent), cut) == sent


@given(st.binary(max_size=100), FRAMES, st.integers(1, 50))
def test_what_comes_before_the_marker_is_skipped(junk, sent, cut):
    marker = b"\0the-marker-0123456789"
    data = junk + marker[:-1] + marker + b"".join(frames.encode(*frame) for frame in sent)
    assert decode(FrameDecoder(marker), data, cut) == sent


def test_a_lying_length_is_refused_before_its_bytes_arrive():
    with pytest.raises(ProtocolError):
        list(FrameDecoder().feed(frames.HEADER.pack(frames.DATA, 1, frames.MAX_PAYLOAD + 1)))
    with pytest.raises(ProtocolError):
        packets.parse_header(packets.HEADER.pack(packets.STDOUT, packets.MAX_LENGTH + 1))


@pytest.mark.parametrize("payload", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"a":' + b"9" * 5000 + b"}"])
def test_a_message_must_be_a_json_object(payload):
    with pytest.raises(ProtocolError):
        frames.parse(payload)
