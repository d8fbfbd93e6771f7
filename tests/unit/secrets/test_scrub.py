import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.secrets.scrub import Scrubber

KEY = 'sk-test-0123456789/abcdef+GHIJKL"mnopqrstuv'


def through(scrubber, pieces):
    stream = scrubber.stream()
    return b"".join(map(stream.feed, pieces)) + stream.finish()


def test_every_split_into_three_hides_the_secret():
    scrubber, data = Scrubber([KEY]), f"<{KEY}>".encode()
    for first in range(len(data)):
        for second in range(first, len(data)):
            pieces = data[:first], data[first:second], data[second:]
            assert through(scrubber, pieces) == b"<" + b"*" * len(KEY) + b">"


@given(
    st.lists(st.text("ab", min_size=1, max_size=26), min_size=1, max_size=3),
    st.lists(st.text("ab\n", max_size=12) | st.integers(0, 2), max_size=8),
    st.integers(1, 9),
)
def test_a_stream_gives_what_the_whole_would(values, parts, size):
    """Two letters make secrets overlap each other and themselves."""
    data = "".join(values[part % len(values)] if isinstance(part, int) else part for part in parts).encode()
    scrubber = Scrubber(values)
    out = through(scrubber, [data[at : at + size] for at in range(0, len(data), size)])
    assert out == scrubber.scrub(data)
    assert len(out) == len(data)
    assert not any(value.encode() in out for value in values)


@pytest.mark.parametrize("user", ["", "a", "ab", "x-access-token"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_base64_is_masked_at_every_alignment(user, encode):
    out = Scrubber([KEY]).scrub(encode(f"{user}:{KEY}".encode()))
    assert out.count(b"*") >= len(KEY) * 4 // 3 - 1


@pytest.mark.parametrize(
    "text", [quote(KEY, safe=""), json.dumps(KEY)[1:-1], json.dumps(KEY)[1:-1].replace("/", "\\/"), KEY[:24]]
)
def test_escaped_and_shortened_forms_are_masked(text):
    assert Scrubber([KEY]).scrub_text(f"bad key {text}...") == f"bad key {'*' * len(text)}..."


def test_an_event_is_not_delayed_and_a_possible_start_is():
    stream = Scrubber([KEY]).stream()
    assert stream.feed(b"data: sk-test\n\n") == b"data: sk-test\n\n"
    assert stream.feed(b"data: sk-test") == b"data: "
    assert stream.finish() == b"sk-test"
