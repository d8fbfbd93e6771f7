"""OAuth towards remote MCP servers, with the SDK's client. Only `sbx mcp login` ever opens a browser."""

import asyncio
import shlex
from pathlib import Path

import httpx2
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from sbx.base.errors import SbxError
from sbx.config import formats
from sbx.config.settings import NetworkSettings
from sbx.http.transports import AsyncTransport
from sbx.mcp.servers import OAuthClient, ServerConfig, TokenStore
from sbx.secrets import store as secrets


class _AsyncStore:
    def __init__(self, server: ServerConfig) -> None:
        self._tokens = TokenStore(server)

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return await asyncio.to_thread(self._tokens.get, str(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await asyncio.to_thread(self._tokens.compare_and_set, str(key), expected, value, ttl)


def auth_for(
    server: ServerConfig, network: NetworkSettings, handler: oauth.AuthorizationHandler | None = None
) -> oauth.UserAuth:
    """Blocks while it reads the client's secret."""
    assert server.url and server.oauth
    client = server.oauth
    document = client.client_id if is_document(client) else None
    try:
        settings = oauth.ServerSettings(
            client=None if document else _registered(client),
            client_registration="metadata_document" if document else "auto",
            issuer=client.issuer,
            skip_issuer_metadata_validation=client.lax_issuer,
            grant=oauth.client_credentials if client.machine and client.issuer else None,
            scopes=client.scopes if client.machine else client.scopes or None,
            redirect_uri=f"http://localhost:{client.callback_port}/callback"
            if client.callback_port
            else None,
            # The user registered this client, and its address, for this one authorization server.
            allow_fixed_redirect_uri=bool(client.client_id or client.callback_port),
        )
        app = oauth.OAuthApp(
            "sbx",
            store=_AsyncStore(server),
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


def is_document(client: OAuthClient) -> bool:
    return (client.client_id or "").startswith("https://")


def _registered(client: OAuthClient) -> oauth.RegisteredClient | None:
    if not (client.client_id and client.issuer):
        return None
    return oauth.RegisteredClient(
        issuer=client.issuer,
        client_id=client.client_id,
        client_secret=secrets.read(secrets.require(client.client_secret)) if client.client_secret else None,
        assertion_provider=_assertions(client.client_id, Path(client.private_key))
        if client.private_key
        else None,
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
