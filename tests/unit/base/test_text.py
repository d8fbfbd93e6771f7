import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from sbx.base.text import one_line, visible


@given(st.text(st.characters(exclude_categories=()) | st.sampled_from("\x1b\x9b\r\n\u202e\u2066")))
def test_nothing_is_left_that_a_terminal_would_obey(text):
    shown = one_line(text)
    assert not {unicodedata.category(each) for each in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert not {unicodedata.bidirectional(each) for each in shown} & {
        "RLO",
        "LRO",
        "RLI",
        "LRI",
        "RLE",
        "LRE",
    }


def test_controls_are_shown_and_words_stay():
    assert visible("é\t\x1b[2J\n") == "é\t\\x1b[2J\n"
