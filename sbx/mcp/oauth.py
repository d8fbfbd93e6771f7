"""OAuth towards remote MCP servers, with the SDK's client. Only `sbx mcp login` ever opens a browser."""

import asyncio
import contextlib
import logging
import shlex
import threading
import time
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

import httpx2
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp import MCPError
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.base.files import locked
from sbx.base.text import one_line
from sbx.config import formats
from sbx.config.settings import NetworkSettings
from sbx.http.transports import AsyncTransport
from sbx.mcp.servers import OAuthClient, ServerConfig
from sbx.secrets import store as secrets

# These libraries would log guest and server data without any limit, and URLs that contain keys.
# Every use of them for MCP imports this module.
for _library in ("mcp", "httpx2", "httpcore2", "sse_starlette"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)

BROWSER_TIMEOUT = 300
_LOGIN_HINT = "`sbx mcp login --help` shows how to name a client or scopes"


class _Stored(msgspec.Struct):
    version: Literal[1] = 1
    # By the SDK's key: its value, and when that expires.
    values: dict[str, tuple[str, float | None]] = {}


class TokenStore:
    """One server's tokens. All sandboxes and commands share them, so each is refreshed once."""

    def __init__(self, server: ServerConfig) -> None:
        assert server.oauth
        self._backend, self._slot = secrets.backend(server.oauth.backend), f"mcp-login.{server.id}"

    def _read(self) -> dict[str, tuple[str, float | None]]:
        try:
            stored = msgspec.json.decode(self._backend.get(self._slot) or "{}", type=_Stored)
        except msgspec.DecodeError:
            raise SbxError("the stored login cannot be read", "`sbx mcp logout` removes it") from None
        return {key: each for key, each in stored.values.items() if each[1] is None or each[1] > time.time()}

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return (await asyncio.to_thread(self._read)).get(str(key), (None,))[0]

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await asyncio.to_thread(self._swap, str(key), expected, value, ttl)

    def _swap(self, key: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        with locked(paths.data_dir() / ".mcp-login.lock"):
            values = self._read()
            if values.pop(key, (None,))[0] != expected:
                return False
            if value is not None:
                values[key] = (value, None if ttl is None else time.time() + ttl)
            self._backend.put(self._slot, msgspec.json.encode(_Stored(values=values)).decode())
            return True

    def clear(self) -> None:
        with locked(paths.data_dir() / ".mcp-login.lock"):
            self._backend.delete(self._slot)


def auth_for(
    server: ServerConfig, network: NetworkSettings, handler: oauth.AuthorizationHandler | None = None
) -> oauth.UserAuth:
    """Blocks while it reads the client's secret."""
    assert server.url and server.oauth
    client = server.oauth
    document = client.client_id if _is_document(client) else None
    redirect = f"http://localhost:{client.callback_port}/callback" if client.callback_port else None
    try:
        settings = oauth.ServerSettings(
            client=None if document else _registered(client),
            client_registration="metadata_document" if document else "auto",
            issuer=client.issuer,
            skip_issuer_metadata_validation=client.lax_issuer,
            grant=oauth.client_credentials if client.machine and client.issuer else None,
            scopes=client.scopes if client.machine else client.scopes or None,
            redirect_uri=redirect,
            # The user registered this client, and its address, for this one authorization server.
            allow_fixed_redirect_uri=bool(client.client_id or client.callback_port),
        )
        app = oauth.OAuthApp(
            "sbx",
            store=TokenStore(server),
            authorization_handler=handler,
            client_metadata_url=document,
            server_settings={server.url: settings},
            http_client_factory=lambda: httpx2.AsyncClient(
                transport=AsyncTransport(network), trust_env=False
            ),
        )
    except ValueError as error:
        raise SbxError(f"the login's settings are not valid: {error}", "see `sbx mcp login --help`") from None
    return app.auth(server.url, user_id="local")


def _is_document(client: OAuthClient) -> bool:
    return (client.client_id or "").startswith("https://")


def _registered(client: OAuthClient) -> oauth.RegisteredClient | None:
    if not (client.client_id and client.issuer):
        return None
    key = client.private_key
    return oauth.RegisteredClient(
        issuer=client.issuer,
        client_id=client.client_id,
        client_secret=secrets.read(secrets.require(client.client_secret)) if client.client_secret else None,
        assertion_provider=_assertions(client.client_id, Path(key)) if key else None,
    )


def _assertions(client_id: str, path: Path) -> oauth.AssertionProvider:
    try:
        key = load_pem_private_key(pem := formats.read(path), None)
    except (ValueError, TypeError):
        raise SbxError(f"{path} holds no unencrypted private key", "give an RSA or EC key as PEM") from None
    algorithm = f"ES{min(key.key_size, 512)}" if isinstance(key, ec.EllipticCurvePrivateKey) else "RS256"
    return SignedJWTParameters(
        issuer=client_id, subject=client_id, signing_key=pem.decode("utf-8-sig"), signing_algorithm=algorithm
    ).create_assertion_provider()


async def log_in(
    name: str,
    server: ServerConfig,
    network: NetworkSettings,
    connect: Callable[[oauth.UserAuth], Awaitable[object]],
) -> None:
    """Fills in `server.oauth.issuer`, where a client of the user's own needs it."""
    assert server.oauth
    client, asked = server.oauth, False

    async def open_url(url: str) -> None:
        events.notice(f"Log in with a browser on this host: {url}")
        # A terminal's browser blocks until it is closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    async def ask(auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
        nonlocal asked
        asked = True
        await oauth.authorize_in_browser(auth, challenge, open_url=open_url, timeout=BROWSER_TIMEOUT)

    try:
        if client.client_id and not (client.issuer or _is_document(client)):
            issuer = client.issuer = (await auth_for(server, network).discover()).authorization_server.issuer
            events.notice(f"The client's credentials go to {issuer}, and to no other authorization server.")
        auth = auth_for(server, network, ask)
        # The server's refusal says which scopes it wants and where to get them, so it is asked first.
        await connect(auth)
        if not asked:
            await (auth.refresh() if client.machine else auth.authorize())
    except oauth.OAuthError as error:
        raise SbxError(one_line(f'MCP server "{name}" {explain(name, error)}'), _LOGIN_HINT) from None
    except MCPError as error:
        raise SbxError(error.message, _LOGIN_HINT) from None


def drop_tokens(name: str, server: ServerConfig, network: NetworkSettings) -> None:
    """They are deleted even if the authorization server does not take them back."""
    outcome = "deleted, but not revoked"
    with contextlib.suppress(oauth.OAuthError, SbxError, OSError):
        if asyncio.run(auth_for(server, network).delete_tokens()):
            outcome = "deleted and revoked"
    TokenStore(server).clear()
    events.notice(f'The tokens of "{name}" are {outcome}.')


def explain(name: str, error: oauth.OAuthError) -> str:
    """Completes "the server ..."."""
    command = f"sbx mcp login {name}"
    if isinstance(error.__cause__, SbxError):
        return f"cannot use its login: {error.__cause__.message} ({error.__cause__.hint})"
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return f"takes only registered clients: `{command} --client-id ID --client-secret SECRET`"
    if error.reason == "issuer_mismatch":
        return f"breaks a rule of OAuth: {error}; if you trust it, run `{command} --lax-issuer`"
    if not isinstance(error, oauth.AuthorizationRequiredError):
        return f"could not be logged in to: {error}"
    if error.challenge and error.challenge.insufficient_scope:
        flags = shlex.join(word for scope in error.challenge.scopes[:10] for word in ("--scope", scope))
        return f"wants more permission: run `{command} {flags}` on the host"
    return f"wants a login: run `{command}` on the host"
