"""Each real agent's network tools, gateways and clouds. Only needless requests may be denied."""

import base64
import json
import struct
import zlib
from types import SimpleNamespace

import pytest

from sbx.agents import profile
from tests.support import aws, models
from tests.support.models import shell
from tests.support.upstream import Internet, Reply, Server

KEY = "made-up-key-0123456789abcdef0123"
PAGE = "https://docs.example.test/page"
ARGUMENTS = {
    "claude": ["-p"],
    "codex": ["exec"],
    "gemini": ["-p"],
    "opencode": ["run", "--model", "anthropic/claude-sonnet-4-6"],
    "copilot": ["--model", models.Copilot.name, "-p"],
}
KEYS = {
    "claude": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "opencode": "ANTHROPIC_API_KEY",
    "copilot": "COPILOT_GITHUB_TOKEN",
}
WEB_TOOLS = {
    "claude": [("WebFetch", {"url": PAGE, "prompt": "Sum it up"}), ("WebSearch", {"query": "carts"})],
    "codex": [("web__run", {"search_query": [{"q": "carts"}]}), ("web__run", {"open": [{"ref_id": PAGE}]})],
    "gemini": [("web_fetch", {"prompt": f"Sum up {PAGE}"}), ("google_web_search", {"query": "carts"})],
    "opencode": [("webfetch", {"url": PAGE, "format": "text"})],
    "copilot": [("web_fetch", {"url": PAGE})],
}


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        mocks = {"claude": models.Anthropic(internet), "codex": models.OpenAI(internet)}
        mocks |= {
            "gemini": models.Gemini(internet),
            "copilot": models.Copilot(internet),
            "opencode": mocks["claude"],
        }
        page = internet.serve(
            "docs.example.test", lambda _: Reply(headers={"Content-Type": "text/html"}, body=b"Hello")
        )
        yield SimpleNamespace(sbx=sbx, internet=internet, mocks=mocks, page=page)


def run(world, agent, script, env, refused=""):
    """In a new sandbox. A request may be denied with `refused` in the reason."""
    sbx, model = world.sbx, world.mocks[agent]
    sbx.configure(world.internet.config())
    model.script, model.results = script, []
    model.server.requests.clear()
    flags = ["--allow", "docs.example.test"]
    try:
        done = sbx("run", agent, *flags, "--", *ARGUMENTS[agent], "Do it", env=env, check=False)
        denied = list(map(json.loads, sbx("policy", "log", "--denied", "--json").stdout.splitlines()))
    finally:
        sbx("rm", "--force", "--purge", check=False)
    # Where no rule names the host, the connection is denied before the path is known.
    intended = [place for each in profile.load(agent).needless for place in (each, each.partition("/")[0])]
    denied = [each for each in denied if not (refused and refused in each["reason"])]
    assert [each for each in denied if each["host"] + each.get("path", "") not in intended] == []
    assert "All done." in done.stdout, done.stdout + done.stderr
    assert len(model.results) == len(script) and KEY not in model.conversation
    return model


@pytest.mark.parametrize("agent", WEB_TOOLS)
def test_web_tools(world, agent):
    world.page.requests.clear()
    # Gemini CLI first asks Google to fetch the page, and fetches it itself when that is refused.
    model = run(world, agent, WEB_TOOLS[agent], {KEYS[agent]: KEY}, "urlContext")
    assert not any("error" in each.lower() for each in model.results)
    if agent == "codex":
        assert all("Found on the web" in each for each in model.results)
    else:
        assert world.page.requests[0].path == "/page"


def test_codex_goes_on_when_its_provider_may_not_open_a_page(world):
    script = [("web__run", {"open": [{"ref_id": "https://denied.example.test/"}]}), shell("echo went on")]
    model = run(world, "codex", script, {"OPENAI_API_KEY": KEY}, "denied.example.test")
    assert "went on" in model.results[1]
    assert not [each for each in model.server.requests if each.path.endswith("/search")]


@pytest.mark.parametrize(
    ("agent", "key", "url", "path", "more"),
    [
        ("claude", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "/team", {}),
        (
            "claude",
            "ANTHROPIC_FOUNDRY_API_KEY",
            "ANTHROPIC_FOUNDRY_BASE_URL",
            "/anthropic",
            {"CLAUDE_CODE_USE_FOUNDRY": "1"},
        ),
        ("codex", "OPENAI_API_KEY", "OPENAI_BASE_URL", "/team/v1", {}),
        ("codex", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "", {}),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "/team", {}),
        ("opencode", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/team", {}),
        ("copilot", "COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BASE_URL", "/team/v1", {}),
    ],
)
def test_a_gateway_gets_the_key_and_the_service_gets_nothing(world, agent, key, url, path, more):
    gateway = world.internet.serve("llm.corp.test", world.mocks[agent].handle)
    model = run(world, agent, [shell("env")], {key: KEY, url: f"https://llm.corp.test{path}", **more})
    assert KEY in str(gateway.requests[-1].headers)
    assert model.server.requests == []


@pytest.mark.parametrize(
    ("agent", "url", "path"),
    [
        ("claude", "ANTHROPIC_BASE_URL", ""),
        ("codex", "OPENAI_BASE_URL", "/v1"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", ""),
    ],
)
def test_a_model_on_the_host(world, agent, url, path):
    local = Server(world.mocks[agent].handle, None)
    world.internet.callback(local.close)
    model = run(world, agent, [shell("true")], {url: f"http://localhost:{local.port}{path}"})
    assert local.requests and model.server.requests == []


def test_claude_on_vertex(world):
    cloud = world.internet.serve("europe-west1-aiplatform.googleapis.com", world.mocks["claude"].handle)
    world.sbx("secret", "set", "vertex", "--command", f"echo {KEY}")
    env = {
        "CLAUDE_CODE_USE_VERTEX": "1",
        "CLOUD_ML_REGION": "europe-west1",
        "ANTHROPIC_VERTEX_PROJECT_ID": "shop",
    }
    run(world, "claude", [shell("env")], env)
    assert cloud.requests[-1].headers["Authorization"] == f"Bearer {KEY}"


def aws_event(event):
    """A message of AWS's event stream format."""
    fields = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
    head = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in fields.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(event).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + payload
    return message + struct.pack(">I", zlib.crc32(message))


def test_claude_on_bedrock(world):
    def invoke(request):
        streams, signed = request.path.endswith("-stream"), request.body
        request.target, request.body = (
            "/v1/messages",
            json.dumps(request.json() | {"stream": streams}).encode(),
        )
        reply = world.mocks["claude"].handle(request)
        request.body = signed
        if not streams:
            return reply
        events = [aws_event(each.partition(b"data: ")[2].strip()) for each in reply.body if each]
        return Reply(headers={"Content-Type": "application/vnd.amazon.eventstream"}, body=events)

    world.internet.serve("bedrock-runtime.eu-west-1.amazonaws.com", aws.checking(invoke))
    world.internet.serve("bedrock.eu-west-1.amazonaws.com", aws.checking(lambda _: Reply(body=b"{}")))
    aws.write_profile(world.sbx.home)
    world.sbx("secret", "set", "aws", "--aws-profile", "default")
    model = run(world, "claude", [shell("env")], {"CLAUDE_CODE_USE_BEDROCK": "1"})
    assert "AWS_ACCESS_KEY_ID=AKIA" in model.results[0] and aws.SECRET not in model.results[0]


def test_claude_on_mantle_with_an_api_key_as_its_settings_choose(world):
    model, settings = world.mocks["claude"], world.sbx.home / ".claude/settings.json"
    mantle = world.internet.serve("bedrock-mantle.eu-west-1.api.aws", model.handle)
    world.sbx("secret", "set", "bedrock", input=KEY)
    settings.parent.mkdir(exist_ok=True)
    settings.write_text(json.dumps({"env": {"CLAUDE_CODE_USE_MANTLE": "1", "AWS_REGION": "eu-west-1"}}))
    try:
        run(world, "claude", [shell("env")], {"ANTHROPIC_API_KEY": KEY[::-1]})
    finally:
        settings.unlink()
        world.sbx("secret", "rm", "bedrock")
    assert KEY in str(mantle.requests[-1].headers) and KEY not in model.results[0]
    assert model.server.requests == []
