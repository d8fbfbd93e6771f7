"""Real sockets on the host's side, and an echo at the far end of an in-process channel."""

import asyncio
import socket

import pytest
import uvloop

from sbx.base.errors import SbxError
from sbx.base.values import parse_port
from sbx.config.settings import Settings
from sbx.ports import service as ports_service
from sbx.ports import step as ports_step
from sbx.vm.service import Context
from tests.support.channel import channel_pair
from tests.support.inline import stopped_sandbox


class EchoOn80:
    def __init__(self, context):
        self.mux = channel_pair(None, lambda stream, header: context.spawn(self.echo(stream)))[0]

    async def echo(self, stream):
        while data := await stream.read():
            await stream.write(data)
        await stream.write(b"bye")
        stream.write_eof()

    async def dial(self, port):
        if port != 80:
            raise SbxError("nothing answers")
        return self.mux.open({})


@pytest.fixture
def run(folders):
    async def go(scenario, text):
        context = Context(stopped_sandbox(), Settings(), None)
        context.guest, notices = EchoOn80(context), []
        context.notice = notices.append
        service = ports_service.PortService(context)
        [port] = ports_step.add(context.sandbox, [parse_port(text)])
        try:
            async with asyncio.timeout(60):
                await scenario(service, port, notices)
        finally:
            await service.release()
            await context.cancel_tasks()

    return lambda scenario, text="0:80": uvloop.run(go(scenario, text))


async def connect(port):
    return await asyncio.open_connection(port.address, port.host_port)


async def established(port):
    reader, writer = await connect(port)
    writer.write(b"x")
    assert await reader.readexactly(1) == b"x"
    return reader, writer


async def is_ended(reader):
    try:
        return await reader.read() == b""
    except ConnectionResetError:
        return True


def test_bytes_and_half_closes_pass_both_ways(run):
    async def scenario(service, port, notices):
        await service.opened()
        reader, writer = await connect(port)
        data = bytes(range(256)) * 8192
        writer.write(data)
        writer.write_eof()
        assert await reader.read() == data + b"bye"
        assert service.busy()

    run(scenario)


def test_nothing_listens_before_admission_or_after_release(run):
    async def scenario(service, port, notices):
        await service.reload()
        with pytest.raises(ConnectionRefusedError):
            await connect(port)
        await service.opened()
        reader, _writer = await established(port)
        await service.release()
        assert await is_ended(reader)
        with pytest.raises(ConnectionRefusedError):
            await connect(port)

    run(scenario)


def test_unpublishing_ends_open_connections(run):
    async def scenario(service, port, notices):
        await service.opened()
        reader, _writer = await established(port)
        ports_step.unpublish(service.context.sandbox, port)
        await service.reload()
        assert await is_ended(reader)
        assert not service.busy()

    run(scenario)


def test_a_port_with_no_server_in_the_guest_hangs_up(run):
    async def scenario(service, port, notices):
        await service.opened()
        reader, _writer = await connect(port)
        assert await is_ended(reader)

    run(scenario, "0:81")


def test_a_port_taken_while_the_sandbox_was_down_warns_and_is_served_once_free(run):
    async def scenario(service, port, notices):
        with socket.create_server((port.address, port.host_port)):
            await service.opened()
        assert f"{port.endpoint} is already in use" in notices[0]
        await service.reload()
        await established(port)

    run(scenario)


def test_connections_are_bounded(run, monkeypatch):
    async def scenario(service, port, notices):
        await service.opened()
        held = [await established(port) for _ in range(3)]
        reader, _writer = await connect(port)
        assert await is_ended(reader)
        held[0][1].write(b"y")
        assert await held[0][0].readexactly(1) == b"y"

    monkeypatch.setattr(ports_service, "MAX_CONNECTIONS", 3)
    run(scenario)
