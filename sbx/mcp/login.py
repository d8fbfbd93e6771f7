"""Logging in to a remote MCP server, on the host."""

import asyncio
import contextlib
import threading
import webbrowser
from collections.abc import Callable

from mcp import MCPError
from mcp.client import oauth as sdk
from msgspec.structs import replace

from sbx.config.settings import Settings
from sbx.config.units import Duration
from sbx.errors import SbxError
from sbx.mcp import oauth
from sbx.mcp.launch import Launch
from sbx.mcp.servers import ServerConfig
from sbx.mcp.upstream import Upstream
from sbx.secrets.scrub import Scrubber
from sbx.text import one_line

_BROWSER_TIMEOUT = 300
_HINT = "`sbx mcp login --help` shows how to name a client or scopes"


def log_in(
    name: str, server: ServerConfig, launch: Launch, settings: Settings, say: Callable[[str], None]
) -> None:
    """Fills in `server.oauth.issuer`, where a client of the user's own needs it."""
    try:
        asyncio.run(_log_in(name, server, launch, settings, say))
    except sdk.OAuthError as error:
        raise SbxError(one_line(f'MCP server "{name}" {oauth.explain(name, error)}'), _HINT) from None
    except MCPError as error:
        raise SbxError(error.message, _HINT) from None
    finally:
        launch.close()


async def _log_in(
    name: str, server: ServerConfig, launch: Launch, settings: Settings, say: Callable[[str], None]
) -> None:
    assert server.oauth
    client, asked = server.oauth, False

    async def open_url(url: str) -> None:
        say(f"Log in with a browser on this host: {url}")
        # A terminal's browser blocks until it is closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    async def ask(auth: sdk.UserAuth, challenge: sdk.Challenge | None) -> None:
        nonlocal asked
        asked = True
        await sdk.authorize_in_browser(auth, challenge, open_url=open_url, timeout=_BROWSER_TIMEOUT)

    if client.client_id and not (client.issuer or oauth.is_document(client)):
        client.issuer = (
            await oauth.auth_for(server, settings.network).discover()
        ).authorization_server.issuer
        say(f"The client's credentials go to {client.issuer}, and to no other authorization server.")
    auth = launch.auth = oauth.auth_for(server, settings.network, ask)
    patience = Duration(_BROWSER_TIMEOUT + 60)
    settings = replace(settings, mcp=replace(settings.mcp, start_timeout=patience, call_timeout=patience))
    # The server's refusal says which scopes it wants and where to get them, so it is asked first.
    upstream = Upstream(name, launch, settings, Scrubber(), frozenset())
    try:
        await upstream.handshake()
        await upstream.listing("tools/list", "tools", "name")
    finally:
        upstream.close("was stopped")
        await asyncio.wait([upstream.task])
    if not asked:
        await (auth.refresh() if client.machine else auth.authorize())


def revoke(server: ServerConfig, settings: Settings) -> bool:
    """Whether the authorization server took the tokens back."""
    with contextlib.suppress(sdk.OAuthError, SbxError, OSError):
        return asyncio.run(oauth.auth_for(server, settings.network).delete_tokens())
    return False
