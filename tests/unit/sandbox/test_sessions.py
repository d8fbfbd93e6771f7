"""The client, the supervisor's relay and the guest agent's sessions, running programs on this host."""

import asyncio
import contextlib
import hashlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sbx.audit.log import AuditLog
from sbx.base import paths
from sbx.base.errors import SbxError, UsageError
from sbx.base.process import Process
from sbx.channel import frames, packets
from sbx.config.settings import Settings
from sbx.guest import sessions as guest_sessions
from sbx.guest.link import CALLS, answer
from sbx.guest.spawn import Launch
from sbx.programs.service import Deadlines, SessionService
from sbx.sandbox import client
from sbx.sandbox.server import ControlServer
from sbx.sandbox.sessions import AttachedSession, ExecSpec, Input, exec_program, run_in_guest
from sbx.vm.service import Context, Guest
from tests.support.channel import channel_pair
from tests.support.cli import wait_for
from tests.support.inline import stopped_sandbox


class ProcessGroup:
    """Stands in for the guest's control group, which needs root."""

    def __init__(self, name):
        self.pid = None

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def usage(self):
        return {}

    def ran_out_of_memory(self):
        return False

    def release(self):
        return True


def in_guest(argv, user, cwd, env, label):
    return Launch(argv, 0, 0, cwd, {"PATH": os.defpath, "USER": user} | env)


def spawn(launch, group, streams):
    group.pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", 'cd "$0" && exec "$@"', launch.cwd, *launch.argv],
        launch.env,
        file_actions=[(os.POSIX_SPAWN_DUP2, handle, number) for number, handle in enumerate(streams)],
        setsid=True,
    )
    return group.pid


async def serve_as_guest(stream, op):
    with contextlib.closing(stream), contextlib.suppress(ConnectionError, LookupError):
        args = frames.parse((await packets.read(stream.read_exactly))[1])
        if op == "exec":
            await guest_sessions.execute(stream, **args)
        else:
            await answer(stream, await CALLS[op](**args))


@pytest.fixture
def sandbox(folders, monkeypatch):
    monkeypatch.setattr(guest_sessions, "ControlGroup", ProcessGroup)
    monkeypatch.setattr("sbx.guest.spawn.spawn", spawn)
    monkeypatch.setattr("sbx.guest.spawn.in_guest", in_guest)
    monkeypatch.setattr(os, "setpriority", lambda *_: None)
    made, done = stopped_sandbox(), threading.Event()
    paths.private(made.run_dir)
    listener = socket.create_server(str(client.socket_path(made)), family=socket.AF_UNIX)

    async def supervise(audit):
        context = Context(made, Settings(), audit)
        host, _ = channel_pair(
            None, lambda stream, header: context.spawn(serve_as_guest(stream, header["op"]))
        )
        context.guest = Guest(host)
        server = ControlServer(made, SessionService(context))
        serving = asyncio.create_task(server.serve(listener))
        await asyncio.to_thread(done.wait)
        server.close()
        await serving

    with AuditLog(made.id, made.name) as audit, ThreadPoolExecutor(1) as pool:
        supervising = pool.submit(asyncio.run, supervise(audit))
        yield made
        done.set()
        supervising.result()


def test_a_program_gets_its_settings_and_its_outputs_stay_apart(sandbox):
    script, name = 'cat; echo "$USER $PWD $NAME" >&2; exit 3', os.fsdecode(b"caf\xe9")
    done = run_in_guest(
        sandbox, ["sh", "-c", script], user="ann", cwd="/usr", env={"NAME": name}, stdin=b"in"
    )
    assert tuple(done) == (3, b"in", b"ann /usr caf\xe9\n")


def test_the_hosts_sleep_counts_against_a_timeout_unless_it_is_left_out(sandbox, monkeypatch):
    specs = (ExecSpec(["cat"], "/", timeout=600, counts_sleep=each) for each in (False, True))
    spared, ordinary = (AttachedSession(*exec_program.open(sandbox, each)) for each in specs)
    with spared, ordinary:
        wall_clock = time.time
        monkeypatch.setattr(time, "time", lambda: wall_clock() + 3600)
        assert ordinary.relay(Input(None, lambda _: time.sleep(0.05)), print).reason == "timeout"
        assert Deadlines.of(sandbox).left(spared.id) > 0  # for the next supervisor too
        assert spared.relay(Input.of(b""), print).reason == "exit"
    spec = ExecSpec(["sleep", "600"], "/", timeout=0.1, counts_sleep=False)
    with AttachedSession(*exec_program.open(sandbox, spec)) as session:
        assert session.relay(Input.of(b""), print).reason == "timeout"


def test_large_input_and_arguments(sandbox):
    data = os.urandom(1 << 20) * 50
    done = run_in_guest(sandbox, ["sha256sum"], cwd="/", stdin=data)
    assert done.stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()
    words = ["é" * (32 << 10)] * 16
    assert run_in_guest(sandbox, ["printf", "%s", *words], cwd="/").stdout == "".join(words).encode()
    with pytest.raises(UsageError, match="too large"):
        run_in_guest(sandbox, ["true", *words, *words], cwd="/")


def test_many_threads_share_a_sandbox(sandbox):
    inputs = [b"%d" % number * 100_000 for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        assert (
            list(pool.map(lambda data: run_in_guest(sandbox, ["cat"], cwd="/", stdin=data).stdout, inputs))
            == inputs
        )


@pytest.mark.parametrize("how", ["signal", "disconnect"])
def test_another_thread_ends_a_program_and_its_children(sandbox, how):
    printed, spec = [], ExecSpec(["sh", "-c", "sleep 60 & echo $!; wait"], "/")
    with ThreadPoolExecutor(1) as pool, AttachedSession(*exec_program.open(sandbox, spec)) as session:
        relaying = pool.submit(session.relay, Input.of(b""), lambda _, data: printed.append(data))
        child = Process.of(int(wait_for(lambda: printed)[0]))
        assert child.alive()
        if how == "signal":
            session.signal(signal.SIGTERM)
            assert relaying.result(20).status == 128 + signal.SIGTERM
        else:
            session.disconnect()
            assert isinstance(relaying.exception(20), SbxError)
        wait_for(lambda: not child.alive())
