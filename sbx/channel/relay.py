"""Joining a stream to a socket."""

import asyncio

from sbx.channel.frames import MAX_PAYLOAD
from sbx.channel.mux import Stream


async def relay(stream: Stream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy both ways, passing on half-closes, and close both at the end."""

    async def inward() -> None:
        while data := await reader.read(MAX_PAYLOAD):
            await stream.write(data)
        stream.write_eof()

    async def outward() -> None:
        while data := await stream.read():
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()

    sending = asyncio.ensure_future(inward())
    closed = asyncio.ensure_future(stream.closed.wait())

    def break_off(task: asyncio.Future[None]) -> None:
        # When the peer closed first, what it sent before that is still to be delivered.
        if not task.cancelled() and task.exception() and not stream.closed.is_set():
            stream.abort()

    sending.add_done_callback(break_off)
    try:
        await outward()
        await asyncio.wait((sending, closed), return_when=asyncio.FIRST_COMPLETED)
        stream.close()
    except OSError:
        pass
    finally:
        sending.cancel()
        closed.cancel()
        stream.abort()
        writer.close()
