"""What real agents are seen to do, against a scripted model."""

import json
import os
import re
import signal
from types import SimpleNamespace

import pytest

from tests.support import models
from tests.support.cli import wait_for
from tests.support.screen import Window
from tests.support.upstream import Internet, Reply

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
SMALL = ("--memory", "1G", "--cpus", "1", "--preset", "locked")


@pytest.fixture
def world(sbx):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        mocks = {"claude": models.Anthropic(internet), "codex": models.OpenAI(internet)}
        sbx.configure(f'limits.task_idle_suspend = "0"\n{internet.config()}')
        sbx.env |= {"ANTHROPIC_API_KEY": "made-up-key-for-claude", "OPENAI_API_KEY": "made-up-key-for-codex"}
        (hook := sbx.config_dir / "hooks/on-state-change").parent.mkdir()
        hook.write_text(f"#!/bin/sh\ncat >>{sbx.top}/changes\n")
        hook.chmod(0o700)
        yield SimpleNamespace(sbx=sbx, mocks=mocks, internet=internet)


def changes(sbx):
    return [json.loads(line)["state"] for line in (sbx.top / "changes").read_text().splitlines()]


def task(sbx):
    return sbx.json("task", "ls")[0]


def settled(sbx):
    return sbx.json("task", "wait", "--timeout", "10m", check=False)[0]


def kill(sbx, pid_file):
    os.kill(int(re.findall(r"\d+", next(sbx.top.glob(f"run/*/{pid_file}")).read_text())[0]), signal.SIGKILL)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_works_waits_sleeps_wakes_and_ends(world, agent):
    sbx, model = world.sbx, world.mocks[agent]
    work = "echo hi >note; git add note; git commit -qm Note; curl -s https://blocked.test; sleep 18"
    model.script = [models.shell(work)]
    assert sbx.json("task", "new", "note", "Write a note", "--agent", agent, *SMALL)["state"] == "working"
    found = settled(sbx)
    assert (found["state"], found["commits"]) == ("waiting", 1), found
    wait_for(lambda: task(sbx)["denials"], every=5)  # Codex leaves a slow command in the background
    assert "All done." in found["last_output"] and found["tokens"] >= 30

    kill(sbx, "supervisor.pid")
    sbx.configure(f'limits.task_idle_suspend = "20s"\n{world.internet.config()}')
    sbx("start", "-n", found["sandbox"])
    wait_for(lambda: task(sbx)["machine"] == "suspended", 400, every=5)
    assert (task(sbx)["state"], task(sbx)["since"]) == ("waiting", found["since"])

    with open(f"{found['worktree']}/mine", "w") as file:
        file.write("from the editor")
    model.script.append(models.shell("cat mine"))
    model.answer = "Read it."
    with Window(sbx.terminal("task", "attach", "note", dimensions=(30, 100))) as window:
        window.wait("All done")
        window.submit("Read my file")
        window.wait("Read it")
        assert "from the editor" in model.results[1]
        wait_for(lambda: window.read() and len(changes(sbx)) == 4, 120)
        window.submit("/exit")
        assert window.finish() == 0
    wait_for(lambda: changes(sbx)[-1] == "done")
    assert changes(sbx) == ["working", "waiting", "working", "waiting", "working", "done"]


def test_a_refused_key_and_a_dead_machine_are_failures(world):
    sbx, model = world.sbx, world.mocks["claude"]
    error = {"type": "error", "error": {"type": "authentication_error", "message": "invalid x-api-key"}}
    model.server.handler = lambda request: Reply(401, body=json.dumps(error).encode())
    sbx("task", "new", "note", "Write a note", "--agent", "claude", *SMALL)
    found = settled(sbx)
    assert (found["state"], found["reason"]) == ("failed", "its calls of the model fail with status 401")
    kill(sbx, "jail.pid")
    wait_for(lambda: task(sbx)["reason"] == "its machine ended", every=2)


def test_an_ordinary_run_is_watched_too(world):
    sbx = world.sbx
    sbx("create", *SMALL)
    sbx("run", "shell", "--", "-c", "true")
    sbx("run", "shell", "--", "-c", "exit 3", check=False)
    sbx("run", "-d", "shell", "--", "-c", "printf 'Which one? '; read answer")
    wait_for(lambda: changes(sbx)[-1] == "waiting", 120)
    sbx("stop")
    assert changes(sbx) == ["working", "done", "working", "failed", "working", "waiting", None]
