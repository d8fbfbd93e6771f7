import pytest

from sbx.agents import profile, records
from sbx.errors import SbxError
from sbx.policy import store as policy
from sbx.policy.decision import Request
from sbx.policy.names import canonical_host
from sbx.provision.steps.agents import AgentStep, launch
from sbx.secrets import grants
from sbx.state import store
from tests.support.inline import change_of


@pytest.fixture
def sandbox(folders, monkeypatch):
    monkeypatch.setattr("sbx.provision.steps.agents.ensure_layer", lambda *_: None)
    monkeypatch.setattr("sbx.vm.slots.want", lambda *_: None)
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
        way in raised.value.hint for way in ("sbx secret set anthropic", "ANTHROPIC_API_KEY", "--auth login")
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
    with pytest.raises(SbxError, match="would refuse the token"):
        prepare(sandbox, "claude", secret=["anthropic"])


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
