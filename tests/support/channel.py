"""Both ends of a channel in one process."""

import asyncio

from sbx.channel.mux import Mux


def channel_pair(accept, guest_accept=lambda stream, header: stream.abort()):
    """(host, guest). `accept(stream, header)` gets the streams that the guest opens."""
    loop = asyncio.get_running_loop()
    host = Mux(lambda data: loop.call_soon(guest.feed, data), accept, is_host=True)
    guest = Mux(lambda data: loop.call_soon(host.feed, data), guest_accept, is_host=False)
    return host, guest
