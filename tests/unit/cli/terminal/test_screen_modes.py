import pytest

from sbx.cli.screen import EscapeFilter
from sbx.config.settings import TerminalSettings


def undo(data):
    screen = EscapeFilter(TerminalSettings())
    screen.feed(data)
    return screen.modes.undo().removesuffix(b"\x1b[0m")


@pytest.mark.parametrize(
    ("left", "undone"),
    [
        (b"\x1b[?1000;1006h\x1b[?25l\x1b[?2004h", b"\x1b[?25h\x1b[?1000l\x1b[?1006l\x1b[?2004l"),
        (b"\x1b[?1049h\x1b[?25l\x1b[?25h\x1b[?1049l", b""),
        (b"\x1b[>1u\x1b[?1049h\x1b[>3u\x1b[>7u", b"\x1b[<2u\x1b[?1049l\x1b[<1u"),
        (b"\x1b[=5;1u", b"\x1b[=0u"),
        (b"\x1b[>4;2m", b"\x1b[>4m"),
        (b"\x1b[2;10r", b"\x1b7\x1b[r\x1b8"),
        (b"\x1b[6 q\x1b=", b"\x1b[0 q\x1b>"),
        (b"\x0e", b"\x0f\x1b(B\x1b)B"),
        (b"\x1b]11;#000000\x07\x1b]10;?\x07", b"\x1b]111\x1b\\"),
        (b"\x1b]8;;https://a.test\x07", b"\x1b]8;;\x1b\\"),
        (b"\x1b[22;0t", b"\x1b[23;0t"),
    ],
)
def test_what_was_left_on_is_undone(left, undone):
    assert undo(left) == undone


def test_the_guest_cannot_pop_what_it_did_not_push():
    screen = EscapeFilter(TerminalSettings())
    assert screen.feed(b"\x1b[<u\x1b[23;0t") == b""
