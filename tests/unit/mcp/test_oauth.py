"""Logging in to remote servers."""

import asyncio
import json
import sys
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from mcp import MCPError

from sbx.base.errors import SbxError
from sbx.secrets.store import FileBackend
from tests.support.mcp.oauth_client import BROWSER
from tests.support.mcp.rig import command, run, value
from tests.support.upstream import Reply, Server
from tests.unit.mcp.test_remote import streamable


def as_json(content, status=200):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())


@pytest.fixture
def remote(folders, monkeypatch):
    """One server for both parts. A refresh token works once, as with most real ones."""
    state = SimpleNamespace(number=0, valid=True, grants=[], revoked=[])

    def handle(request):
        query, form = dict(parse_qsl(urlsplit(request.target).query)), dict(parse_qsl(request.body.decode()))
        match request.path:
            case "/.well-known/oauth-protected-resource/mcp":
                return as_json({"resource": f"{url}/mcp", "authorization_servers": [url]})
            case "/.well-known/oauth-authorization-server":
                names = ("authorization", "token", "registration", "revocation")
                methods = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
                return as_json(
                    {"issuer": url, **methods, **{f"{each}_endpoint": f"{url}/{each}" for each in names}}
                )
            case "/registration":
                return as_json(request.json() | {"client_id": "one"}, 201)
            case "/authorization":
                back = urlencode({"code": "c", "state": query["state"]})
                return Reply(302, {"Location": f"{query['redirect_uri']}?{back}"})
            case "/revocation":
                state.revoked.append(form["token"])
                return Reply()
            case "/token" if form.get("refresh_token") in (None, f"made-up-refresh-{state.number}"):
                state.grants.append(form["grant_type"])
                state.number, state.valid = state.number + 1, True
                tokens = {f"{kind}_token": f"made-up-{kind}-{state.number}" for kind in ("access", "refresh")}
                return as_json(tokens | {"token_type": "Bearer", "expires_in": 3600})
            case "/mcp" if (
                state.valid and request.headers["Authorization"] == f"Bearer made-up-access-{state.number}"
            ):
                return streamable(request)
            case "/mcp":
                return Reply(401, {"WWW-Authenticate": "Bearer"})
        return as_json({"error": "invalid_grant"}, 400)

    server = Server(handle, None)
    url = f"http://127.0.0.1:{server.port}"
    folders.env["BROWSER"] = BROWSER
    command("add", "test", "--url", f"{url}/mcp")
    yield state
    server.close()


def test_a_server_that_wants_a_login_says_so(remote):
    with pytest.raises(SbxError, match="wants a login: run `sbx mcp login test`"):
        command("tools", "test")


def test_tokens_are_refreshed_once_for_all_and_never_shown(remote, folders):
    folders("mcp", "login", "test")

    async def scenario(rig):
        await rig.command("grant", "test")
        async with rig.client(mode="2026-07-28") as client:
            remote.valid = False
            others = [asyncio.to_thread(folders, "mcp", "tools", "test") for _ in range(2)]
            said = {"said": "made-up-access-2 made-up-refresh-2"}
            result, *_ = await asyncio.gather(client.call_tool("echo", said), *others)
            assert value(result) == {"said": f"{'*' * 16} {'*' * 17}"}
            await rig.command("logout", "test")
            with pytest.raises(MCPError, match="sbx mcp login test"):
                await client.call_tool("echo", {})

    run(scenario)
    assert remote.grants == ["authorization_code", "refresh_token"]
    assert "made-up-refresh-2" in remote.revoked
    assert "made-up" not in FileBackend.path().read_text() + (folders.config_dir / "mcp.json").read_text()


def test_an_interrupted_login_leaves_nothing(remote, folders):
    folders.env["BROWSER"] = f"{sys.executable} -c pass %s"
    child = folders.terminal("mcp", "login", "test")
    child.expect("Log in with a browser")
    child.sendintr()
    child.read()
    assert child.wait() != 0
    assert not folders.json("mcp", "ls")[0]["oauth"]
    assert json.loads(FileBackend.path().read_text())["values"] == {}


def test_a_clients_secret_is_named_and_never_quoted(remote):
    with pytest.raises(SbxError, match="names no stored secret") as raised:
        command("login", "test", "--client-id", "a", "--client-secret", "hunter2")
    assert "hunter2" not in str(raised.value)
