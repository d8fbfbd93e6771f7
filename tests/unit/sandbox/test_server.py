import asyncio
import json
import os
import signal
import socket
import stat
import subprocess
import threading
from types import SimpleNamespace

import pytest

from sbx.agents.records import prepare_agent
from sbx.base import events, paths
from sbx.base.errors import NotFoundError, NotRunningError, SbxError, UsageError
from sbx.channel import packets
from sbx.sandbox import client, wire
from sbx.sandbox.server import ControlServer, answers
from sbx.sandbox.sessions import exec_program
from sbx.vm.calls import remove_snapshot, stop_machine, suspend_machine
from tests.support.cli import wait_for
from tests.support.inline import stopped_sandbox


class Greeter:
    @answers(suspend_machine)
    def suspend(self):
        raise KeyError("oops")

    @answers(remove_snapshot)
    async def remove(self, label, purge):
        raise NotFoundError(f"there is no {label}", "look again")

    @answers(prepare_agent)
    def greet(self, name, personal, briefing, notice):
        notice("greeting")
        return [f"hello {name}"]

    @answers(exec_program)
    def execute(self, spec):
        return "started"


def served(sandbox, ask):
    """Runs `ask` while the socket is served. Returns its result, and whether the server left."""

    async def main():
        server = ControlServer(sandbox, Greeter())
        paths.private(sandbox.run_dir)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(client.socket_path(sandbox)))
        listener.listen()
        serving = asyncio.create_task(server.serve(listener))
        try:
            return await asyncio.to_thread(ask), not client.socket_path(sandbox).exists()
        finally:
            server.close()
            await serving

    return asyncio.run(main())


def greet(sandbox, name):
    return prepare_agent(sandbox, name, None, "")


def send_raw(sandbox, envelope):
    with client.Connection(sandbox) as connection:
        connection.send(packets.REQUEST, json.dumps(envelope).encode())
        connection.receive()


def test_another_user_gets_no_answer(folders, monkeypatch):
    sandbox = stopped_sandbox()
    assert served(sandbox, lambda: greet(sandbox, "you")) == (["hello you"], False)
    monkeypatch.setattr("sbx.sandbox.server.os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    with pytest.raises(SbxError, match="went away"):
        served(sandbox, lambda: greet(sandbox, "you"))


def test_a_cli_of_another_protocol_makes_the_supervisor_hand_over(folders):
    sandbox = stopped_sandbox()

    def ask():
        with pytest.raises(NotRunningError):
            send_raw(sandbox, {"protocol": wire.PROTOCOL + 1, "op": "greet", "args": {}})

    assert served(sandbox, ask) == (None, True)


@pytest.mark.parametrize("has_machine", [False, True])
def test_a_call_that_starts_nothing_replaces_a_supervisor_that_leaves_its_machine(folders, has_machine):
    sandbox = stopped_sandbox()
    request = wire.Request(client.apply_changes.name, {})

    def leave(listener):
        with listener, listener.accept()[0] as caller:
            wire.receive(caller)
            client.socket_path(sandbox).unlink()
            wire.send(caller, packets.ERROR, wire.encode(client.not_running(sandbox)))

    paths.private(sandbox.run_dir)
    listener = socket.create_server(str(client.socket_path(sandbox)), family=socket.AF_UNIX)
    threading.Thread(target=leave, args=(listener,)).start()
    # No record says that this machine runs, so a supervisor that takes it over ends it.
    with subprocess.Popen(["sh", "-c", "read _", f"{sandbox.run_dir}/"], stdin=subprocess.PIPE) as jail:
        if has_machine:
            (sandbox.run_dir / "jail.pid").write_text(str(jail.pid))
            client.connect(sandbox, request, may_start=False)[0].close()
            assert jail.poll() == -signal.SIGKILL
            stop_machine(sandbox)
            wait_for(lambda: not sandbox.run_dir.exists())
        else:
            with pytest.raises(NotRunningError):
                client.connect(sandbox, request, may_start=False)
            assert not client.log_path(sandbox).exists()


@pytest.mark.parametrize(
    ("op", "args", "kind", "said"),
    [
        ("suspend", {}, SbxError, "unexpected KeyError"),
        ("newer", {}, UsageError, "has no call `newer`"),
        ("snapshot.remove", {"label": "old", "purge": False}, NotFoundError, "there is no old"),
        ("snapshot.remove", {}, UsageError, "missing a required argument: 'label'"),
        ("snapshot.remove", {"label": 1, "purge": False}, UsageError, "malformed: label"),
        ("suspend", {"forse": True}, UsageError, "unexpected keyword argument 'forse'"),
        ("suspend", {"sandbox": "other"}, UsageError, "malformed.*sandbox"),
        ("exec", {"spec": {"argv": [], "cwd": "/"}}, UsageError, "`exec` request is malformed.*argv"),
        ("suspend", [], UsageError, "that is not a valid request"),
    ],
)
def test_a_failed_request_is_explained_and_harms_no_other(folders, op, args, kind, said):
    sandbox = stopped_sandbox()

    def ask():
        with pytest.raises(SbxError, match=said) as caught:
            send_raw(sandbox, {"protocol": wire.PROTOCOL, "op": op, "args": args})
        return type(caught.value), greet(sandbox, "again")

    assert served(sandbox, ask) == ((kind, ["hello again"]), False)


def test_names_that_are_not_utf8_cross_and_notices_become_events(folders):
    sandbox, name, heard = stopped_sandbox(), os.fsdecode(b"caf\xe9"), []
    with events.listening(heard.append):
        assert served(sandbox, lambda: greet(sandbox, name)) == ([f"hello {name}"], False)
    assert heard == [events.Event("notice", "greeting")]


def test_a_real_supervisor_is_private_and_is_reaped_when_it_has_no_machine(folders):
    sandbox, descriptors = stopped_sandbox(), set(os.listdir("/proc/self/fd"))
    threads = set(threading.enumerate())
    with stop_machine.open(sandbox)[0]:
        assert stat.S_IMODE(paths.runtime_dir().stat().st_mode) == 0o700
    wait_for(lambda: not sandbox.run_dir.exists())
    wait_for(lambda: threads.issuperset(threading.enumerate()))
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
