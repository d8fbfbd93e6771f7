"""Host hooks, as real programs."""

import asyncio
import json
import os
import subprocess
from typing import get_args

import pytest
import uvloop

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.cli.config import Event
from sbx.config.settings import HookSettings, Settings
from sbx.environment import service as environment_service
from sbx.environment.hooks import EVENTS, hook_path
from sbx.sandbox.setup import RUN_COMMAND
from sbx.vm.service import Context
from tests.support.cli import wait_for
from tests.support.inline import cli, stopped_sandbox

DENIAL = {"id": "1", "host": "a.test", "port": 443, "hint": "$(touch ~/owned) <b>"}


@pytest.fixture
def service(folders):
    context = Context(stopped_sandbox(workspace="mount"), Settings(), None)
    made = environment_service.HookService(context)
    made.notices = []
    context.notice = made.notices.append
    return made


def write_hook(name, body, mode=0o700, first_line="#!/bin/sh\n"):
    paths.private(hook_path(name).parent)
    hook_path(name).write_text(first_line + body)
    hook_path(name).chmod(mode)
    return hook_path(name)


def start(service, adopting=False):
    uvloop.run(service.prepare(adopting))


def announce(service, event, *details):
    async def go():
        for each in details:
            service.on_event(event, each)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    uvloop.run(go())


def start_and_stop(service):
    uvloop.run(service.opened())
    uvloop.run(service.stopped())


def test_a_hook_gets_json_on_stdin_in_an_empty_folder_and_no_key(service, folders, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-value")
    monkeypatch.setenv("PATH", f".:{folders.project}/bin:/usr/bin")
    write_hook("on-denial", 'cat >~/event; env >~/env; { echo "$#"; ls -A; } >~/rest')
    announce(service, "denial", DENIAL)
    event = json.loads((folders.home / "event").read_text())
    assert event.items() >= (DENIAL | {"event": "on-denial", "dropped": 0}).items()
    assert event["sandbox"]["name"] == "shop"
    variables = (folders.home / "env").read_text()
    assert "PATH=/usr/bin\n" in variables
    assert "made-up-value" not in variables
    assert (folders.home / "rest").read_text() == "0\n"


def test_before_start_vetoes_with_its_own_words(service):
    write_hook("before-start", "printf 'not \\033[2Jtoday' >&2; exit 1")
    with pytest.raises(SbxError, match=r"refused the start: not \\x1b\[2Jtoday"):
        start(service)
    start(service, adopting=True)


def test_a_hook_that_overruns_is_killed_with_its_children_and_vetoes(service, folders):
    service.context.settings.hooks = HookSettings(timeout=1)
    write_hook("before-start", "sleep 600 & echo $! >~/child; wait")
    with pytest.raises(SbxError, match="did not end within 1 s"):
        start(service)
    child = Process.of(int((folders.home / "child").read_text()))
    wait_for(lambda: not child.alive())


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"mode": 0o600}, "is not executable"),
        ({"mode": 0o777}, "another user can change"),
        ({"first_line": "#!/bin/sh\r\n"}, "cannot be run"),
    ],
)
def test_a_veto_that_cannot_run_refuses_the_start(service, how, said):
    write_hook("before-start", "true", **how)
    with pytest.raises(SbxError, match=said):
        start(service)


def test_a_hook_never_comes_from_a_workspace(service, folders):
    hook = write_hook("before-start", "touch ~/ran")
    hook.symlink_to(hook.rename(folders.project / "hook"))
    with pytest.raises(SbxError, match="which a sandbox can write"):
        start(service)
    assert not (folders.home / "ran").exists()
    assert cli("hook", "ls", "--json").json[0]["state"] == "refused"


def test_a_misnamed_hook_is_pointed_out(service):
    write_hook("before_start.sh", "false")
    write_hook("on-denial.off", "false")
    start(service)
    assert service.notices == [
        f"warning: the hook {hook_path('before_start.sh')} never runs; rename it to before-start"
    ]


def test_a_flood_of_denials_runs_a_bounded_number_of_hooks(service, folders, monkeypatch):
    monkeypatch.setattr(environment_service, "MAX_WAITING", 3)
    write_hook("on-denial", "cat >>~/events")
    announce(service, "denial", *[DENIAL] * 100)
    events = map(json.loads, (folders.home / "events").read_text().splitlines())
    assert [each["dropped"] for each in events] == [97, 0, 0]


def test_after_stop_runs_once_for_a_vm_that_ran_and_its_failure_only_warns(service):
    write_hook("after-stop", "exit 3")
    uvloop.run(service.stopped())
    assert service.notices == []
    start_and_stop(service)
    uvloop.run(service.stopped())
    assert [each.partition(";")[0] for each in service.notices] == [
        "warning: the after-stop hook failed: status 3"
    ]


@pytest.mark.parametrize(("command", "status"), [("exit 0", 0), ("exit 3", 3), ("false; true", 1)])
def test_a_guest_command_s_status_is_its_own(folders, command, status):
    (folders.home / ".profile").write_text("export SEEN=profile; false")
    (folders.home / ".bash_logout").write_text("false")
    done = subprocess.run(["sh", "-c", RUN_COMMAND, "setup", f"echo $SEEN; {command}"], capture_output=True)
    assert (done.returncode, done.stdout) == (status, b"profile\n")


def test_every_example_works(service, folders, monkeypatch):
    assert set(EVENTS) == set(get_args(Event)) == {path.name for path in paths.shipped("hooks").iterdir()}
    for event in EVENTS:
        cli("hook", "add", event)
    assert "already exists" in cli("hook", "add", "on-denial", status=1).err
    assert {each["state"] for each in cli("hook", "ls", "--json").json} == {"ready"}
    notifier = folders.home / "notify-send"
    notifier.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\" >>~/shown\n")
    notifier.chmod(0o700)
    monkeypatch.setenv("PATH", f"{folders.home}:/usr/bin:{os.environ['PATH']}")

    start(service)
    (folders.project / ".clone-only").touch()
    with pytest.raises(SbxError, match="clone mode only"):
        start(service)
    announce(service, "denial", DENIAL)
    announce(service, "approval-request", {"id": "7", "kind": "egress", "summary": "POST a.test"})
    start_and_stop(service)

    assert service.notices == []
    shown = (folders.home / "shown").read_text()
    assert "a.test:443\n$(touch ~/owned) &lt;b&gt;\n" in shown
    assert "POST a.test\nsbx approve -n shop 7\n" in shown
    assert (folders.home / "sbx-stops.log").read_text().endswith(" shop\n")


def test_the_last_change_of_state_reaches_the_example_though_the_machine_has_ended(service, folders):
    cli("hook", "add", "on-state-change")

    async def go():
        service.on_event("state-change", {"state": "done", "task": "login"})
        await service.context.cancel_tasks()
        await service.release()
        service.on_event("state-change", {"state": None, "task": None})
        await service.stopped()

    uvloop.run(go())
    lines = (folders.top / "state/sbx-states.log").read_text().splitlines()
    assert [line.split()[2:] for line in lines] == [["login", "done"], ["shop", "stopped"]]
