import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.base.text import visible
from sbx.programs.screen import Screen


def drawn(*pieces, size=(24, 80)):
    screen = Screen(is_terminal=True)
    for piece in pieces:
        screen.feed(piece.encode() if isinstance(piece, str) else piece, size)
    return screen


@pytest.mark.parametrize("mark", ["\u276f\xa0", "\u203a Ask Codex", "│ > half a prompt │"])
def test_the_last_output_is_what_stands_above_the_input(mark):
    lines = ["one", "two", "", "three", "\x1b[1mAll done.\x1b[m", "─" * 40, mark, "─" * 40, "? for shortcuts"]
    assert drawn("\r\n".join(lines)).last_output() == "two\nthree\nAll done."


def test_what_was_drawn_over_is_gone():
    assert drawn("Thinking", "\r\x1b[2KDone").lines == ["Done"]
    assert drawn("shell", "\x1b[?1049hagent").lines == ["agent"]
    assert drawn("a\r\nb\r\nc\x1b[2;3r\x1b[S").lines == ["a", "c"]


def test_a_piece_may_end_anywhere():
    data = "\x1b]0;title\x1b\\\x1b[>1u\x1b[31mé\x1b[2Cz\x1b(B".encode()
    assert drawn(*(bytes([each]) for each in data)).lines == ["é z"]


def test_a_redraw_and_a_blink_are_no_news_but_a_spinner_and_a_timer_are():
    def news(*frames):
        screen = Screen(is_terminal=True)
        return [screen.feed(f"\x1b[2J\x1b[H{each}".encode()) for each in frames * 2][-1]

    assert news("ready") == news("ready _", "ready") == (False, False)
    assert news(*(f"{each} busy" for each in "|/-\\")) == (True, False)
    assert news(*(f"busy {each}s" for each in range(4))) == (True, True)


def test_a_cell_holds_one_character_and_the_screen_has_a_largest_size():
    screen = drawn("a" + "\u0301" * 1000 + "\u202eb" + "c" * 1000, size=(65535, 65535))
    assert screen.lines[0] == "ab" + "c" * 398 and len(screen.last_output()) < 610


PIECES = [*"\x1b\x1b[];?019 \a\b\t\n\r\x0e\x18\x7f\x9b\u202e\u2028字x#%@78ABCDGHJKLMPSTXdhr", "\x1b[", "9999"]


@given(st.lists(st.tuples(st.lists(st.sampled_from(PIECES)), st.integers(0, 5), st.integers(0, 9))))
def test_any_output_gives_plain_text(steps):
    screen = Screen(is_terminal=True)
    for pieces, *size in steps:
        screen.feed("".join(pieces).encode(), size)
    assert visible(screen.last_output()) == screen.last_output()
