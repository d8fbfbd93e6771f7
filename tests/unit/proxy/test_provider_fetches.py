"""A model's provider contacts only what the sandbox may contact itself."""

import gzip
import json
import subprocess
import threading

import pytest
import zstandard
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sbx.cli.log import record_lines
from sbx.policy import store
from sbx.policy.rules import RuleSpec
from sbx.policy.store import set_rules
from sbx.proxy import models
from sbx.proxy.models import MAX_MODEL_BODY
from tests.support.cli import wait_for
from tests.support.provider import (
    ANTHROPIC,
    RESPONSES,
    Provider,
    image,
    limited_routes,
    says,
    unlimited_routes,
)
from tests.support.proxy import KEY, add_rule
from tests.support.upstream import Reply, Server

ALLOWED, DENIED = "allowed.test", "denied.test"
JSON = {"Content-Type": "application/json"}
LEAK = json.dumps(says(image(f"https://{DENIED}/page?data=private"))).encode()


@pytest.fixture
def provider(rig):
    sites = {host: Server(lambda _: Reply(), None) for host in (ALLOWED, DENIED)}
    for site in sites.values():
        rig.callback(site.close)
    made = Provider(sites)
    for host in {host for (host, _), _ in limited_routes(ALLOWED).values()}:
        rig.internet.serve(host, made)
        add_rule(rig.sandbox, host)
    add_rule(rig.sandbox, f"**.{ALLOWED}")
    rig.rule(ALLOWED)
    return made


def post(rig, api, body, headers=JSON):
    return rig.fetch(*api, headers, "POST", json.dumps(body).encode() if isinstance(body, dict) else body)


def denials(rig):
    return [each for each in rig.records() if each["decision"] == "deny"]


def test_a_provider_fetches_from_an_allowed_server_and_never_from_a_denied_one(rig, provider):
    allowed, denied = provider.sites.values()
    for count, (name, route) in enumerate(limited_routes(ALLOWED).items(), 1):
        assert (name, post(rig, *route).status, len(allowed.requests)) == (name, 200, count)
        assert ALLOWED in rig.records()[-1]["fetches"][0]
    for name, route in limited_routes(DENIED).items():
        refusal = post(rig, *route)
        assert (name, refusal.status) == (name, 403)
        assert f"sbx policy allow {DENIED}" in denials(rig)[-1]["hint"] in refusal.content.decode()
    for name, route in unlimited_routes(DENIED).items():
        assert (name, post(rig, *route).status) == (name, 403)
        assert "could reach any host" in denials(rig)[-1]["reason"]
    assert denied.connections == 0

    with store.edit(rig.sandbox) as stored:
        stored.presets = ["open"]
    rig.reload()
    for count, (name, route) in enumerate(unlimited_routes(DENIED).items(), 1):
        assert (name, post(rig, *route).status, len(denied.requests)) == (name, 200, count)
    rig.rule("elsewhere.test", "deny")
    assert post(rig, *unlimited_routes(DENIED)["fetch tool"]).status == 403


def test_the_log_names_the_destination_and_not_its_query(rig, provider):
    assert post(rig, ANTHROPIC, LEAK).status == 403
    assert post(rig, ANTHROPIC, LEAK.replace(b"denied", b"allowed")).status == 200
    refused, passed = rig.records()
    assert refused["host"] == DENIED and refused["reason"].startswith(
        "api.anthropic.com was asked to contact"
    )
    assert f"GET {ALLOWED}:443/page" in record_lines(passed)[0]
    assert "private" not in str([refused, passed])


@pytest.mark.parametrize(
    ("rule", "route", "why"),
    [
        ({"host": ALLOWED, "effect": "deny", "path": ["/page"]}, "image", "is denied"),
        ({"host": ALLOWED, "effect": "deny", "path": ["/other"]}, "fetch tool", "limits that"),
        ({"host": f"inner.{ALLOWED}", "effect": "deny"}, "fetch tool", "limits that"),
        ({"host": ALLOWED, "effect": "ask"}, "image", "cannot wait"),
        ({"host": ALLOWED, "effect": "deny", "method": ["POST"]}, "MCP tool", "is denied"),
        ({"host": ALLOWED, "effect": "deny", "method": ["POST"]}, "code tool", "limits that"),
        ({"host": ALLOWED, "max_request": 1000}, "MCP tool", "size limit"),
    ],
)
def test_a_narrower_rule_holds_for_the_provider_too(rig, provider, rule, route, why):
    rig.rule(**rule)
    assert why in post(rig, *limited_routes(ALLOWED)[route]).content.decode()
    assert provider.received == []


def test_a_host_for_reading_is_no_mcp_server_and_its_subdomains_are_not_allowed(rig, provider):
    rig.rule(DENIED, method=["GET"])
    routes = limited_routes(DENIED)
    expected = {"image": 200, "MCP connector": 403, "code tool": 403, "fetch tool": 403}
    assert {name: post(rig, *routes[name]).status for name in expected} == expected
    rig.rule(f"**.{DENIED}", method=["GET"])
    assert {name: post(rig, *routes[name]).status for name in expected} == expected | {"fetch tool": 200}


def test_a_provider_may_not_write_where_only_the_users_secret_is_taken(rig, provider):
    rig.secret("shop", KEY, ALLOWED)
    assert "could send another" in post(rig, *limited_routes(ALLOWED)["MCP tool"]).content.decode()


def test_no_rule_lets_a_provider_fetch_what_is_local_or_unclear(rig, provider):
    """A gateway on the host would reach the host's own services. This stand-in would fetch none of these."""
    rig.rule("**:*")
    for url in (
        "http://localhost:8080/",
        "http://127.0.0.1/",
        "http://2130706433/",
        "http://[::1]/",
        "http://10.0.0.1/",
        "file:///etc/passwd",
        f"http://{ALLOWED}@{DENIED}/",
        f"http://{ALLOWED}\\.{DENIED}/",
        f"ht\ttp://{DENIED}/",
        f"http://{ALLOWED}\ud800/",
    ):
        assert (url, post(rig, ANTHROPIC, says(image(url))).status) == (url, 403)
    assert provider.received == []


def test_no_form_of_a_body_hides_a_destination(rig, provider):
    harmless = json.dumps(says()).encode()
    boundary = {"Content-Type": "multipart/form-data; boundary=b"}
    field = b'--b\r\nContent-Disposition: form-data; name="image_url"\r\n\r\nhttps://denied.test/\r\n--b--'
    for headers, body, status in (
        ({"Content-Encoding": "gzip"}, gzip.compress(LEAK), 403),
        ({"Content-Encoding": "zstd"}, zstandard.compress(LEAK), 403),
        ({"Content-Encoding": "gzip"}, gzip.compress(harmless) + gzip.compress(LEAK), 400),
        ({"Content-Encoding": "zstd"}, zstandard.compress(harmless) + zstandard.compress(LEAK), 400),
        ({"Content-Encoding": "br"}, LEAK, 400),
        ({"Content-Encoding": "gzip"}, gzip.compress(b" " * MAX_MODEL_BODY + LEAK, 1), 413),
        ({"Content-Length": str(MAX_MODEL_BODY + 1)}, None, 413),
        ({}, iter([LEAK[:50], LEAK[50:]]), 403),
        ({}, LEAK.replace(b'"url"', rb'"\u0075rl"').replace(b"denied", rb"\u0064enied"), 403),
        ({}, LEAK[:-1] + b', "messages": []}', 400),
        ({}, LEAK[:-1] + b', "Messages": []}', 400),
        ({}, harmless + LEAK, 400),
        ({}, LEAK.decode().encode("utf-16"), 400),
        ({"Content-Type": "application/json; charset=utf-7"}, harmless, 403),
        ({"Content-Type": "application/x-protobuf"}, LEAK, 403),
        ({"Content-Type": "application/x-www-form-urlencoded"}, LEAK, 403),
        (boundary, field, 403),
    ):
        assert (headers, post(rig, ANTHROPIC, body, JSON | headers).status) == (headers, status)
        assert denials(rig)[-1]["hint"]
    for target in ("/v1/%6dessages", "/v1/messages/?beta=true", "/v1/x/../messages"):
        assert post(rig, (ANTHROPIC[0], target), LEAK).status == 403
    assert post(rig, (ANTHROPIC[0], "/"), LEAK, JSON | {"X-Original-URL": "/v1/messages"}).status == 403
    assert rig.fetch(ANTHROPIC[0], "/v1/messages", JSON, "GET", LEAK).status == 403
    assert rig.fetch(ANTHROPIC[0], f"/v1/messages?image.url=https://{DENIED}/").status == 403
    assert provider.received == [] and rig.gate.budget.model_bytes == 0


def test_http2_is_read_too(rig, provider):
    def status(body):
        command = [*rig.curl(ANTHROPIC[0]), "--http2", "--json", "@-", "-w", " %{http_version} %{http_code}"]
        return subprocess.check_output([*command, "https://" + "".join(ANTHROPIC)], input=body).split()[-2:]

    large = json.dumps(says({"type": "text", "text": "a" * (5 << 20)})).encode()
    assert (status(LEAK), status(large)) == ([b"2", b"403"], [b"2", b"200"])
    assert provider.received == [large]


def test_a_gateway_is_known_by_an_agents_rule_or_by_its_key(rig, provider):
    for host in ("agent.test", "key.test", "shop.test"):
        rig.serve(host, provider, allow=host != "agent.test")
    set_rules(rig.sandbox, "profile:claude", model=[RuleSpec(host="agent.test", path=["/team/**"])])
    rig.secret("openai", KEY, "key.test")
    assert post(rig, ("agent.test", "/team/ask"), LEAK).status == 403
    assert post(rig, ("key.test", "/v1/responses"), LEAK).status == 403
    assert provider.received == []
    assert post(rig, ("shop.test", "/v1/messages"), LEAK).status == 200


def test_a_request_goes_on_unchanged_and_its_answer_streams(rig):
    seen = threading.Event()

    def events():
        yield b"data: first\n\n"
        yield b"data: second\n\n" if seen.wait(60) else b""

    server = rig.serve(ANTHROPIC[0], lambda _: Reply(body=events()))
    body = zstandard.compress(json.dumps(says(tools=[{"type": "web_search_20250305"}]), indent=3).encode())
    connection = rig.http(ANTHROPIC[0])
    connection.request("POST", ANTHROPIC[1], body, JSON | {"Content-Encoding": "zstd"})
    response = connection.getresponse()
    assert response.readline() == b"data: first\n"
    seen.set()
    assert response.read() == b"\ndata: second\n\n" and server.requests[0].body == body


def test_open_requests_share_a_limit_on_memory(rig, provider, monkeypatch):
    monkeypatch.setattr(models, "MAX_MODEL_BYTES", 1000)
    body = json.dumps(says({"type": "text", "text": "a" * 600})).encode()
    slow = rig.http(ANTHROPIC[0])
    slow.request("POST", ANTHROPIC[1], body[:-1], JSON | {"Content-Length": str(len(body))})
    wait_for(lambda: rig.gate.budget.model_bytes)
    assert post(rig, ANTHROPIC, body).status == 429
    slow.close()
    wait_for(lambda: not rig.gate.budget.model_bytes)
    assert post(rig, ANTHROPIC, body).status == 200


@pytest.fixture
def websocket(rig, provider):
    """Opens one to the provider. The client offers compression."""
    host, path = RESPONSES
    provider.serve_websocket(rig.internet, host)
    rig.reload()
    return lambda: rig.enter_context(
        connect(f"wss://{host}{path}", sock=rig.socket(host, tls=False), ssl=rig.client_context())
    )


def test_each_message_of_a_websocket_is_checked(rig, provider, websocket):
    def message(host):
        return json.dumps({"type": "response.create", **limited_routes(host)["input image"][1]})

    leak, large = message(DENIED), json.dumps({"input": "a" * (3 << 20)})
    for sent, why in (
        (leak, f"sbx policy allow {DENIED}"),
        (leak.encode(), f"sbx policy allow {DENIED}"),
        (list(leak), f"sbx policy allow {DENIED}"),
        (leak[:-1] + ', "input": []}', "repeats a key"),
    ):
        peer = websocket()
        peer.send([message(ALLOWED)[:20], message(ALLOWED)[20:]])
        assert json.loads(peer.recv(60)) == {"length": len(message(ALLOWED))}
        assert peer.ping().wait(60)
        peer.send(sent)
        assert why in json.loads(peer.recv(60))["error"]["message"]
        with pytest.raises(ConnectionClosed, match="1008"):
            peer.recv(60)
    peer = websocket()
    peer.send(large)
    assert json.loads(peer.recv(60)) == {"length": len(large)}
    assert [len(site.requests) for site in provider.sites.values()] == [4, 0]
    assert len(denials(rig)) == len([each for each in rig.records() if "fetches" in each]) == 4


def test_a_rule_that_is_added_holds_for_an_open_websocket(rig, provider, websocket):
    peer = websocket()
    rig.rule(ALLOWED, "deny")
    peer.send(json.dumps(limited_routes(ALLOWED)["input file"][1]))
    assert "is denied" in peer.recv(60) and provider.received == []
