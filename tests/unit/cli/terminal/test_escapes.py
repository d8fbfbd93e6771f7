import re
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.cli.screen import MAX_STRING, EscapeFilter
from sbx.config.settings import TerminalSettings

COPY = b"\x1b]52;c;aGk=\x07"
PASTE = b"\x1b]52;c;?\x07"
TMUX = b"\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\"
DOWNLOAD = b"\x1b]1337;File=name=YQ==:aGk=\x07"
PICTURES = [
    b"\x1bPq#0~~\x1b\\",
    b"\x1b_Ga=T,f=100,t=d;aGk=\x1b\\",
    b"\x1b]1337;File=size=2;inline=1:aGk=\x07",
]


def shown(data, replay=False, **settings):
    return EscapeFilter(TerminalSettings(**settings)).feed(data, replay)


@pytest.mark.parametrize(
    "data",
    [
        "plain \u276d text\r\n\t\b\x07 \U0001f600".encode(),
        b"\x1b[1;38;2;1;2;3m\x1b[4:3m\x1b[2J\x1b[10;20H\x1b[2;20r\x1b7\x1b8\x1bM\x1b(0\x1b(B\x1b[5 q",
        b"\x1b[?1049h\x1b[?1000;1006h\x1b[?2004h\x1b[?25l\x1b[?2026h\x1b[>1u\x1b[<u\x1b[>4;2m",
        b"\x1b[c\x1b[6n\x1b[?u\x1b[>q\x1b[?2026$p\x1b]11;?\x07\x1b[18t",
        b"\x1b]0;a title\x07\x1b]8;id=1;https://example.test/a?b\x1b\\link\x1b]8;;\x1b\\",
    ],
)
def test_what_draws_passes_unchanged(data):
    assert shown(data) == data


@pytest.mark.parametrize(
    "data",
    [
        COPY,
        PASTE,
        DOWNLOAD,
        *PICTURES,
        b"\x1b]052;c;aGk=\x07",
        b"\x1b]5113;ac=send\x1b\\",
        b"\x1b]5522;type=read\x1b\\",
        b'\x1bP@kitty-cmd{"cmd":"ls"}\x1b\\',
        b"\x1bP1000p\x1b\\",
        b"\x1bP$q;touch x\x1b\\",
        b"\x1b]7;file://host/etc\x07",
        b"\x1b]8;;file:///bin/sh\x07",
        b"\x1b]9;done\x07",
        b"\x1b]50;?\x07",
        b"\x1b]0;a\xc2\x9c\xc2\x9d52;c;aGk=\x07",
        b"\x1bkname\x1b\\",
        b"\x1b[21t",
        b"\x1b[8;1;1t",
        b"\x1b[5i",
        b"\x1b[1;1;1;1;1;1*y",
        b"\x1b[?9001h",
        b"\x1b[12l",
        b"\x1b%@",
        b"\x1b G",
        b"\x1bZ",
        b"\x05",
        b"\x18",
    ],
)
def test_what_reaches_past_the_screen_is_dropped(data):
    assert shown(b"a" + data + b"b") == b"ab"


@pytest.mark.parametrize(
    "data",
    [TMUX, b"\x9d52;c;aGk=\x9c", b"\xc2\x9d52;c;aGk=\xc2\x9c", b"\x1b\x1b[5i]52;c;aGk=", b"\x1b\0]52;c;aGk="],
)
def test_disguised_sequences_are_at_most_text(data):
    assert not re.search("[\x1b\x80-\x9f]", shown(data).decode())


def test_each_setting_allows_only_its_own():
    assert shown(COPY + PASTE + DOWNLOAD, clipboard="write") == COPY
    assert shown(COPY + PASTE, clipboard="read-write") == COPY + PASTE
    from_host = (
        b"\x1b_Ga=T,t=f;L2V0Yw==\x1b\\\x1b_Gt=d,t=t;L2V0Yw==\x1b\\\x1b]1337;File=inline=1;inline=0:aGk=\x07"
    )
    assert shown(b"".join(PICTURES) + DOWNLOAD + from_host, images=True) == b"".join(PICTURES)
    assert shown(b'\x1b]9;done\x07\x1b]9;7;"calc"\x07', notifications=True) == b"\x1b]9;done\x07"
    assert shown(b"\x1b]2;t\x07\x1b]8;;https://a.test\x07a", title=False, links=False) == b"a"
    assert shown(TMUX + DOWNLOAD + b"**\x18B00", passthrough=True) == TMUX + DOWNLOAD + b"**\x18B00"


def test_a_replay_draws_but_does_not_ask_ring_or_copy():
    data = b"\x1b[?2004h\x1b[31ma\x07\x1b[6n\x1b[c\x1b]11;?\x07" + COPY + DOWNLOAD
    assert shown(data, replay=True, clipboard="write", passthrough=True) == b"\x1b[?2004h\x1b[31ma"


def test_an_endless_string_is_neither_kept_nor_shown():
    screen = EscapeFilter(TerminalSettings(clipboard="write"))
    assert screen.feed(b"\x1b]52;c;") == b""
    tracemalloc.start()
    try:
        assert not any(screen.feed(b"A" * (1 << 20)) for _ in range(8))
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < MAX_STRING + (1 << 20)
    assert screen.feed(b"\x07after") == b"after"


def test_a_number_of_any_length_is_no_error():
    assert shown(b"\x1b[?" + b"1" * 120 + b"h\x1b[<" + b"9" * 120 + b"u", passthrough=True).endswith(b"h")


SCRAPS = [
    b"\x1b",
    b"[",
    b"]",
    b"P",
    b"\\",
    b"\x07",
    b"52;c;",
    b"0;",
    b"?",
    b"1049",
    b"h",
    b"m",
    b"t",
    b"21",
    b" ",
]
SCRAPS += [b"\xc2", b"\x9d", b"\xe2\x9d", b"\x18", b"\n", b"a", b"1" * 127, b"\x1b]", b"\x1b[", COPY, TMUX]
streams = st.lists(st.sampled_from(SCRAPS), max_size=30).map(b"".join)


@given(streams, st.booleans())
def test_the_result_does_not_depend_on_the_split(data, passthrough):
    whole = shown(data, passthrough=passthrough)
    for cuts in (range(len(data) + 1), *((0, cut, len(data)) for cut in range(0, len(data), 7))):
        screen = EscapeFilter(TerminalSettings(passthrough=passthrough))
        assert b"".join(screen.feed(data[start:end]) for start, end in pairwise(cuts)) == whole


@given(streams)
def test_the_result_holds_only_whole_listed_sequences(data):
    result = shown(data)
    assert shown(result) == result
    assert not re.search("\x1b\\]52|\x1bP|\x1b\\[21t|[\x80-\x9f\x18]", result.decode())
