"""A task's conversation with the real agents, against scripted models."""

import time

import pytest

from tests.support import models, remote
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.screen import Window
from tests.support.upstream import Internet

pytestmark = pytest.mark.slow

MODELS = {"claude": models.Anthropic, "codex": models.OpenAI}
SMALL = ("--memory", "1G", "--cpus", "1")
# Bash's own line editor turns on bracketed paste, once it is ready.
PASTING = """
command = ["bash", "-c", 'sleep 5; exec env MODE="$1" bash --norc', "bash"]
continue_args = ["continued"]
conversations = "talk/{folder}"
pastes = true
"""


def send(sbx, agent, text):
    call = f"api.programs.prompt(api.tasks.find('login').sandbox_id, {agent!r}, {text!r})"
    return remote.python(sbx, f"from sbx import api; print({call})")


@pytest.mark.parametrize("agent", MODELS)
def test_an_agent_takes_prompts_and_continues_after_a_restart(sbx, agent):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        model = MODELS[agent](internet)
        model.script = [
            models.shell("git checkout -qb feature; echo new >new.txt; git add .; git commit -qm Add")
        ]
        sbx.configure(internet.config())
        sbx.env |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "made-up-key-0123456789abcdef")
        sbx("task", "new", "login", "/help with the first thing", "--agent", agent, *SMALL)
        name = sbx.json("task", "ls")[0]["sandbox"]

        def expect(is_met):
            deadline = time.monotonic() + 420
            while not is_met():
                assert time.monotonic() < deadline, sbx("logs", "-n", name, agent).stdout[-4000:]
                time.sleep(1)

        expect(lambda: model.results)
        assert "/help with the first thing" in model.conversation

        with Window(sbx.terminal("task", "attach", "login", dimensions=(40, 120))) as window:
            window.wait("All done")
            model.answer = "Second answer."
            first = send(sbx, agent, "!false\r\n\x1b[201~\x03\x1b[31msecond\x1b[0m line")
            window.wait("Second answer")
            assert "Prompt: !false\\nsecond line" in model.conversation
            window.child.send("\x1c")
            assert window.finish() == 0

        sbx("stop", name)
        model.conversation = ""
        assert send(sbx, agent, "resume") != first
        expect(lambda: "Prompt: resume" in model.conversation)
        assert "the first thing" in model.conversation
        assert sbx.git("log", "-1", "--format=%s", "sbx/login+feature") == "Add"
        assert "sbx task land" in model.conversation


def test_claude_restarts_without_a_conversation_and_takes_a_prompt_while_it_starts(sbx):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        model = models.Anthropic(internet)
        sbx.configure(internet.config())
        sbx.env["ANTHROPIC_API_KEY"] = "made-up-key-0123456789abcdef"
        sbx("task", "new", "login", "--agent", "claude", *SMALL)
        with Window(sbx.terminal("task", "attach", "login", dimensions=(40, 120))) as window:
            window.wait("bypass permissions on")
            window.submit("/exit")
            assert window.finish() == 0
        assert send(sbx, "claude", None) == send(sbx, "claude", "Read this\n" + "a line\n" * 2000 + "The end")
        wait_for(lambda: "a line\\nThe end" in model.conversation, timeout=300)


def test_prompts_are_pasted_on_another_machine(sbx):
    box = Sbx(CACHE)
    try:
        with remote.serving(box, sbx):
            sbx.init_repository()
            for each in (sbx, box):
                (each.config_dir / "agents").mkdir()
                (each.config_dir / "agents/pasting.toml").write_text(PASTING)
            first = """echo "first:$MODE" >>~/said\nmkdir ~/talk; echo x >~/talk/"${PWD//[^[:alnum:]]/-}\""""
            sbx("task", "new", "login", first, "--agent", "pasting", *SMALL)
            name = sbx.json("task", "ls")[0]["sandbox"]
            send(sbx, "pasting", f"echo second >>~/said; exit # {'long ' * 4000}")
            wait_for(lambda: all(each["exit"] for each in sbx.json("ps", "-n", name)), timeout=300)
            with Window(sbx.terminal("task", "attach", "login")) as window:
                window.wait(r"bash-[\d.]+\$")
                send(sbx, "pasting", 'echo "third:$MODE" >>~/said; cat ~/said')
                window.wait(r"^first:\nsecond\nthird:continued$")
    finally:
        box.destroy()
