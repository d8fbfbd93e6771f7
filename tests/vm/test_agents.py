"""The real agents, from npm, in one real guest, against mock models. tests/tools has the slower ones."""

import os
import secrets
from types import SimpleNamespace

import pytest

from tests.support import models
from tests.support.machines import holds
from tests.support.models import shell
from tests.support.screen import Window
from tests.support.upstream import Internet

# By agent: its secret, the variable that holds the placeholder, and its arguments for one task.
AGENTS = {
    "claude": ("anthropic", "ANTHROPIC_API_KEY", ["-p"]),
    "codex": ("openai", "OPENAI_API_KEY", ["exec"]),
    "gemini": ("google", "GEMINI_API_KEY", ["-p"]),
}
# What is on the screen once the agent waits for a task.
PROMPTS = {"claude": "bypass permissions on", "codex": r"for shortcuts|context left|Ask Codex"}


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        mocks = {
            "anthropic": models.Anthropic(internet),
            "openai": models.OpenAI(internet),
            "google": models.Gemini(internet),
        }
        sbx.configure(internet.config())
        keys = {name: f"made-up-{secrets.token_hex(20)}" for name in mocks}
        sbx.env["ANTHROPIC_API_KEY"] = keys["anthropic"]
        for name in keys.keys() - {"anthropic"}:
            sbx("secret", "set", name, input=keys[name])
        (sbx.home / ".claude").mkdir()
        (sbx.home / ".claude/CLAUDE.md").write_text("Always sign off as Zebedee.")
        sbx("create", "--preset", "locked")
        yield SimpleNamespace(sbx=sbx, mocks=mocks, keys=keys)


def task(world, agent, command):
    """Have the agent run one shell command, unattended."""
    secret, _, arguments = AGENTS[agent]
    model = world.mocks[secret]
    model.script, model.results = [shell(command)], []
    model.server.requests.clear()
    done = world.sbx("run", agent, "--", *arguments, "Add your name to the README")
    assert "All done." in done.stdout
    assert model.keys == {world.keys[secret]}
    assert world.keys[secret] not in model.conversation + done.stdout + done.stderr
    return model


def test_claude_edits_the_project_and_the_key_is_nowhere_in_the_guest(world):
    sbx, key = world.sbx, world.keys["anthropic"]
    before = (sbx.project / "README.md").read_text()
    # An API that quotes the key back must not get it into the guest either.
    world.mocks["anthropic"].answer = f"All done. Your key is {key}."
    model = task(world, "claude", "echo claude >> README.md; echo new > new.txt; env > ~/env.txt; sync")
    model.answer = "All done."
    assert (sbx.project / "README.md").read_text() == f"{before}claude\n"
    assert {(sbx.project / name).stat().st_uid for name in ("README.md", "new.txt")} == {os.getuid()}
    assert "Zebedee" in model.conversation
    assert "ANTHROPIC_API_KEY holds a placeholder" in model.conversation
    account = sbx("log", "--summary").stdout
    assert "new.txt" in account and "Hosts reached: api.anthropic.com" in account
    assert "Secrets used: anthropic" in account

    placeholder = sbx.sh("printenv ANTHROPIC_API_KEY")
    environments = sbx.sh(r"cat ~agent/env.txt /proc/[0-9]*/environ | tr '\0' '\n'", user="root")
    assert placeholder in environments and key not in environments

    sbx("snapshot", "after")
    (memory,) = sbx.data.glob("sandboxes/*/snapshots/*/memory")
    disks = list(memory.parent.glob("*.qcow2"))
    assert holds(memory, placeholder) and any(holds(disk, placeholder) for disk in disks)
    assert [path for path in (memory, *disks) if holds(path, key)] == []
    sbx("snapshot", "rm", "--purge", "after")


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["codex", "gemini"])
def test_an_agent_edits_a_file_and_holds_only_a_placeholder(world, agent):
    secret, variable, _ = AGENTS[agent]
    model = task(world, agent, f"echo {agent} >> README.md; cat /proc/$PPID/environ > ~/env.txt")
    assert "You are in a sandbox" in model.conversation
    assert (world.sbx.project / "README.md").read_text().endswith(f"{agent}\n")
    environment = world.sbx.sh("cat ~/env.txt")
    assert f"{variable}=" in environment and world.keys[secret] not in environment


@pytest.mark.slow
@pytest.mark.parametrize("agent", PROMPTS)
def test_an_agent_opens_at_its_prompt_and_works_without_a_question(world, agent):
    model = world.mocks[AGENTS[agent][0]]
    model.script = [shell(f"echo by {agent} > typed.txt")]
    with Window(world.sbx.terminal("run", agent, dimensions=(40, 120))) as window:
        window.wait(PROMPTS[agent])
        window.submit("Write the file")
        window.wait("All done")
        assert (world.sbx.project / "typed.txt").read_text() == f"by {agent}\n"
        window.child.send("\x1c")
        assert window.finish() == 0
    with Window(world.sbx.terminal("attach", dimensions=(40, 120))) as window:
        window.wait("All done")
        window.submit("/exit")
        assert window.finish() == 0
