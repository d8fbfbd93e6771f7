import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sbx.channel import frames, packets
from tests.support import hostile

KEYS = st.sampled_from(["host", "port", "status", "reason", "value", "message", "id", "exit", "cpu_seconds"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)
JSON = VALUES.map(lambda value: json.dumps(value).encode())
PAYLOADS = st.binary(max_size=12) | JSON
FRAMES = st.builds(frames.encode, st.integers(0, 7), st.integers(0, 5), PAYLOADS)
PACKETS = st.builds(packets.encode, st.integers(0, 13), PAYLOADS)


@settings(max_examples=60)
@given(st.lists(FRAMES | st.binary(max_size=9), max_size=8), st.integers(1, 30))
def test_no_frames_crash_the_host_or_make_it_hoard(sent, cut):
    hostile.feed_frames(b"".join(sent), cut)


@settings(max_examples=60)
@given(JSON | st.lists(PACKETS, max_size=4).map(b"".join))
def test_every_answer_is_checked_or_refused(said):
    hostile.answer_calls(said)


@given(
    JSON | st.fixed_dictionaries({"host": VALUES, "port": VALUES}).map(lambda each: json.dumps(each).encode())
)
def test_a_stream_is_a_name_and_a_port_or_nothing(header):
    hostile.open_stream(header)


@pytest.mark.parametrize(
    "header",
    [
        {"path": "/run/docker.sock"},
        {"op": "dial", "unix": "/run/docker.sock"},
        {"host": "/run/docker.sock"},
        {"host": ["a"], "port": 80},
        {"host": "example.test", "port": True},
        {"host": "example.test", "port": "/etc/passwd"},
        {"host": "example.test", "port": 65536},
    ],
)
def test_the_guest_cannot_ask_for_a_unix_socket_or_a_path(header):
    assert hostile.open_stream(json.dumps(header).encode()) == []
    assert hostile.open_stream(b'{"host":"example.test","port":80}') == [("example.test", 80)]
