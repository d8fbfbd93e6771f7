import asyncio
import json
import os
import socket
import stat
from types import SimpleNamespace

import pytest

from sbx.channel import packets
from sbx.errors import SbxError
from sbx.state import paths
from sbx.supervisor import client
from sbx.supervisor.server import Server
from tests.support.cli import wait_for
from tests.support.inline import stopped_sandbox


def served(sandbox, ask):
    """Runs `ask` while the machine is running. Returns its result, and whether the server left."""

    async def greet(call):
        return f"hello {call.args['name']}"

    async def crash(_):
        raise KeyError("oops")

    async def main():
        lifecycle = SimpleNamespace(running=True, changing=False)
        server = Server(sandbox, SimpleNamespace(lifecycle=lifecycle, table={"greet": greet, "crash": crash}))
        paths.private(sandbox.run_dir)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(client.socket_path(sandbox)))
        listener.listen()
        serving = asyncio.create_task(server.serve(listener))
        try:
            return await asyncio.to_thread(ask), not client.socket_path(sandbox).exists()
        finally:
            server.leave()
            await serving

    return asyncio.run(main())


def test_another_user_gets_no_answer(folders, monkeypatch):
    sandbox = stopped_sandbox()
    assert served(sandbox, lambda: client.call(sandbox, "greet", name="you")) == ("hello you", False)
    monkeypatch.setattr("sbx.supervisor.server.os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    with pytest.raises(SbxError, match="went away"):
        served(sandbox, lambda: client.call(sandbox, "greet", name="you"))


def test_a_cli_of_another_protocol_makes_the_supervisor_hand_over(folders):
    sandbox = stopped_sandbox()

    def ask():
        with client.Connection(sandbox) as connection, pytest.raises(client.NotRunningError):
            request = {"protocol": client.PROTOCOL + 1, "op": "greet", "args": {}}
            connection.send(packets.REQUEST, json.dumps(request).encode())
            connection.receive()

    assert served(sandbox, ask) == (None, True)


@pytest.mark.parametrize(("op", "said"), [("crash", "unexpected KeyError"), ("newer", "older sbx")])
def test_a_failed_request_is_explained_and_harms_no_other(folders, op, said):
    sandbox = stopped_sandbox()

    def ask():
        with pytest.raises(SbxError, match=said):
            client.call(sandbox, op)
        return client.call(sandbox, "greet", name="again")

    assert served(sandbox, ask) == ("hello again", False)


def test_a_real_supervisor_is_private_and_leaves_when_it_has_no_machine(folders):
    sandbox = stopped_sandbox()
    connection, _ = client.engage(sandbox, "stop", {})
    connection.socket.close()
    assert stat.S_IMODE(paths.runtime_dir().stat().st_mode) == 0o700
    wait_for(lambda: not sandbox.run_dir.exists())
