"""The supervisor's services for programs, with a guest that only answers."""

import asyncio
import base64
from types import SimpleNamespace

import msgspec
import pytest

from sbx import api
from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.channel import packets
from sbx.config.settings import Settings
from sbx.mcp.service import McpService
from sbx.policy.service import PolicyService
from sbx.programs import watcher
from sbx.programs.activity import Activity, StoredActivity
from sbx.programs.service import SessionService
from sbx.programs.states import Run
from sbx.sandbox.record import TaskRef
from sbx.sandbox.sessions import ExecSpec
from sbx.vm.records import Machine
from sbx.vm.service import Context, Guest
from tests.support.inline import stopped_sandbox

TASK = TaskRef("login", "/shop")


class Answers(Guest):
    def __init__(self, is_old=False):
        self.is_old, self.exit, self.listed = is_old, asyncio.Queue(), []
        self.mux = SimpleNamespace(closed=False)

    async def open(self, op, **args):
        output = asyncio.StreamReader()
        output.feed_data(packets.encode(packets.EXIT, b'{"status": 0}'))
        stream = SimpleNamespace(close=lambda: None, lost=False, read_exactly=output.readexactly)
        if op == "glance" and self.is_old:
            raise SbxError("in the guest: no such operation", "")
        if op == "wait":
            return await self.exit.get(), stream
        shown = {"data": base64.b64encode(b"\x1b[H<b>Hello").decode(), "end": 1, "ended": False}
        return self.listed if op == "sessions" else shown, stream


class Supervisor:
    def __init__(self, sandbox, guest):
        self.context = context = Context(sandbox, Settings(), AuditLog(sandbox.id, sandbox.name))
        self.sessions, self.watcher = SessionService(context), watcher.ActivityService(context)
        self.sessions.is_resting, context.guest = self.watcher.is_resting, guest
        context.services = [PolicyService(context), McpService(context), self.sessions, self.watcher]

    async def __aenter__(self):
        await self.watcher.prepare(adopting=True)
        await self.sessions.opened()
        await self.watcher.opened()
        return self

    async def __aexit__(self, *_):
        await self.context.cancel_tasks()
        await self.watcher.release()
        self.context.audit.close()

    async def start(self, agent="claude", detach=True):
        class Caller:
            reader, notice, reply, send = asyncio.StreamReader(), print, print, print

        await self.sessions.execute(ExecSpec([agent], "/", size=(24, 80), detach=detach, label=agent), Caller)

    @property
    def stored(self):
        return StoredActivity.of(self.context.sandbox).activity

    async def until(self, state):
        async with asyncio.timeout(60):
            while self.stored.state != state:
                await asyncio.sleep(0.01)


@pytest.fixture
def notes(folders, monkeypatch):
    made = []
    monkeypatch.setattr(watcher, "notify", lambda context, *texts: made.append(texts))
    return made


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("ending", "state", "title"),
    [
        ({"status": 0}, "done", "has finished"),
        ({"status": 3}, "failed", "has failed: it ended with status 3"),
        ({"status": 143, "reason": "interrupted"}, None, None),
    ],
)
def test_its_end_is_stored_and_told_in_our_own_words(notes, is_old, ending, state, title):
    async def run():
        async with Supervisor(stopped_sandbox(task=TASK), guest := Answers(is_old)) as it:
            await it.start()
            assert it.stored.state == "working" and it.sessions.busy()
            guest.exit.put_nowait(ending)
            await it.until(state)
        assert it.stored.last_output == "<b>Hello"

    asyncio.run(run())
    assert notes == ([(f'The task "login" {title}', "sbx task attach login")] if title else [])


def test_a_user_who_sees_it_end_is_not_told(notes):
    async def run():
        async with Supervisor(stopped_sandbox(), Answers()) as it:
            await it.start(detach=False)
            assert it.stored.state == "done"
            await it.watcher.stopped()

    asyncio.run(run())
    assert notes == []


def test_a_crash_loop_gives_one_notification(notes):
    async def run():
        async with Supervisor(stopped_sandbox(), guest := Answers()) as it:
            for _ in range(5):
                await it.start()
                guest.exit.put_nowait({"status": 1})
                await it.until("failed")

    asyncio.run(run())
    assert notes == [('The agent in "shop" has failed: it ended with status 1', "")]


@pytest.mark.parametrize(("task", "agent"), [(TaskRef("a", "/shop", True), "claude"), (TASK, "shell")])
def test_a_check_and_a_shell_beside_the_agent_are_not_followed(notes, task, agent):
    async def run():
        async with Supervisor(stopped_sandbox(task=task, agent="claude"), Answers()) as it:
            await it.start(agent)
            assert it.stored.state is None and it.sessions.busy()

    asyncio.run(run())


def left_waiting(**fields):
    sandbox, stored = stopped_sandbox(**fields), StoredActivity(session="0" * 8, run=Run(state="waiting"))
    stored.activity = msgspec.structs.replace(stored.activity, state="waiting", since=5, tokens=7)
    stored.store(sandbox)
    return sandbox


@pytest.mark.parametrize("task", [TASK, None])
def test_a_new_supervisor_goes_on_and_only_a_task_may_sleep_under_a_waiting_agent(notes, task):
    async def run():
        guest, about = Answers(), {"argv": [], "user": "", "started": 0, "attached": False, "exit": None}
        guest.listed = [about | {"id": "0" * 8, "label": "claude", "terminal": True}]
        async with Supervisor(left_waiting(task=task), guest) as it:
            assert it.sessions.busy() == (task is None)
            it.context.emit("model-tokens", count=3)
            for more in ({}, {"approval": "a1"}, {"host": "api.anthropic.com", "path": "/v1/mcp_servers"}):
                it.context.audit.record("egress", decision="deny", **more)
        assert (it.stored.state, it.stored.since, it.stored.tokens, it.stored.denials) == (
            "waiting",
            5,
            10,
            1,
        )

    asyncio.run(run())
    assert notes == []


@pytest.mark.parametrize(
    ("machine", "state"),
    [
        ({"started": 1}, "failed"),
        ({"stop_reason": "QEMU was killed"}, "failed"),
        ({"started": 1, "stopping": True}, None),
        ({}, None),
        ({"resume_from": "abc", "stop_reason": "it was idle"}, "waiting"),
    ],
)
def test_a_machine_that_is_gone_needs_no_supervisor_to_say_so(folders, machine, state):
    Machine(**machine).store(sandbox := left_waiting())
    assert api.listing.activity(sandbox.id).state == state


def test_nobody_waits_for_an_agent_that_was_suspended_at_work(folders):
    Machine(resume_from="abc").store(sandbox := stopped_sandbox())
    StoredActivity(activity=Activity(state="working"), run=Run()).store(sandbox)
    assert api.listing.activity(sandbox.id).state == "waiting"
