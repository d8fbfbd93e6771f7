"""The agents that CI leaves out, and every agent's server for editors."""

from types import SimpleNamespace

import pytest

from tests.support import models
from tests.support.editor import converse
from tests.support.upstream import Internet

KEY = "made-up-key-0123456789abcdef0123"
TASKS = {
    "goose": ["run", "-t"],
    "qwen": ["-p"],
    # Left to itself, it may choose the provider of any key in the sandbox.
    "opencode": ["run", "--model", "anthropic/claude-sonnet-4-6"],
    # The mock cannot choose a model by itself, as the real service does.
    "copilot": ["--model", models.Copilot.name, "-p"],
    "droid": ["exec", "--skip-permissions-unsafe", "-m", "custom:claude"],
}
MODELS = {
    "qwen": models.ChatCompletions,
    "codex": models.OpenAI,
    "gemini": models.Gemini,
    "copilot": models.Copilot,
}


@pytest.fixture
def world(sbx, agent):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        model = MODELS.get(agent, models.Anthropic)(internet)
        model.script = [
            models.shell(r"env >~/env.txt; node --version >~/node.txt; printf 'shop\nedited\n' >README.md")
        ]
        sbx.configure(internet.config())
        sbx.env |= dict.fromkeys(
            ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "COPILOT_GITHUB_TOKEN"), KEY
        )
        yield SimpleNamespace(sbx=sbx, model=model)


def check(world):
    assert (world.sbx.project / "README.md").read_text() == "shop\nedited\n"
    assert world.model.keys == {KEY} and KEY not in world.sbx.sh("cat ~/env.txt")
    assert world.sbx.sh("cat ~/node.txt") == world.sbx.sh("/usr/bin/node --version")


@pytest.mark.parametrize("agent", TASKS)
def test_it_runs_a_command(world, agent):
    assert "All done." in world.sbx("run", agent, "--", *TASKS[agent], "Do it").stdout
    check(world)
    assert "You are in a sandbox" in world.model.conversation


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("agent", ["aider"])
def test_it_edits_a_file(world, agent):
    world.model.answer = "README.md\n```\nshop\nedited\n```\n"
    world.sbx("run", agent, "--", "--edit-format", "whole", "--message", "Do it", "README.md", timeout=2300)
    assert (world.sbx.project / "README.md").read_text() == "shop\nedited\n" and world.model.keys == {KEY}


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode", "goose", "qwen"])
def test_it_works_for_an_editor(world, agent):
    editor = converse(world.sbx, agent, "Do it")
    assert "All done." in editor.said and editor.ending == "end_turn"
    assert set(editor.asked) <= {"permission"}
    check(world)
