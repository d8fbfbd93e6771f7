"""Agents sign in against a mock of their provider: a script, and the real Codex."""

import base64
import http.client
import json
import re
import socket
from urllib.parse import parse_qs

import pytest

from tests.support.agents import own_profile
from tests.support.cli import wait_for
from tests.support.upstream import Internet, Reply

CALLBACK = ("127.0.0.1", 1455)
PROFILE = """
command = ["sh", "-c", '''
cat ~/.tool/auth.json
curl -s -H "Authorization: Bearer $(jq -r .access_token ~/.tool/auth.json)" https://api.example.test/v1/me
''']

[login]
shared = true
command = ["sh", "-c", '''
mkdir -p ~/.tool
curl -s -d 'grant_type=authorization_code&code=made-up' https://auth.example.test/token >~/.tool/auth.json
''']
model = [{ host = "api.example.test:443", path = ["/v1/me"] }]
sign_in = ["auth.example.test:443"]
token_file = ".tool/auth.json"
issuers = [{ url = "https://auth.example.test/token", hosts = ["api.example.test"] }]
"""


def token_endpoint(request):
    claims = {"email": "user@example.test", "https://api.openai.com/auth": {"chatgpt_account_id": "account"}}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "signature"))
    token = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts).decode()
    tokens = {"id_token": token, "access_token": token, "refresh_token": "made-up-refresh-token"}
    return Reply(headers={"Content-Type": "application/json"}, body=json.dumps(tokens).encode())


def browse(target):
    browser = http.client.HTTPConnection(*CALLBACK, timeout=120)
    browser.request("GET", target)
    location = browser.getresponse().headers["Location"]
    browser.close()
    return location


def callback_is_closed():
    with socket.socket() as probe:
        return probe.connect_ex(CALLBACK) != 0


def test_a_login_on_the_host_serves_a_sandbox_that_never_holds_its_tokens(sbx):
    tokens = {"access_token": "made-up-access-token", "refresh_token": "made-up-refresh-token"}
    issued = Reply(headers={"Content-Type": "application/json"}, body=json.dumps(tokens).encode())
    with Internet(sbx.top / "internet") as internet, own_profile(sbx, PROFILE) as name:
        internet.serve("auth.example.test", lambda _: issued)
        api = internet.serve("api.example.test")
        sbx.configure(internet.config())
        with sbx.terminal("login", name) as login:
            said = login.read()
        assert login.exitstatus == 0, said
        seen = sbx("run", name, "--workspace", "none", "--preset", "locked").stdout
    assert [each.headers["Authorization"] for each in api.requests] == [f"Bearer {tokens['access_token']}"]
    assert "access_token" in seen and not any(token in seen for token in tokens.values())


@pytest.mark.slow
def test_a_login_finishes_in_the_hosts_browser_and_a_fork_warns_of_its_copy(sbx):
    assert callback_is_closed(), "something else on this host has Codex's callback port"
    with Internet(sbx.top / "internet") as internet:
        provider = internet.serve("auth.openai.com", token_endpoint)
        sbx.configure(internet.config())
        sbx.env["OPENAI_API_KEY"] = "made-up-key"
        created = sbx("create", "codex", "--auth", "login", "--workspace", "none", "--preset", "locked")
        assert "its token will be stored inside the sandbox" in created.stderr
        assert "OPENAI_API_KEY" not in sbx.sh("env")

        login = sbx.terminal("run", "codex", "--", "login")
        login.expect(r"[?&]state=([\w-]+)[&\s]")
        closing_page = browse(f"/auth/callback?code=made-up-code&state={login.match[1]}")
        if local := re.match(r"http://(?:localhost|127\.0\.0\.1):1455(/.*)", closing_page):
            browse(local[1])
        login.expect("Successfully logged in")
        login.close()
        assert parse_qs(provider.requests[0].body.decode())["code"] == ["made-up-code"]
        assert "made-up-refresh-token" in sbx.sh("cat ~/.codex/auth.json")
        wait_for(callback_is_closed)

        assert '"copy" holds a copy of the login of codex' in sbx("fork", "copy").stderr
