"""How a prompt reaches an agent."""

import pytest

from sbx.agents import conversation, profile
from sbx.agents.profile import Profile
from sbx.base.errors import UsageError
from sbx.guest.sessions import Replay
from sbx.sandbox.sessions import SessionInfo

TALKING = Profile(command=["agent"], prompt_args=["--", "{task}"], continue_args=["-c"], task_args=["-p"])


@pytest.mark.parametrize("text", ["-p now", "/clear it", "!rm it", "# note", "resume", "exit"])
@pytest.mark.parametrize("before", ["", " \n", "\x1b[0m"])
def test_what_an_agent_would_act_on_stays_a_prompt(before, text):
    assert conversation.as_prompt(TALKING, before + text) == f"Prompt: {text}"


def test_no_key_and_no_end_of_a_paste_is_left():
    text = "Fix\tit\r\n\x1b[31mred\x1b[0m\x1b[20\x1b[201~1~\x03\x9b\udcff\rand\x1b]0;title\a é"
    assert conversation.as_prompt(TALKING, text) == "Fix\tit\nred[201~\nand é"


@pytest.mark.parametrize("text", ["", " \x03\n", "é" * 60_001])
def test_an_empty_or_huge_prompt_is_refused(text):
    with pytest.raises(UsageError, match="must be text"):
        conversation.as_prompt(TALKING, text)


def test_the_prompt_is_an_argument_or_is_pasted_or_is_a_single_task(folders):
    def start(found, continues):
        return conversation.start_args("agent", found, "Do {task}", continues)

    assert start(TALKING, False) == (["--", "Do {task}"], False)
    assert start(TALKING, True) == (["-c", "--", "Do {task}"], False)
    assert start(profile.load("goose"), True) == (["session", "--resume"], True)
    assert start(shell := profile.load("shell"), False) == (["-c", "Do {task}"], False)
    assert conversation.as_prompt(shell, "/bin/true") == "/bin/true"
    with pytest.raises(UsageError, match="how it takes a prompt"):
        start(Profile(command=["agent"]), False)


def test_every_shipped_agent_converses_and_listens_when_started_so(folders):
    for name in profile.sources().keys() - {"shell"}:
        found = profile.load(name)
        own, _ = conversation.start_args(name, found, "Do it", continues=True)
        for args, listens in ((own, True), (found.task_args, False)):
            program = SessionInfo("0" * 8, name, [*found.command, *args], "agent", 0, True, False, None)
            assert conversation.is_listening(found, program) == listens
        assert found.converses and found.continue_args


def test_bracketed_paste_is_known_after_its_output_has_scrolled_away():
    replay = Replay(64)
    assert not replay.wants_bracketed_paste
    replay.add(b"\x1b[?25;2004h" + b"line\n" * 100)
    assert replay.wants_bracketed_paste
    replay.add(b"\x1b[?2004l")
    assert not replay.wants_bracketed_paste
