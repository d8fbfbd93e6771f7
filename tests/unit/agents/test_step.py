import asyncio
import json

import pytest

from sbx import api
from sbx.agents import profile, records
from sbx.agents.step import AgentStep, launch
from sbx.base.errors import SbxError
from sbx.http.names import canonical_host
from sbx.policy import store as policy
from sbx.policy.decision import Request
from sbx.sandbox import store
from sbx.secrets import grants
from sbx.secrets.vault import Vault
from tests.support.inline import change_of
from tests.support.rules import request


@pytest.fixture
def sandbox(folders, monkeypatch):
    monkeypatch.setattr("sbx.agents.install.ensure_layer", lambda *_: None)
    monkeypatch.setattr("sbx.vm.disks.want_slots", lambda *_: None)
    return store.reserve(None)


def prepare(sandbox, agent, **options):
    plan = change_of(sandbox, agent=agent, **options)
    AgentStep().check(plan)
    AgentStep().apply(plan)


def granted(sandbox):
    return [each.secret.name for each in grants.granted(sandbox)]


def allows(sandbox, host, path):
    return policy.load(sandbox).decide(Request(canonical_host(host), 443, "POST", path)).allowed


def test_without_a_key_it_says_what_to_do_and_stores_nothing(sandbox):
    with pytest.raises(SbxError, match="claude needs an API key") as raised:
        prepare(sandbox, "claude")
    assert all(
        way in raised.value.hint
        for way in ("sbx secret set anthropic", "ANTHROPIC_API_KEY", "sbx login claude")
    )
    assert records.prepared(sandbox) == {}


def test_an_agent_gets_one_key_and_only_its_model_api(sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-two")
    prepare(sandbox, "opencode")
    assert granted(sandbox) == ["anthropic"]
    assert allows(sandbox, "api.anthropic.com", "/v1/messages?beta=true")
    assert not allows(sandbox, "api.anthropic.com", "/v1/files")
    assert not allows(sandbox, "api.openai.com", "/v1/responses")
    prepare(sandbox, "opencode", secret=["openai"])
    prepare(sandbox, "opencode")
    assert allows(sandbox, "api.openai.com", "/v1/responses")
    assert not allows(sandbox, "api.anthropic.com", "/v1/messages")


def test_a_login_gets_its_hosts_and_no_key(sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    sandbox.auth = "login"
    prepare(sandbox, "claude")
    assert granted(sandbox) == []
    assert allows(sandbox, "platform.claude.com", "/v1/oauth/token")


def test_changing_the_way_to_sign_in_takes_away_what_the_old_way_gave(sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-two")
    prepare(sandbox, "claude")
    prepare(sandbox, "codex")
    prepare(sandbox, "claude", auth="login")
    sandbox = store.by_id(sandbox.id)
    assert (sandbox.auth, granted(sandbox)) == ("login", [])
    assert allows(sandbox, "platform.claude.com", "/v1/oauth/token")
    assert not allows(sandbox, "api.openai.com", "/v1/responses")
    prepare(sandbox, "codex", auth="key")
    sandbox = store.by_id(sandbox.id)
    assert (sandbox.auth, granted(sandbox)) == ("key", ["openai"])
    assert not allows(sandbox, "platform.claude.com", "/v1/oauth/token")


def test_a_login_keeps_its_own_token_beside_a_granted_secret(sandbox):
    sandbox.auth = "login"
    prepare(sandbox, "copilot")
    decide = policy.load(sandbox).decide
    assert decide(request("GET api.github.com/copilot_internal/user")).logins
    assert not decide(request("GET api.github.com/repos/a/b")).logins


def test_a_fork_gets_the_model_key_unless_it_was_revoked(sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-two")
    prepare(sandbox, "claude")
    prepare(sandbox, "codex")
    grants.revoke(sandbox, "openai")
    child = store.reserve("child")
    AgentStep().fork(sandbox, child, inherit_grants=False)
    assert granted(child) == ["anthropic"]
    assert allows(child, "api.anthropic.com", "/v1/messages")
    assert list(records.prepared(child)) == ["claude", "codex"]


def test_the_command_line(sandbox):
    assert launch(sandbox, "shell", [], True) == (["bash", "-l"], {})
    assert launch(sandbox, "codex", ["exec", "a b"], False)[0] == [
        *profile.load("codex").command,
        "exec",
        "a b",
    ]
    assert "--no-daemon" in launch(sandbox, "codex", [], True)[0]
    sandbox.env["DISABLE_AUTOUPDATER"] = "0"
    assert "DISABLE_AUTOUPDATER" not in launch(sandbox, "claude", [], True)[1]


def value_for(sandbox, host, port=443):
    """What the proxy would send there."""
    vault = Vault()
    vault.update(grants.granted(sandbox))
    return [asyncio.run(vault.value(each)) for each in vault.at(host, port)]


@pytest.mark.parametrize(
    ("agent", "key", "url", "path"),
    [
        ("claude", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("claude", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("opencode", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("codex", "OPENAI_API_KEY", "OPENAI_BASE_URL", "/responses"),
        ("codex", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "/openai/v1/responses"),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "/v1beta/models/x:generateContent"),
        ("copilot", "COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BASE_URL", "/chat/completions"),
    ],
)
def test_a_gateways_key_goes_only_to_the_gateway(sandbox, monkeypatch, agent, key, url, path):
    monkeypatch.setenv(key, "made-up-one")
    monkeypatch.setenv(url, " HTTPS://LLM.corp.test/team/ ")
    prepare(sandbox, agent)
    assert value_for(sandbox, "llm.corp.test") == ["made-up-one"]
    assert allows(sandbox, "llm.corp.test", f"/team{path}") and not allows(
        sandbox, "llm.corp.test", "/key/new"
    )
    assert [each.secret.binding.hosts for each in grants.granted(sandbox)] == [["llm.corp.test:443"]]
    # A supervisor that was started from another shell must not use that shell's key.
    monkeypatch.delenv(url)
    with pytest.raises(SbxError, match="no value on the host"):
        value_for(sandbox, "llm.corp.test")


def test_a_stored_key_is_sent_nowhere_until_the_user_says_whose_it_is(sandbox, monkeypatch):
    api.secrets.put("anthropic", "made-up-one")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://llm.corp.test")
    with pytest.raises(SbxError, match="names the gateway") as raised:
        prepare(sandbox, "claude")
    assert "sbx secret set anthropic --keep-value --url https://llm.corp.test" in raised.value.hint
    assert granted(sandbox) == []
    for host in ("llm.corp.test", "api.anthropic.com"):
        api.secrets.put("anthropic", url=f"https://{host}")
        prepare(sandbox, "claude")
        assert value_for(sandbox, host) == ["made-up-one"] and allows(sandbox, host, "/v1/messages")
    assert not allows(sandbox, "llm.corp.test", "/v1/messages")


def test_an_imported_key_keeps_its_gateway(sandbox, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-one")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.corp.test/v1")
    (found,) = api.secrets.importable()
    assert api.secrets.import_from_environment(found).hosts == ["llm.corp.test:443"]


def test_a_gateway_in_the_agents_settings_stops_the_key_too(sandbox, folders, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    (folders.home / ".claude").mkdir()
    settings = {"env": {"ANTHROPIC_BASE_URL": "https://llm.corp.test"}}
    (folders.home / ".claude/settings.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    with pytest.raises(SbxError, match=r"settings\.json names the gateway"):
        prepare(sandbox, "claude")


@pytest.mark.parametrize("url", ["http://gpu.corp.test:8000", "https://me:hunter2@llm.test", "llm.test"])
def test_an_unusable_gateway_is_refused_and_not_quoted(sandbox, monkeypatch, url):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-one")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    with pytest.raises(SbxError, match="ANTHROPIC_BASE_URL") as raised:
        prepare(sandbox, "claude")
    assert "hunter2" not in str(raised.value) and granted(sandbox) == []


def test_a_model_on_the_host_needs_no_key(sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://localhost:11434")
    prepare(sandbox, "claude")
    assert records.prepared(sandbox)["claude"].url == "http://host.sbx.internal:11434"
    assert policy.load(sandbox).decide(request("POST host.sbx.internal:11434/v1/messages")).allowed
    assert not policy.load(sandbox).decide(request("POST host.sbx.internal:11434/api/pull")).allowed


def test_a_cloud_is_chosen_by_its_variable_alone_and_never_falls_back(sandbox, monkeypatch):
    api.secrets.put("anthropic", "made-up-one")
    monkeypatch.setenv("CLAUDE_CODE_USE_VERTEX", "1")
    with pytest.raises(SbxError, match='no secret "vertex"') as raised:
        prepare(sandbox, "claude")
    assert "gcloud" in raised.value.hint
    monkeypatch.delenv("CLAUDE_CODE_USE_VERTEX")
    api.secrets.put("aws", "AKIAMADEUP made-up-two")
    prepare(sandbox, "claude", secret=["aws"])
    assert records.prepared(sandbox)["claude"].key == "anthropic"
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    prepare(sandbox, "claude")
    for name in ("CLAUDE_CODE_USE_BEDROCK", "AWS_REGION"):
        monkeypatch.delenv(name)
    prepare(sandbox, "claude")
    assert allows(sandbox, "bedrock-runtime.eu-west-1.amazonaws.com", "/model/m/invoke")
