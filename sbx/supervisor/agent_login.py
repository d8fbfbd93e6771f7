"""Letting the host's browser finish a sign-in that an agent started in the guest."""

import asyncio
import contextlib

from sbx.agents.profile import Login
from sbx.channel.relay import relay
from sbx.errors import SbxError
from sbx.supervisor.guest import Guest

WINDOW = 30 * 60
POLL = 2.0


async def signed_in(guest: Guest, login: Login) -> bool:
    return await guest.ask(bool, "home_holds", path=login.token_file, text=login.token_marker)


async def listen(guest: Guest, port: int) -> asyncio.Server:
    """The port is fixed by the provider. Raises OSError when it is taken."""

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(SbxError):
            await relay(await guest.dial(port), reader, writer)

    return await asyncio.start_server(forward, "127.0.0.1", port)


async def close_after_login(server: asyncio.Server, guest: Guest, login: Login) -> None:
    """Free the port after the login, since the same agent on the host or in another sandbox needs it."""
    with contextlib.closing(server), contextlib.suppress(TimeoutError, SbxError):
        async with asyncio.timeout(WINDOW):
            while not await signed_in(guest, login):
                await asyncio.sleep(POLL)
            # The browser is sent on to a closing page at the same port.
            await asyncio.sleep(POLL)
