"""`sbx top` in a terminal, with real worktrees and commands. A record stands in for each machine."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import termios
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from textual.widgets import Static

from sbx import api
from sbx.cli.dashboard.app import Top
from sbx.cli.dashboard.board import Board
from sbx.cli.dashboard.jobs import Command, Job
from sbx.cli.dashboard.layout import View
from sbx.programs.activity import Activity, StoredActivity
from sbx.tasks import record, worktrees
from sbx.trials.record import Attempt, Result, TrialInfo
from tests.support.cli import wait_for
from tests.support.inline import cli, stopped_sandbox
from tests.support.screen import Window

HOSTILE = "[red]x[/] \x1b]0;title\x07\x1b[2J \u202eevil"
SPELLED = r"[red]x[/] \x1b]0;title\x07\x1b[2J \u202eevil"


@pytest.fixture
def shop(folders):
    folders.init_repository()
    return folders


def add_task(sbx, name, state="working", said="", has_worktree=True, **counts):
    project, base = str(sbx.project), sbx.git("rev-parse", "HEAD")
    worktree = str(record.worktrees_of(project) / name)
    if has_worktree:
        sbx.git("branch", "--force", f"sbx/{name}")
        worktrees.add(project, worktree, base, f"sbx/{name}")
    sandbox = stopped_sandbox(f"shop-{name}", project=worktree)
    with StoredActivity.editing(sandbox) as stored:
        stored.activity = Activity(
            state=state, since=time.time() - 300, agent="shell", last_output=said, **counts
        )
    fields = {"project": project, "worktree": worktree, "base": base, "target": "main", "agent": "shell"}
    task = record.Task(
        name=name, created=time.time(), sandbox=sandbox.name, sandbox_id=sandbox.id, ready=True, **fields
    )
    task.folder.mkdir(parents=True, exist_ok=True)
    task.store()
    return task


def top(sbx, *args):
    """It starts outside every project."""
    project, sbx.project = sbx.project, sbx.home
    window = Window(sbx.terminal("top", "--interval", "100ms", *args, dimensions=(24, 80)))
    sbx.project = project
    return window


def press(window, keys, pattern):
    window.child.send(keys)
    window.wait(pattern)


def test_tasks_that_need_the_user_come_first_and_a_broken_one_hides_no_other(shop):
    add_task(shop, "busy", tokens=12345, denials=2)
    Path(add_task(shop, "asks", "waiting", "One\nMay I?").worktree, "new").write_text("a\nb\n")
    add_task(shop, "gone", "done", has_worktree=False)
    (add_task(shop, "damaged", has_worktree=False).folder / "task.json").write_text("{")
    text = "\n".join(each.plain for each in View().lines(Board().fetch_all(), 80, 24))
    assert re.search(r"3 tasks +1 waiting +1 done +1 working", text) and "damaged" in text
    assert re.search(
        r"! asks .* waiting +5m +\+2 -0.*\n +May I\? *\n ! gone .*\n.*is gone.*\n   busy .* 12k +2 ", text
    )
    found = cli("top", "--json").json
    assert [(each["name"], each["added"]) for each in found["tasks"]] == [
        ("busy", 0),
        ("asks", 2),
        ("gone", None),
    ]
    assert {"sandboxes", "requests", "trials"} < found.keys()
    assert re.findall(r"(?m)^(\w+) +shell", cli("top", "--once", "-n", "shop-asks").out) == ["asks"]
    assert "hint:" in cli("top", "-n", "absent", status=1).err


def test_each_of_thirty_tasks_can_be_seen_at_any_size(shop):
    for number in range(30):
        add_task(shop, f"task-{number}", "waiting" if number == 29 else "working", "漢字" * 99, False)
    stopped_sandbox("other")
    found, view = Board().fetch_all(), View()
    for width, height in (80, 24), (200, 50), (100, 80), (40, 10):
        for task in (None, *found.tasks):
            view.chosen = task and task.id
            lines = view.lines(found, width, height)
            assert [each.cell_len for each in lines] == [width] * height
            text = "\n".join(each.plain for each in lines)
            assert re.search(rf"(?m)^>. {task.info.name} " if task else "! task-29", text) and "other" in text
    assert {each.cell_len for each in view.lines(found, 1, 1)} == {1}


def test_a_task_that_hangs_delays_no_other_and_git_is_seldom_run(shop, monkeypatch):
    add_task(shop, "hung"), add_task(shop, "fine")
    release, calls = threading.Event(), []

    def slow(describe, counts, name, project):
        calls.append((name, counts))
        return release.wait() and None if name == "hung" else describe(name, project)

    monkeypatch.setattr("sbx.tasks.operations.info", partial(slow, api.tasks.info, True))
    monkeypatch.setattr("sbx.tasks.operations.glance", partial(slow, api.tasks.glance, False))
    board = Board(interval=0)
    try:
        wait_for(lambda: board.poll() or calls.count(("fine", False)) > 20, every=0.01)
        assert [each.state for each in board.snapshot().tasks] == ["unknown", "working"]
    finally:
        release.set()
    assert (calls.count(("hung", False)), calls.count(("fine", True))) == (1, 1)


def test_a_diff_scrolls_and_what_a_guest_wrote_stays_text(shop):
    task = add_task(shop, "login", said=HOSTILE)
    Path(task.worktree, "new").write_text("\n".join([HOSTILE, *map(str, range(99)), "y" * 200 + "END\n"]))
    shop.env["NO_COLOR"] = "1"
    with top(shop) as window:
        window.wait(re.escape(SPELLED))
        press(window, "\x1b[B", r"^> +login")
        press(window, "v", re.escape(f"+{SPELLED}"))
        press(window, "G", "^↪ y+END")
        press(window, "q", r"^> +login")
        window.child.send("q")
        assert window.finish() == 0
    assert "\x1b]0;" not in window.raw and "\u202e" not in window.raw
    assert not re.search(r"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9\d|10\d)(;\d+)*m", window.raw)


def test_landing_asks_about_the_very_task_and_takes_no_pasted_answer(shop):
    task = add_task(shop, "login", "done")
    with top(shop) as window:
        window.wait("login")
        press(window, "l", "no task is chosen")
        press(window, "j", r"^>! login")
        press(window, "l", "y land")
        for pasted in ("yy", "\x1b[200~y\x1b[201~", "\x1b[200~\x1b[201~y"):
            window.child.send(pasted)
            window.read()
        wait_for(lambda: window.child.send("x") and window.read() and "y land" not in window.text)
        assert "sbx task land" not in window.raw

        press(window, "l", "y land")
        task.created += 1
        task.store()
        press(window, "y", "was removed meanwhile")
        window.wait(r"^ ! login")
        press(window, "j", r"^>! login")
        press(window, "l", "y land")
        press(window, "y", r"sbx task land login: failed[\s\S]*^hint: .*--check")
        press(window, "q", r"! task land login +failed")


def test_an_attempt_is_accepted_only_at_the_commit_that_was_shown(folders, monkeypatch):
    audit = {"policy_revision": 1, "policy_digest": "", "audit_record": 1, "audit_hash": ""}
    result = Result(commit="c" * 40, snapshot="s", files=1, added=2, removed=0, protected=[], **audit)
    attempts = [Attempt(number=1, agent="shell", state="done", sandbox="one", result=result)]
    unset = dict.fromkeys(("check", "accepted", "branch"))
    trial = TrialInfo(
        id="t1", project="/", created=0, task="Fix", state="finished", attempts=attempts, **unset
    )
    monkeypatch.setattr("sbx.trials.operations.list_all", lambda: [trial])

    async def use(app):
        async with app.run_test(size=(80, 24)) as pilot, asyncio.timeout(120):
            for shown, key in (r"t1 +1 +shell", "j"), ("y accept", "y"), ("n cancel", "y"):
                while not any(re.search(shown, str(each.content)) for each in app.screen.query(Static)):
                    await asyncio.sleep(0.02)
                await pilot.press(key)
        return app.return_value

    command = asyncio.run(use(Top(Board(), View())))
    assert command.arguments == ["try", "accept", "1", "--trial", "t1", "--expect", result.commit]


def test_the_form_checks_the_name_and_shows_why_a_task_did_not_start(shop):
    add_task(shop, "login")
    with top(shop) as window:
        window.wait("login")
        press(window, "j", r"^> +login")
        press(window, "n", "New task in .*shop")
        press(window, "login", r"┃ login")
        press(window, "\r", "already")
        press(window, "-2\r", "┃ login-2")
        press(window, "\r", "┏━ Prompt")
        press(window, "\x1b[200~--one\rtwo \x1b\x1b[201~", r"--one.*\n.*two")
        os.write(window.child.child_fd, b"\xff")
        window.wait("two .*\ufffd")
        press(window, "\t", "┏━ Agent")
        press(window, "absent", "┃ absent")
        press(window, "\r", r"task new login-2: failed.*absent")


def test_the_screen_comes_back_after_a_command_had_the_terminal(shop):
    shutil.rmtree(shop.data / "sandboxes" / add_task(shop, "login").sandbox_id)
    with top(shop) as window:
        window.wait("login")
        press(window, "j", r"^> +login")
        window.child.send("t")
        window.wait(r'"login" was removed[\s\S]*Press Enter')
        window.screen.reset()
        press(window, "\r", r"^> +login[\s\S]*q quit")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal(shop, number):
    with top(shop) as window:
        window.wait("There is no task")
        assert not window.child.getecho()
        window.child.kill(number)
        assert window.finish() == 128 + number and "\x1b[?1049l\x1b[?25h" in window.raw
        assert termios.tcgetattr(window.child.child_fd)[3] & termios.ECHO


def test_it_ends_with_its_terminal(shop):
    with top(shop) as window:
        window.wait("There is no task")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), window.child.child_fd)
        wait_for(lambda: not window.child.isalive())
        assert window.child.exitstatus == 128 + signal.SIGHUP


def test_a_huge_output_keeps_its_start_and_its_end(shop):
    Path(add_task(shop, "login").worktree, "new").write_text("".join(f"{n}\n" for n in range(30_000)))
    job = Job(Command("task diff login", ["task", "diff", "login"], "local", str(shop.project)))
    job.wait()
    assert (job.status, len(job.lines)) == (0, 20_201) and {"+0", "+29999"} < set(job.lines)
    assert "lines are left out" in job.lines[20_000]


def test_only_the_live_screen_loads_textual(shop):
    script = "import sys; from sbx.cli.main import dispatch; dispatch(['top']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "sbx.cli.dashboard.layout" in loaded and "textual" not in loaded
