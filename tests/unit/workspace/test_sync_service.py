"""The supervisor's part of a sync, with the guest's real program on a folder of this machine."""

import asyncio
import contextlib
import os
import socket
import sys
from types import SimpleNamespace

from sbx.audit.log import AuditLog
from sbx.channel.mux import relay
from sbx.config.settings import load_settings
from sbx.vm.service import Context
from sbx.workspace.sync.service import SyncService
from tests.support.channel import channel_pair


@contextlib.asynccontextmanager
async def supervised(pair):
    """The context of a supervisor that has yet to bind its sync."""
    pair.close()
    context = Context(pair.record, load_settings(), AuditLog(pair.record.id, pair.record.name))
    servers = []

    async def serve(stream):
        near, far = socket.socketpair()
        with far:
            program = [sys.executable, "-S", "-m", "sbx.tree.serving", str(pair.guest), str(os.geteuid())]
            servers.append(await asyncio.create_subprocess_exec(*program, stdin=far, env=pair.sbx.env))
        await relay(stream, *await asyncio.open_unix_connection(sock=near))

    async def open_stream(operation, root):
        return None, host.open({})

    host, _ = channel_pair(None, lambda stream, header: context.spawn(serve(stream)))
    context.guest, context.services = SimpleNamespace(open=open_stream), [SyncService(context)]
    try:
        yield context
    finally:
        await context.service(SyncService).release()
        await context.cancel_tasks()
        for server in servers:
            await server.wait()
        context.audit.close()


async def command(context, said):
    """What a supervisor does before and after a program."""
    await context.flush()
    context.emit("program-starting", notice=said.append)
    await context.flush()
    return said


def test_each_command_is_told_once_while_the_project_is_moved(pair):
    async def scenario():
        async with supervised(pair) as context:
            await context.service(SyncService).bind()
            assert await command(context, []) == []
            moved = pair.host.rename(pair.sbx.top / "moved")
            for _ in range(2):
                [warning] = await command(context, [])
                assert "not being synced" in warning and "`sbx relocate shop`" in warning
            moved.rename(pair.host)
            assert await command(context, []) == []

    asyncio.run(scenario())


def test_the_command_that_starts_the_sandbox_is_not_told_twice(pair):
    async def scenario():
        async with supervised(pair) as context:
            pair.host.rename(pair.sbx.top / "moved")
            said = []
            context.notice = said.append
            await context.service(SyncService).bind()
            [warning] = await command(context, said)
            assert "`sbx relocate shop`" in warning

    asyncio.run(scenario())
