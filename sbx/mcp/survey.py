"""Lists what a server offers, outside the supervisor. Importing this loads the MCP SDK."""

import asyncio

from mcp import MCPError

from sbx.config.settings import Settings
from sbx.errors import SbxError
from sbx.mcp.launch import Launch
from sbx.mcp.pins import Offer
from sbx.mcp.upstream import Upstream
from sbx.secrets.scrub import Scrubber


def survey(name: str, launch: Launch, settings: Settings, questions: frozenset[str]) -> Offer:
    """Start the server, list its tools and end it. Some offer more to a client that takes `questions`."""

    async def ask() -> Offer:
        upstream = Upstream(name, launch, settings, Scrubber(), questions)
        try:
            await upstream.handshake()
            return Offer(await upstream.listing("tools/list", "tools", "name"), upstream.instructions)
        finally:
            upstream.close("was stopped")
            await asyncio.wait([upstream.task])

    try:
        return asyncio.run(ask())
    except MCPError as error:
        hint = f"`sbx mcp ls` shows how it is started; `sbx mcp add --replace {name} ...` changes that"
        if f"`sbx mcp login {name}" in error.message:
            hint = "then run this again"
        raise SbxError(error.message, hint) from None
