import os
import termios

import pytest

from sbx.cli.screen import Terminal
from sbx.config.settings import TerminalSettings


@pytest.fixture
def window():
    outside, inside = os.openpty()
    with open(outside, "r+b", 0) as master, open(inside, "r+b", 0) as slave:
        yield master, slave


def terminal_in(window):
    return Terminal(TerminalSettings(), (window[1].fileno(), window[1].fileno()))


def test_an_error_leaves_the_terminal_as_it_was(window):
    master, slave = window
    before = termios.tcgetattr(slave)
    with pytest.raises(KeyboardInterrupt), terminal_in(window) as screen:
        assert not termios.tcgetattr(slave)[3] & (termios.ECHO | termios.ICANON | termios.ISIG)
        screen.show(b"\x1b[?1049h\x1b]0;title\x07\x1b]52;c;unfinished")
        raise KeyboardInterrupt
    assert termios.tcgetattr(slave) == before
    slave.write(b"$")
    written = b""
    while not written.endswith(b"$"):
        written += master.read(999)
    assert written == b"\x1b[22;0t\x1b[?1049h\x1b]0;title\x07\x1b[?1049l\x1b[0m\x1b[23;0t$"


def test_size_has_a_default_and_follows_the_window(window):
    screen = terminal_in(window)
    assert screen.size() == (24, 80)
    termios.tcsetwinsize(window[0], (50, 132))
    assert screen.size() == (50, 132)


def test_a_closed_window_fails_in_show_and_not_on_the_way_out(window):
    with terminal_in(window) as screen:
        screen.show(b"\x1b[?25l")
        window[0].close()
        with pytest.raises(OSError):
            screen.show(b"more")
