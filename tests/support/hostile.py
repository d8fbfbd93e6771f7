"""All that a guest can send, as functions of bytes. Property tests and the fuzzer both drive them.

Each returns normally if the host stayed within its bounds and raised only the errors that it may.
"""

import asyncio
import contextlib
import json
from types import SimpleNamespace

from sbx.base.errors import SbxError
from sbx.channel import frames, mux, packets
from sbx.channel.frames import ProtocolError
from sbx.programs.service import relay_output
from sbx.sandbox.sessions import Exit, SessionInfo
from sbx.supervisor.starting import Admission
from sbx.vm.service import Context, Guest, Service
from tests.support.channel import channel_pair

# Every type that the host asks a guest for.
ANSWERS = (list[SessionInfo], Exit, bool, int, set[str], dict[str, bytes | None])


def feed_frames(data, cut=7):
    async def feed():
        streams = []
        host = mux.Mux(lambda _: None, lambda stream, _: streams.append(stream), is_host=True)
        streams += [host.open({}), host.open({})]
        with contextlib.suppress(ProtocolError):
            for at in range(0, len(data), cut):
                host.feed(data[at : at + cut])
        assert sum(len(each._received) for each in streams) <= len(streams) * mux.WINDOW
        assert len(host._decoder._buffer) <= frames.HEADER.size + frames.MAX_PAYLOAD + cut

    asyncio.run(feed())


def _guest_that_says(data):
    def accept(stream, _):
        async def say():
            with contextlib.suppress(ConnectionError):
                await stream.write(data)
            stream.write_eof()

        tasks.append(asyncio.create_task(say()))

    tasks = []
    return Guest(channel_pair(lambda stream, _: stream.abort(), accept)[0])


def answer_calls(data):
    """`data` as the whole answer to a call, as its JSON, and as what a running program sends."""
    accepted = packets.encode(packets.RESULT, b"{}")
    client = SimpleNamespace(
        send=lambda kind, _: relayed.append(kind),
        writer=SimpleNamespace(is_closing=lambda: False, drain=lambda: asyncio.sleep(0)),
    )
    relayed = []

    async def ask():
        for said in (data, packets.encode(packets.RESULT, b'{"value":%s}' % data)):
            for kind in ANSWERS:
                with contextlib.suppress(SbxError):
                    await _guest_that_says(said).ask(kind, "anything")
        for said in (data, packets.encode(packets.EXIT, data)):
            with contextlib.suppress(SbxError):
                assert 0 <= (await _guest_that_says(accepted + said).run(["true"])).status <= 255
            with contextlib.suppress(ProtocolError, EOFError):
                await relay_output((await _guest_that_says(accepted + said).open("exec"))[1], client)

    asyncio.run(ask())
    assert not {packets.RESULT, packets.ERROR, packets.NOTICE, packets.EXIT} & set(relayed)


class Recorder(Service):
    def __init__(self, context):
        super().__init__(context)
        self.dialled = []

    def claims(self, host, port):
        return True

    async def connect(self, stream, host, port):
        self.dialled.append((host, port))


class _Agreeable:
    async def call(self, *_, **__):
        return None


async def admitted(service=Recorder, opened=True):
    """An admission with one service, and no machine."""
    context = Context(SimpleNamespace(name="shop"), None, SimpleNamespace())
    context.services = [service(context)]
    admission = Admission(context)
    await admission.bind(_Agreeable(), 1, "0" * 32)
    if opened:
        await admission.open()
    return admission, context.services[0]


def open_stream(header):
    async def attempt():
        admission, recorder = await admitted()
        host = mux.Mux(lambda _: None, admission.accept, is_host=True)
        with contextlib.suppress(ProtocolError):
            host.feed(frames.encode(frames.OPEN, 2, header))
        await asyncio.sleep(0)
        return recorder.dialled

    dialled = asyncio.run(attempt())
    for host, port in dialled:
        assert type(host) is str and 0 < len(host) <= 255 and type(port) is int and 0 < port < 65536
        assert json.loads(header)["host"] == host
    return dialled
