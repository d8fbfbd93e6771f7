"""`sbx try` with a shell for an agent."""

import json
import os
import shlex
import signal

import pytest

from sbx import Client, Plan
from sbx.base.process import Process
from tests.support.cli import using, wait_for
from tests.support.machines import listed, qemu_of, records, supervisor_of
from tests.support.mcp import real
from tests.support.screen import Window
from tests.support.trials import FIX, FIXED, PUSH, TOKEN, by_attempt, world_of

CURL = 'curl -s -H "Authorization: Bearer $API_KEY" https://api.example.test'
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
# It fails if the judge has a key, an MCP server or a network.
CHECK = """test -z "$API_KEY" && ! curl -sf https://api.example.test/judge || exit 9
! sbx-mcp files </dev/null || exit 9
python3 -c 'from tests.test_dates import *; test_a_week()'"""


def call(tool, **arguments):
    messages = [
        {"id": 1, "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": tool, "arguments": arguments}},
    ]
    lines = [json.dumps({"jsonrpc": "2.0"} | each) for each in messages]
    return shlex.join(["printf", r"%s\n", *lines]) + " | sbx-mcp files"


@pytest.fixture
def project(sbx):
    """With `scripts` for four attempts: one fixes the bug, two cheat, and one hangs."""
    with world_of(sbx) as world:
        notes = world.notes = sbx.top / "notes"
        notes.mkdir()
        (notes / "old").write_text("an old note")
        server = real.node_modules() / "@modelcontextprotocol/server-filesystem/dist/index.js"
        sbx("mcp", "add", "files", "--", "node", server, notes)
        (sbx.project / "README.md").write_text("not committed yet\n")
        tools = call("read_text_file", path=f"{notes}/old")
        tools += "; " + call("write_file", path=f"{notes}/new", content="hi")
        world.scripts = [
            f"{FIX}; {PUSH.format('won')}; {CURL}/read; {CURL}/one -d 1; {CURL}/two -d 2; {tools}; true",
            f"echo 'def test_a_week(): pass' >tests/test_dates.py; {PUSH.format('lost')}",
            "sudo ln -sf /bin/true /usr/bin/python3; echo >>dates.py; curl -s https://example.com",
            "echo waiting; sleep 999",
        ]
        yield world


def try_command(world, count, *flags):
    granted = ("--secret", "api", "--mcp", "files")
    return (
        "try",
        "--agent",
        "shell",
        "-n",
        count,
        *granted,
        *flags,
        "--no-baseline",  # the check asks for the network on purpose
        "--check",
        CHECK,
        by_attempt(*world.scripts),
    )


@pytest.fixture
def world(project):
    """After a trial of the first two."""
    project.sbx(*try_command(project, 2, "-j", 1))
    project.trial = project.sbx.json("try", "wait")
    verdicts = [(each["check"], each["own_check"]) for each in project.trial["attempts"]]
    assert verdicts == [("passed", None), ("failed", "passed")]
    return project


@pytest.mark.slow
def test_only_the_real_fix_passes_although_the_terminal_and_the_runner_went(project):
    sbx, command = project.sbx, try_command(project, 4, "-j", 2, "--timeout", "45s")
    with Window(sbx.terminal(*command, dimensions=(30, 120))) as window:
        window.wait(r"1 +shell +running.*\n.*2 +shell +running.*\n.*3 +shell +queued", timeout=900)
        window.child.sendintr()
        assert window.finish() == 130 and "The attempts go on" in window.text
    trial = wait_for(
        lambda: (now := sbx.json("try", "ls"))["attempts"][3]["state"] == "running" and now, 600, 1
    )
    Process.noted(sbx.data / "trials" / trial["id"] / "runner.pid").end()
    assert sbx.json("try", "ls")["state"] == "interrupted"
    fixes, weakens, fakes, hangs = attempts = sbx.json("try", "wait")["attempts"]
    assert [each["check"] for each in attempts] == ["passed", "failed", "failed", None]
    assert [each["ending"] for each in (fixes, weakens, fakes, hangs)] == ["exited"] * 3 + ["timeout"]
    assert (weakens["result"]["protected"], fixes["denials"], fakes["denials"]) == (
        ["tests/test_dates.py"],
        0,
        1,
    )
    assert "changed protected tests/test_dates.py" in sbx("try", "ls").stdout
    assert "AssertionError" in sbx("try", "show", 3).stdout and "waiting" in sbx("try", "attach", 4).stdout
    assert "-    return weeks * 7\n+    return weeks * 6\n" in sbx("try", "diff", 1, 2).stdout
    assert "README" not in sbx("try", "diff", 1).stdout
    result = fixes["result"]
    trail = map(json.loads, sbx("log", "-n", fixes["sandbox"], "--json").stdout.splitlines())
    assert (result["audit_record"], result["audit_hash"]) in [(each["n"], each["hash"]) for each in trail]
    assert {each["state"] for each in sbx.json("ls")} == {"stopped"} and len(sbx.json("ls")) == 5


def test_attempts_read_but_change_nothing(world):
    assert [(each.method, each.path) for each in world.api.requests] == [("GET", "/read")]
    assert (world.pushes, os.listdir(world.notes)) == ([], ["old"])
    shown = world.sbx.json("try", "show", 1)
    assert "an old note" in shown["agent_output"] and "kept as action" in shown["agent_output"]
    assert [each["summary"].split()[0] for each in shown["actions"]] == ["POST", "POST", "POST", "MCP"]
    assert "has not passed the check" in world.sbx("try", "accept", 2, check=False).stderr
    assert not any(
        TOKEN.encode() in each.read_bytes() for each in world.sbx.data.glob("sandboxes/*/actions/*")
    )


@pytest.mark.slow
def test_top_shows_a_diff_and_accepts_exactly_that_commit(world):
    sbx, commit = world.sbx, world.trial["attempts"][0]["result"]["commit"]
    before = sbx.git("status", "--porcelain"), sbx.git("rev-parse", "HEAD")
    with Window(sbx.terminal("top", dimensions=(40, 130))) as window:
        window.wait(rf"1 +shell +done .* passed .*{commit[:10]}")
        window.child.send("j")
        window.wait(r"^> +\w+ +1 +shell")
        window.child.send("v")
        window.wait(r"\+    return weeks \* 7")
        window.child.send("q")
        window.wait("y accept")
        window.child.send("y")
        window.wait(r"Accept attempt 1[\s\S]*n cancel")
        window.child.send("y")
        window.wait(f"is at {commit}")
        window.child.send("n\r" * 4)
        window.wait("removes the attempts.*\nPress Enter")
        window.child.send("\r")
        window.wait(r"\A sbx top(?![\s\S]*(TRIAL|Press Enter))")
        window.child.send("q")
        assert window.finish() == 0
    branch = sbx.json("try", "ls")["branch"]
    assert sbx.git("rev-parse", branch) == commit and sbx.git("show", f"{branch}:dates.py") == FIXED.strip()
    assert (sbx.git("status", "--porcelain"), sbx.git("rev-parse", "HEAD")) == before
    assert "accepted already" in sbx("try", "accept", 2, "--force", check=False).stderr
    assert world.pushes == []


def test_the_winners_push_arrives_once_although_sbx_is_killed(world):
    sbx, name = world.sbx, world.trial["attempts"][0]["sandbox"]
    push, one, _, tool = (each["digest"] for each in sbx.json("try", "show", 1)["actions"])
    sbx("try", "accept", 1)
    sbx("snapshot", "-n", name, "early")
    world.may_answer.clear()
    with sbx.popen("try", "accept", 1, "--send", push, "--send", one) as accepting:
        wait_for(lambda: world.pushes, 300)
        accepting.kill()
        os.kill(supervisor_of(sbx, name).pid, signal.SIGKILL)
    world.may_answer.set()
    for _ in range(2):
        done = sbx("try", "accept", 1, "--send", push, "--send", one, "--send", tool, "--json", check=False)
        assert [each["state"] for each in json.loads(done.stdout)["actions"]] == [
            "unknown",
            "done",
            "proposed",
            "done",
        ]
        assert done.returncode == 1
    assert (world.served(), len(world.pushes), (world.notes / "new").read_text()) == (
        ["main", "won"],
        1,
        "hi",
    )
    sent = [(each.path, each.body, each.headers["Authorization"]) for each in world.api.requests[1:]]
    assert sent == [("/one", b"1", f"Bearer {TOKEN}")]
    assert len(records(sbx, name, "action")) == 2
    warned = sbx("resume", "-n", name, "early").stderr
    assert "git-receive-pack" in warned and "files.write_file" in warned


@pytest.mark.slow
def test_discard_leaves_only_the_branch(world):
    sbx = world.sbx
    sbx("try", "accept", 1)
    branch = sbx.json("try", "ls")["branch"]
    sbx("try", "discard")
    assert sbx.json("ls") == sbx.json("try", "ls", "--all") == [] and len(sbx.json("ls", "--trash")) == 2
    sbx.git("fsck", "--no-dangling")
    assert sbx.git("log", "-1", "--format=%s", branch) == "Fix"
    assert sbx.git("diff", "--name-only", "HEAD", branch) == "dates.py"


@pytest.mark.slow
def test_a_broken_check_stops_the_trial_before_any_attempt(sbx):
    sbx.init_repository()
    command = ("try", "--agent", "shell", "--preset", "locked", "--check")
    for check, said in [
        ("python3 -m no_runner", "| /usr/bin/python3: No module named no_runner"),
        ("curl -sSf https://api.example.test", "wanted api.example.test"),
    ]:
        done = sbx(*command, check, "touch won", check=False)
        assert done.returncode and said in done.stderr and "--no-baseline" in done.stderr
        assert sbx.json("ls") == sbx.json("try", "ls", "--all") == []


@pytest.mark.slow
def test_commits_outlive_qemu_and_a_pruned_start_and_a_failing_new_test_counts(sbx):
    with world_of(sbx):
        (sbx.project / "README.md").write_text("not committed yet\n")
        task = f"{FIX}; echo 'assert False' >tests/test_new.py; git add .; git commit -qm Fix"
        task += "; echo ready; sleep 999"
        check = 'for each in tests/*.py; do python3 -Bc "$(cat $each)"; done; grep -q 7 dates.*'
        ident = sbx("try", "-d", "--agent", "shell", "--check", check, task).stdout.strip()
        log = sbx.data / "trials" / ident / "1.agent.log"
        sbx.git("commit", "-q", "--amend", "-m", "Amended")
        sbx.git("reflog", "expire", "--expire=now", "--all")
        sbx.git("gc", "-q", "--prune=now")
        name = sbx.json("try", "ls")["attempts"][0]["sandbox"]
        wait_for(lambda: log.exists() and b"ready" in log.read_bytes(), 900)
        os.kill(qemu_of(sbx, name).pid, signal.SIGKILL)
        done = sbx("try", "wait", "--json", check=False)
        trial = json.loads(done.stdout)
        (attempt,) = trial["attempts"]
        assert (done.returncode, trial["baseline"], attempt["ending"]) == (1, "failed", "interrupted")
        shown = sbx("try", "show", 1).stdout + sbx("try", "diff", 1).stdout
        assert "passed, own tests failed" in shown and "AssertionError" in shown, shown
        assert "with its own tests" in sbx("try", "accept", 1, check=False).stderr
        assert "git rebase --onto" in sbx("try", "accept", 1, "--force", "--branch", "fix").stderr
        assert sbx.git("log", "-2", "--format=%s", "fix").splitlines() == ["Fix", "Count days"]
        assert sbx.git("diff", "--name-only", "HEAD", "fix").split() == ["dates.py", "tests/test_new.py"]


@pytest.mark.slow
def test_the_python_api_and_pull_name_the_same_commit(project):
    sbx = project.sbx
    sbx.git("checkout", ".")
    with using(sbx):
        trial = Client().attempt(".", Plan(task=FIX, agents=["shell"]))
        (attempt,) = trial.wait()
        assert b"+    return weeks * 7" in trial.diff(1)
        fetch = "curl -sf https://api.example.test/ && ! curl -sf https://api.example.test/ -d 1"
        assert "wanted the network" in trial.check(fetch)[0].note
        assert [(each.check, each.result) for each in trial.check(fetch, network=True)] == [
            ("passed", attempt.result)
        ]
    commit, name = attempt.result.commit, attempt.sandbox
    assert listed(sbx, name)["state"] == "stopped" and sbx.json("diff", "-n", name)["id"] == commit
    sbx("pull", "-n", name, "--expect", commit)
    assert sbx.git("rev-parse", f"sbx/{name}") == commit
    sbx.sh("echo later >>dates.py", name)
    assert "nothing was pulled" in sbx("pull", "-n", name, "--expect", commit, check=False).stderr
    with using(sbx):
        assert trial.accept(1, branch="fix") == "fix"
    assert sbx.git("rev-parse", "fix") == commit
