"""Logins at the proxy, with the real profiles and an issuer that rotates its refresh tokens."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sbx import api
from sbx.agents import profile, records
from sbx.agents.service import Logins
from sbx.agents.step import AgentStep
from sbx.base.errors import SbxError
from sbx.sandbox import store
from sbx.secrets import grants, logins
from tests.support.cli import REPOSITORY, wait_for
from tests.support.inline import change_of
from tests.support.issuers import Issuer
from tests.support.upstream import echo

CLAUDE = "platform.claude.com", "/v1/oauth/token", "api.anthropic.com", "/v1/models"
CODEX = "auth.openai.com", "/oauth/token", "chatgpt.com", "/backend-api/codex/models"


class Agent:
    """Sends what the real one would."""

    def __init__(self, rig, name, issuer_host, token_path, model_host, model_path):
        self.rig, self.name = rig, name
        self.token_url, self.model_url = (issuer_host, token_path), (model_host, model_path)
        self.issuer = Issuer(rig.internet, issuer_host)
        self.model = rig.internet.serve(model_host, self.issuer.guard(echo))
        self.logins = Logins(rig.context)
        self.prepare(sign_in=True)

    def prepare(self, **how):
        AgentStep().apply(change_of(self.rig.sandbox, agent=self.name, **how))
        self.load()

    def load(self):
        self.rig.reload()
        self.logins.load({self.name: profile.load(self.name)}, records.prepared(self.rig.sandbox))
        self.login = self.rig.gate.vault.logins[self.name]

    def ask_issuer(self, **fields):
        headers = {"Content-Type": "application/json"}
        return self.rig.fetch(*self.token_url, headers, "POST", json.dumps(fields))

    def sign_in(self):
        self.login.open()
        return json.loads(self.ask_issuer(grant_type="authorization_code", client_id="app").content)

    def refresh(self, token):
        return self.ask_issuer(grant_type="refresh_token", refresh_token=token)

    def status(self, token, header="Authorization"):
        return self.rig.fetch(*self.model_url, {header: f"Bearer {token}"}).status


@pytest.fixture(autouse=True)
def no_layers(monkeypatch):
    monkeypatch.setattr("sbx.agents.install.ensure_layer", lambda *_: None)
    monkeypatch.setattr("sbx.vm.disks.want_slots", lambda *_: None)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))


@pytest.fixture
def claude(rig):
    return Agent(rig, "claude", *CLAUDE)


@pytest.fixture
def codex(rig):
    """Signed in for the host, and then set up as any later sandbox is."""
    agent = Agent(rig, "codex", *CODEX)
    agent.login.for_host = True
    agent.first_answer = agent.sign_in()
    secret, tokens = agent.login.captured
    secret.backend = "file"
    logins.put_shared(secret, tokens)
    rig.gate.vault._held.clear()
    agent.logins = Logins(rig.context)
    with records.SandboxAgents.editing(rig.sandbox) as roster:
        roster.agents.clear()
    agent.prepare()
    agent.placeholder = grants.placeholder(rig.sandbox, "login:codex")
    return agent


def test_a_guests_login_passes_with_its_refreshes_and_no_other_credential_does(claude):
    strangers = claude.issuer.tokens()
    assert claude.ask_issuer(grant_type="authorization_code", code="x").status == 403
    tokens = claude.sign_in()
    assert claude.status(tokens["access_token"]) == 200
    claude.issuer.expire()
    tokens = json.loads(claude.refresh(tokens["refresh_token"]).content)
    claude.load()
    assert claude.status(tokens["access_token"]) == 200

    seen = len(claude.model.requests), len(claude.issuer.server.requests)
    ours = {"Authorization": f"Bearer {tokens['access_token']}"}
    refused = [
        claude.status(strangers["access_token"]),
        claude.status("sk-ant-a-strangers-key", "x-api-key"),
        claude.rig.fetch(*claude.model_url, ours | {"x-api-key": "sk-ant-a-strangers-key"}).status,
        claude.refresh(strangers["refresh_token"]).status,
        claude.ask_issuer(grant_type="authorization_code", code="a-second-one").status,
        claude.ask_issuer(grant_type="refresh_token", refresh_token=tokens["refresh_token"], code="x").status,
    ]
    assert set(refused) == {403}
    assert (len(claude.model.requests), len(claude.issuer.server.requests)) == seen


def test_after_a_logout_the_guests_token_no_longer_passes(claude):
    claude.rig.sandbox.created = 1.0
    claude.rig.sandbox.store()
    tokens = claude.sign_in()
    api.agents.sign_out("claude")
    claude.load()
    assert claude.status(tokens["access_token"]) == claude.refresh(tokens["refresh_token"]).status == 403
    with pytest.raises(SbxError, match="not signed in"):
        api.agents.sign_out("claude")
    with pytest.raises(SbxError, match="has neither"):
        claude.prepare()


def test_a_shared_logins_tokens_reach_neither_the_guest_nor_the_log(codex):
    answer = codex.rig.fetch(*codex.model_url, {"Authorization": f"Bearer {codex.placeholder}"})
    assert answer.status == 200 and b"Bearer" in answer.content
    codex.issuer.expire()
    assert codex.status(codex.placeholder) == 401
    refreshed = codex.refresh(codex.placeholder)
    assert json.loads(refreshed.content)["access_token"] == codex.placeholder
    assert codex.status(codex.placeholder) == 200
    shown = f"{codex.first_answer} {answer.content} {refreshed.content} {codex.rig.records()}"
    assert len(codex.issuer.issued) == 6 and not any(each in shown for each in codex.issuer.issued)


def test_a_shared_login_goes_only_with_the_requests_of_its_profile(codex):
    codex.rig.rule("chatgpt.com", method=["GET", "POST"])
    headers = {"Authorization": f"Bearer {codex.placeholder}"}
    assert codex.rig.fetch("chatgpt.com", "/backend-api/conversations", headers).status == 403
    assert codex.status(codex.issuer.tokens()["access_token"]) == 403
    assert codex.ask_issuer(grant_type="authorization_code", code="x").status == 403
    assert codex.model.requests == []
    with pytest.raises(SbxError, match="comes with its agent"):
        grants.grant(codex.rig.sandbox, "login:codex")


def test_a_sandbox_comes_back_to_the_shared_login_after_a_key(codex):
    api.secrets.put("openai", "made-up-key")
    for auth, key in (("key", "openai"), ("login", "login:codex"), (None, "login:codex")):
        AgentStep().apply(change_of(store.by_id(codex.rig.sandbox.id), agent="codex", auth=auth))
        assert [each.secret.name for each in grants.granted(codex.rig.sandbox)] == [key]


def test_many_that_ask_at_once_cause_one_refresh(codex):
    assert codex.refresh(codex.placeholder).status == 200 and codex.issuer.refreshes == 0
    codex.issuer.expire()
    assert codex.status(codex.placeholder) == 401
    with ThreadPoolExecutor(4) as pool:
        assert {each.status for each in pool.map(codex.refresh, [codex.placeholder] * 4)} == {200}
    assert (codex.issuer.refreshes, codex.issuer.reuses, codex.status(codex.placeholder)) == (1, 0, 200)


def test_a_refresh_is_stored_though_whoever_asked_is_killed(codex):
    old, spent, killed = logins.read_shared("codex"), threading.Event(), threading.Event()
    codex.issuer.on_refresh = lambda: (spent.set(), killed.wait(60))
    script = (
        "import asyncio, sys; from sbx.proxy.tokens import *; from sbx.secrets.logins import token_digest\n"
        "asyncio.run(ask(Question('codex', False, {}, token_digest(sys.argv[1].encode()))))"
    )
    with subprocess.Popen([sys.executable, "-c", script, old.access], start_new_session=True) as asker:
        assert spent.wait(60)
        os.killpg(asker.pid, signal.SIGKILL)
    killed.set()
    wait_for(lambda: logins.read_shared("codex").refresh != old.refresh)
    codex.issuer.valid.remove(old.access)
    wait_for(lambda: codex.status(codex.placeholder) == 200)
    assert codex.issuer.reuses == 0


def test_a_cancelled_login_is_told_to_the_agent_and_a_logout_removes_it(codex):
    codex.issuer.server.handler = Issuer(codex.rig.internet, "other.test").handle
    codex.issuer.expire()
    codex.status(codex.placeholder)
    refused = codex.refresh(codex.placeholder)
    assert (refused.status, json.loads(refused.content)) == (400, {"error": "invalid_grant"})
    api.agents.sign_out("codex")
    codex.load()
    assert logins.find_shared("codex") is None and codex.status(codex.placeholder) == 403
