import pytest

from sbx.programs.service import Prompts


@pytest.mark.parametrize(
    ("pieces", "count"),
    [
        ([b"fix it", b"\r", b"and test\r"], 2),
        ([b"\r", b"\x1b[B\r", b"\x1b[?62;22c\x1b]11;rgb:00/00/00\x1b\\\r"], 0),
        ([b"\x1b[200~one\rtwo", b"\rthree\x1b[201~"], 0),
        ([b"\x1b[200~one\rtwo\x1b[201~", b"\r"], 1),
        ([b"one\x1b\rtwo\x1b[13;2uthree"], 0),
        ([b"\x1b[104u\x1b[13u", b"\x1b[A\r"], 2),
    ],
)
def test_a_prompt_is_text_and_then_enter(pieces, count):
    prompts = Prompts(terminal=True)
    assert sum(map(prompts.feed, pieces)) == prompts.count == count


def test_without_a_terminal_a_prompt_is_a_message():
    sent = [
        b'{"jsonrpc": "2.0", "method": "session/prompt"}\n',
        b'{"type":"user"}\n',
        b"text\r",
        b'{"method": "x"}',
    ]
    assert list(map(Prompts(terminal=False).feed, sent)) == [True, True, False, False]
