import asyncio
import os

import pytest

from sbx.channel import frames, mux
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Mux
from tests.support.channel import channel_pair


async def turns(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


async def pair():
    accepted = []
    _, guest = channel_pair(lambda stream, _: accepted.append(stream))
    return guest, accepted


def test_bulk_data_arrives_whole_and_ends_cleanly():
    data = os.urandom(5_000_000)

    async def main():
        guest, accepted = await pair()
        sending = guest.open({})
        await turns()

        async def send():
            await sending.write(data)
            sending.close()

        task = asyncio.create_task(send())
        received = await accepted[0].read_exactly(len(data))
        await task
        return received, await accepted[0].read()

    assert asyncio.run(main()) == (data, b"")


def test_a_stream_that_is_not_read_holds_up_only_itself():
    async def main():
        guest, accepted = await pair()
        stuck, other = guest.open({}), guest.open({})
        writing = asyncio.create_task(stuck.write(bytes(10 * mux.WINDOW)))
        await other.write(b"key")
        await turns()
        assert not writing.done()
        assert await accepted[1].read() == b"key"
        assert len(await accepted[0].read(10 * mux.WINDOW)) == mux.WINDOW
        writing.cancel()

    asyncio.run(main())


def test_a_reset_delivers_what_was_sent_and_then_an_error():
    async def main():
        guest, accepted = await pair()
        stream = guest.open({})
        await stream.write(b"part")
        stream.abort()
        await turns()
        assert await accepted[0].read() == b"part"
        with pytest.raises(ConnectionResetError):
            await accepted[0].read()

    asyncio.run(main())


def test_short_writes_overtake_bulk_data():
    async def main():
        written = []
        host = Mux(written.append, None, is_host=True)
        bulk, keys = host.open({}), host.open({})
        host.pause()
        writing = asyncio.create_task(bulk.write(bytes(50_000)))
        await turns()
        await keys.write(b"k")
        host.resume()
        await writing
        return [len(frame) - frames.HEADER.size for frame in written[2:]]

    assert asyncio.run(main()) == [1, 50_000]


def host_with_streams():
    accepted, written = [], []
    return Mux(written.append, lambda stream, _: accepted.append(stream), is_host=True), accepted, written


def test_a_flood_of_streams_is_cut_off():
    host, accepted, written = host_with_streams()
    for number in range(2, 2 * (mux.MAX_STREAMS + 100) + 2, 2):
        host.feed(frames.encode(frames.OPEN, number, b"{}"))
    assert len(accepted) == mux.MAX_STREAMS
    assert [frame[0] for frame in written] == [frames.RESET] * 100


def test_a_peer_that_sends_but_never_reads_is_dropped():
    host, _, written = host_with_streams()
    host.pause()
    with pytest.raises(ProtocolError, match="does not read"):
        for number in range(2, 1_000_000, 2):
            host.feed(frames.encode(frames.OPEN, number, b"{}"))
    assert sum(map(len, written)) < 1 << 20


@pytest.mark.parametrize(
    "breach",
    [
        frames.encode(frames.DATA, 2, bytes(mux.WINDOW + 1)),
        frames.encode(frames.EOF, 2) + frames.encode(frames.DATA, 2, b"late"),
        frames.encode(frames.CREDIT, 2, b"\xff\xff\xff\xff"),
        frames.encode(frames.CREDIT, 2, b"\1"),
        frames.encode(frames.OPEN, 2, b"{}"),
        frames.encode(frames.OPEN, 3, b"{}"),
        frames.encode(frames.OPEN, 4, b'{"host":"%s"}' % (b"a" * frames.MAX_OPEN)),
    ],
    ids=["window", "after-end", "credit", "short-credit", "reopened", "our-number", "long-header"],
)
def test_a_breach_of_the_rules_ends_the_channel(breach):
    host, _, _ = host_with_streams()
    host.feed(frames.encode(frames.OPEN, 2, b"{}"))
    with pytest.raises(ProtocolError):
        host.feed(breach)
