"""A task's conversation with the real agents, against scripted models."""

import json
import time

import pytest

from tests.support import models, remote
from tests.support.screen import Window
from tests.support.upstream import Internet

pytestmark = pytest.mark.slow

MODELS = {
    "codex": models.OpenAI,
    "gemini": models.Gemini,
    "qwen": models.ChatCompletions,
    "copilot": models.Copilot,
}
KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "COPILOT_GITHUB_TOKEN")
ARGUMENTS = {
    "copilot": ["--model", models.Copilot.name],
    "opencode": ["--model", "anthropic/claude-sonnet-4-6"],
}


def send(sbx, agent, text):
    call = f"api.programs.prompt(api.tasks.find('login').sandbox_id, {agent!r}, {text!r})"
    return remote.python(sbx, f"from sbx import api; print({call})")


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_takes_prompts_and_continues_after_a_restart(sbx, agent):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        model = MODELS.get(agent, models.Anthropic)(internet)
        model.script = [
            models.shell("git checkout -qb feature; echo new >new.txt; git add .; git commit -qm Add")
        ]
        sbx.configure(internet.config())
        sbx.env |= dict.fromkeys(KEYS, "made-up-key-0123456789abcdef0123")
        tail = ["--", *ARGUMENTS[agent]] if agent in ARGUMENTS else []
        sbx(
            "task",
            "new",
            "login",
            "/help with the first thing",
            "--agent",
            agent,
            "--memory",
            "1G",
            "--cpus",
            "1",
            *tail,
        )
        name = json.loads(sbx("task", "ls", "--json").stdout)[0]["sandbox"]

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
        assert sbx.git("log", "-1", "--format=%s", "sbx/login").strip() == "Add"
