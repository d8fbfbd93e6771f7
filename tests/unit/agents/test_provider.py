"""An agent's code goes to the provider that it would use on the host, or nowhere."""

import hashlib
import json
from pathlib import Path

import pytest

from sbx import api
from sbx.agents import records
from sbx.agents.step import launch
from sbx.base.errors import SbxError
from sbx.sandbox import store as sandboxes
from sbx.secrets import grants, store
from tests.unit.agents.test_step import allows, granted, prepare, sandbox, value_for  # noqa: F401

BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}


@pytest.fixture
def box(sandbox):  # noqa: F811
    for name in ("anthropic", "openai", "google"):
        api.secrets.put(name, f"made-up-{name}")
    api.secrets.put("aws", "AKIAMADEUP made-up-aws")
    return sandbox


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps({"env": text}), encoding=encoding)


def usual_api(box):
    return allows(box, "api.anthropic.com", "/v1/messages")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_claudes_settings_choose_bedrock_and_win_over_the_shell(box, folders, monkeypatch, encoding):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    small = {"ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION": "eu-north-1", "ANTHROPIC_DEFAULT_OPUS_MODEL": "eu.opus"}
    write(folders.home / ".claude/settings.json", BEDROCK | small | {"MY_TOKEN": "hunter2"}, encoding)
    prepare(box, "claude")
    assert granted(box) == ["aws"] and not usual_api(box)
    reached = [
        region
        for region in ("eu-west-1", "eu-north-1", "us-west-2")
        if allows(box, f"bedrock-runtime.{region}.amazonaws.com", "/model/m/invoke")
    ]
    assert reached == ["eu-west-1", "eu-north-1"]
    assert records.prepared(box)["claude"].settings == BEDROCK | small


def test_claudes_settings_choose_vertex(box, folders):
    chosen = {"CLAUDE_CODE_USE_VERTEX": "true", "ANTHROPIC_VERTEX_PROJECT_ID": "shop"}
    write(folders.home / ".claude/settings.json", chosen | {"CLOUD_ML_REGION": "europe-west1"})
    with pytest.raises(SbxError, match='no secret "vertex"'):
        prepare(box, "claude")
    api.secrets.put("vertex", "made-up-vertex")
    prepare(box, "claude")
    path = "/v1/projects/shop/locations/europe-west1/publishers/anthropic/models/m:rawPredict"
    assert allows(box, "europe-west1-aiplatform.googleapis.com", path) and not usual_api(box)


def test_mantle_and_a_bedrock_api_key(box, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_MANTLE", "1")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up-bearer")
    prepare(box, "claude")
    host = "bedrock-mantle.us-east-1.api.aws"
    assert allows(box, host, "/anthropic/v1/messages") and value_for(box, host) == ["made-up-bearer"]
    assert records.prepared(box)["claude"].settings["CLAUDE_CODE_USE_MANTLE"] == "1" and not usual_api(box)
    assert value_for(box, "s3.us-east-1.amazonaws.com") == []


def test_bedrocks_base_url_is_followed_or_stops_the_run(box, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    monkeypatch.setenv("ANTHROPIC_BEDROCK_BASE_URL", "https://llm.corp.test/bedrock")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up-bearer")
    prepare(box, "claude")
    assert allows(box, "llm.corp.test", "/bedrock/model/m/invoke")
    assert not allows(box, "bedrock-runtime.us-east-1.amazonaws.com", "/model/m/invoke")
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    api.secrets.put("bedrock", "made-up-other", url="https://other.corp.test")
    prepare(box, "claude")
    assert value_for(box, "other.corp.test") == ["made-up-other"] and not value_for(box, "llm.corp.test")
    api.secrets.remove(["bedrock"])
    with pytest.raises(SbxError, match="gateway"):
        prepare(box, "claude")


@pytest.mark.parametrize(
    ("agent", "file", "text", "named"),
    [
        ("claude", ".claude/settings.json", {"CLAUDE_CODE_USE_NEWCLOUD": "1"}, "CLAUDE_CODE_USE_NEWCLOUD"),
        ("claude", ".claude/settings.json", BEDROCK | {"AWS_ENDPOINT_URL": "https://a.test"}, "AWS_ENDPOINT"),
        ("claude", ".claude/settings.json", '{"env": {"CLAUDE_CODE_USE_BEDROCK": "1",}', "cannot be read"),
        ("claude", ".claude/settings.json", BEDROCK | {"AWS_REGION": "evil.test/"}, "is no name"),
        ("codex", ".codex/config.toml", 'model_provider = "amazon-bedrock"', "amazon-bedrock"),
        ("codex", ".codex/config.toml", 'profile = "w"\n[profiles.w]\nmodel_provider = "ollama"', "ollama"),
        ("gemini", ".gemini/.env", "export GOOGLE_GENAI_USE_VERTEXAI=true\r\n", "USE_VERTEXAI"),
        ("aider", ".aider.conf.yml", "model: ollama_chat/qwen3", "ollama_chat"),
        ("claude", ".claude.json", {"CLAUDE_CODE_USE_NEWCLOUD": "1"}, "NEWCLOUD"),
        ("codex", ".codex/.env", "OPENAI_BASE_URL=https://llm.corp.test", "names the gateway"),
        ("gemini", "../shop/.env", "GOOGLE_GENAI_USE_VERTEXAI=true", "only you may do"),
        ("goose", "../config/goose/config.yaml", "GOOSE_PROVIDER: databricks", "databricks"),
    ],
)
def test_a_choice_that_is_not_understood_stops_the_run(box, folders, agent, file, text, named):
    write(folders.home / file, text)
    with pytest.raises(SbxError, match=named):
        prepare(box, agent)
    assert granted(box) == []


def test_a_broken_settings_file_that_chooses_nothing_stops_nothing(box, folders):
    write(folders.home / ".claude/settings.json", '{"theme": ')
    prepare(box, "claude")
    assert usual_api(box)


def test_a_project_may_repeat_the_users_choice_but_makes_none(box, monkeypatch):
    write(Path(box.project, ".claude/settings.local.json"), BEDROCK)
    with pytest.raises(SbxError, match="which only you may do"):
        prepare(box, "claude")
    for name, value in BEDROCK.items():
        monkeypatch.setenv(name, value)
    prepare(box, "claude")
    assert granted(box) == ["aws"]


def test_a_login_is_refused_where_the_host_chooses_a_cloud(box, folders):
    write(folders.home / ".claude/settings.json", BEDROCK)
    with pytest.raises(SbxError, match="another provider than a login is for"):
        prepare(box, "claude", sign_in=True)


def test_a_remembered_login_does_not_overrule_the_hosts_choice(box, folders):
    prepare(box, "claude", auth="login")
    box = sandboxes.by_id(box.id)
    for chosen in (BEDROCK, {"ANTHROPIC_BASE_URL": "https://llm.corp.test"}, {"CLAUDE_CODE_USE_NEW": "1"}):
        write(folders.home / ".claude/settings.json", chosen)
        with pytest.raises(SbxError, match=r"settings\.json"):
            prepare(box, "claude")
        prepare(box, "claude", auth="login")


def test_the_settings_of_the_folder_that_the_run_starts_in_count(box, monkeypatch):
    write(Path(box.project, "apps/web/.claude/settings.local.json"), BEDROCK)
    prepare(box, "claude")
    monkeypatch.chdir("apps/web")
    with pytest.raises(SbxError, match="apps/web"):
        prepare(box, "claude")


@pytest.mark.parametrize("words", ["--profile work exec", "exec --profile=work", "-p work", "-p old"])
def test_a_profile_on_the_command_line_may_not_choose_another_provider(box, folders, words):
    write(folders.home / ".codex/work.config.toml", 'model_provider = "corp"')
    write(folders.home / ".codex/config.toml", 'profiles.old.model_provider = "corp"')
    prepare(box, "codex")
    launch(box, "codex", ["-p", "quick", "work"], False)
    with pytest.raises(SbxError, match="corp"):
        launch(box, "codex", words.split(), False)


def test_a_new_provider_gets_its_own_key_and_the_earlier_one_goes(box, folders):
    api.secrets.put("anthropic-token", "made-up-token", url="https://llm.corp.test")
    write(folders.home / ".claude/settings.json", {"ANTHROPIC_BASE_URL": "https://llm.corp.test"})
    prepare(box, "claude")
    assert granted(box) == ["anthropic-token"]
    write(folders.home / ".claude/settings.json", BEDROCK)
    prepare(box, "claude")
    assert granted(box) == ["aws"]


def test_a_cloud_whose_key_is_not_in_this_shell_is_not_left(box, monkeypatch):
    with monkeypatch.context() as shell:
        for name, value in (BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": "made-up-bearer"}).items():
            shell.setenv(name, value)
        prepare(box, "claude")
    with pytest.raises(SbxError, match='"bedrock"'):
        prepare(box, "claude")
    prepare(box, "claude", secret=["anthropic"])
    assert usual_api(box)


def test_another_aws_profile_in_the_settings_stops_the_run(box, folders):
    write(folders.home / ".aws/credentials", "[home]\naws_access_key_id = AKIAX\naws_secret_access_key = x")
    api.secrets.put("aws", aws_profile="home")
    write(folders.home / ".claude/settings.json", BEDROCK | {"AWS_PROFILE": "work"})
    with pytest.raises(SbxError, match="another profile"):
        prepare(box, "claude")


def test_a_profile_of_aws_login_gives_credentials(folders):
    session = "arn:aws:iam::123456789012:user/me"
    write(folders.home / ".aws/config", f"[default]\nlogin_session = {session}\nregion = eu-west-1")
    key = {"accessKeyId": "ASIAMADEUP", "secretAccessKey": "made-up", "sessionToken": "made-up-session"}
    key |= {"accountId": "123456789012", "expiresAt": "2999-01-01T00:00:00Z"}
    cached = {"accessToken": key, "refreshToken": "r", "dpopKey": "k", "clientId": "c"}
    name = hashlib.sha256(session.encode()).hexdigest()
    write(folders.home / f".aws/login/cache/{name}.json", json.dumps(cached))
    api.secrets.put("aws", aws_profile="default")
    assert store.read(store.require("aws")) == "ASIAMADEUP made-up made-up-session"


def test_custom_headers_are_stored_nowhere(box, folders, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team-Key: made-up-4711-header\nanthropic-beta: new")
    prepare(box, "claude")
    assert granted(box) == ["anthropic", "headers:claude"]
    assert records.prepared(box)["claude"].headers == ["anthropic-beta: new"]
    assert grants.granted(box)[1].secret.binding.hosts == ["api.anthropic.com:443"]
    assert not any(b"4711-header" in each.read_bytes() for each in folders.top.rglob("*") if each.is_file())
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "made-up-4711-header")
    with pytest.raises(SbxError, match="line 1") as raised:
        prepare(box, "claude")
    assert "4711" not in str(raised.value)
    monkeypatch.delenv("ANTHROPIC_CUSTOM_HEADERS")
    prepare(box, "claude")
    assert granted(box) == ["anthropic"]


def test_a_token_for_scripts_is_an_ordinary_secret(sandbox):  # noqa: F811
    api.secrets.put("claude-token", "sk-ant-oat01-made-up")
    prepare(sandbox, "claude")
    assert value_for(sandbox, "api.anthropic.com") == ["sk-ant-oat01-made-up"] and usual_api(sandbox)
