import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.base.errors import SbxError
from sbx.cli.screen import DetachWatcher
from sbx.config.reader import parse_toml
from sbx.config.settings import TerminalSettings, parse_keys


@pytest.mark.parametrize(
    "key", [b"\x1c", b"\x1b[92;5u", b"\x1b[92;5:1u", b"\x1b[92;133u", b"\x1b[1105::92;5u", b"\x1b[27;5;92~"]
)
def test_the_key_is_found_in_every_encoding(key):
    assert DetachWatcher("ctrl-\\").feed(b"ab" + key + b"later") == (b"ab", True)
    watcher = DetachWatcher("ctrl-\\")
    assert [watcher.feed(bytes([byte]))[1] for byte in key][-1]


@pytest.mark.parametrize(
    "other", [b"\\", b"\x1b", b"\x1b[92u", b"\x1b[92;7u", b"\x1b[92;5:3u", b"\x1b[99;5u"]
)
def test_other_keys_pass_at_once(other):
    assert DetachWatcher("ctrl-\\").feed(other) == (other, False)


@given(st.integers(1, 20))
def test_a_paste_never_detaches(size):
    paste, watcher = b"\x1b[200~a\x1c\x1b[92;5u\x1b[201~", DetachWatcher("ctrl-\\")
    answers = [watcher.feed(paste[at : at + size]) for at in range(0, len(paste), size)]
    assert b"".join(sent for sent, _ in answers) == paste
    assert not any(detached for _, detached in answers)
    assert watcher.feed(b"\x1c") == (b"", True)


def test_a_chord_holds_its_first_key_and_gives_it_back():
    watcher = DetachWatcher("ctrl-p,ctrl-q")
    assert watcher.feed(b"\x10") == (b"", False)
    assert watcher.feed(b"\x10") == (b"\x10", False)
    assert watcher.feed(b"x") == (b"\x10x", False)
    assert watcher.feed(b"\x1b[112;5u\x1b[112;5:3u\x1b[57442;5u\x1b[113;5u") == (b"", True)


def test_detaching_can_be_switched_off():
    assert DetachWatcher("none").feed(b"\x1c") == (b"\x1c", False)


@pytest.mark.parametrize("written", ["ctrl-]", "Ctrl+]", "^]", "C-]", " control-] "])
def test_keys_as_people_write_them(written):
    assert parse_keys(written) == [("]", True)]


@pytest.mark.parametrize("written", ["x", "ctrl-", "ctrl-[", "ctrl-m", "alt-x", "ctrl-p,"])
def test_an_unusable_key_is_refused_with_its_line(written):
    with pytest.raises(SbxError, match=r"^config\.toml:2: "):
        parse_toml(f"title = true\ndetach_key = '{written}'", TerminalSettings, "config.toml")
