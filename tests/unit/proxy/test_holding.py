"""A sandbox whose writes are held, and sending one of them later."""

import json
import subprocess

import pytest

from sbx.audit.actions import Ledger
from sbx.base.errors import SbxError
from sbx.policy.approvals import send_action
from sbx.policy.store import set_rules
from sbx.proxy.gate import TokenMeter
from tests.support.proxy import KEY
from tests.support.servers import git_backend
from tests.support.upstream import Reply

API = "api.example.test"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def ledger(rig):
    rig.gate.ledger = Ledger(rig.sandbox)
    return rig.gate.ledger


def graphql(query):
    return "POST", "/graphql", JSON, json.dumps({"query": query})


@pytest.mark.parametrize(
    ("method", "target", "headers", "body", "is_held"),
    [
        ("GET", "/items", {}, None, False),
        (*graphql("{ viewer }"), False),
        (
            "POST",
            "/a.git/git-upload-pack",
            {"Content-Type": "application/x-git-upload-pack-request"},
            "0000",
            False,
        ),
        ("POST", "/a.git/git-receive-pack", {}, "0000", False),
        ("POST", "/items", JSON, "{}", True),
        ("DELETE", "/items/1", {}, None, True),
        ("GET", "/items/1", {"X-HTTP-Method-Override": "DELETE"}, None, True),
        (*graphql("mutation { merge }"), True),
        (*graphql("{"), True),
        ("POST", "/graphql?query=mutation%7Bmerge%7D", *graphql("{ viewer }")[2:], True),
        ("GET", "/graphql?query=mutation%7Bmerge%7D", {}, None, True),
        ("POST", "/items/git-upload-pack", JSON, "{}", True),
    ],
)
def test_only_reads_go_out(rig, ledger, method, target, headers, body, is_held):
    server = rig.serve(API, allow=False)
    rig.rule(API)
    status = rig.fetch(API, target, headers, method, body).status
    assert (status, len(server.requests), len(ledger.all())) == ((403, 0, 1) if is_held else (200, 1, 0))


def test_what_no_rule_allows_is_not_even_proposed(rig, ledger):
    rig.serve(API, allow=False)
    rig.rule(API, method=["GET"])
    assert b"sbx policy allow" in rig.fetch(API, method="POST", body="1").content and ledger.all() == []


def test_what_cannot_be_inspected_is_refused(rig, ledger):
    server = rig.serve(API, allow=False)
    rig.rule(API, tunnel=True)
    rig.rule("db.example.test:5432")
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    assert [rig.fetch(API, method="POST").status, rig.fetch(API, headers=upgrade).status] == [403, 403]
    link = rig.socket("db.example.test", 5432)
    link.sendall(b"\0\0\0\x08")
    assert b"only HTTP" in link.recv(1000) and server.requests == rig.network.lookups == []


def test_the_model_is_called_and_its_tokens_are_counted(rig, ledger):
    stream = [
        b'data: {"usage":{"input_tokens":120,"output_tokens":1}}\n\n',
        b'data: {"output_to',
        b'kens": 35}\n\n',
    ]
    rig.serve(API, lambda _: Reply(body=stream))
    set_rules(rig.sandbox, "profile:claude", model=[f"{API}/v1/messages"])
    rig.reload()
    assert [rig.fetch(API, path, method="POST").status for path in ("/v1/messages", "/v1/files")] == [
        200,
        403,
    ]
    assert [each.get("tokens") for each in rig.records("egress-result")] == [155]


def test_counts_that_a_model_only_quotes_are_not_taken():
    meter = TokenMeter()
    meter.feed(json.dumps({"text": '{"input_tokens": 9000}', "usage": {"prompt_tokens": 4}}).encode(), True)
    assert meter.total == 4


def test_an_action_is_sent_once_as_it_was_and_with_the_secret(rig, ledger):
    server, body = rig.serve(API), bytes(range(256)) * 4000
    placeholder = rig.secret("api", KEY, API)
    for _ in range(2):
        rig.fetch(API, "/items?a=1", {"Authorization": f"Bearer {placeholder}"}, "PUT", body)
    (action,) = ledger.all()
    rig.operate(send_action, action.digest)
    with pytest.raises(SbxError, match="sent already"):
        rig.operate(send_action, action.digest)
    (got,) = server.requests
    assert (got.method, got.target, got.body, got.headers["Authorization"]) == (
        "PUT",
        "/items?a=1",
        body,
        f"Bearer {KEY}",
    )
    outcome = ledger.outcome(action.digest)
    assert outcome.state == "done" and KEY not in outcome.detail


def test_one_that_never_left_can_be_sent_later_but_not_one_without_an_answer(rig, ledger):
    server = rig.serve(API, lambda _: None)
    rig.fetch(API, method="POST", body="1")
    (action,) = ledger.all()
    route = rig.internet.hosts.pop(f"{API}:443")
    rig.reload()
    with pytest.raises(SbxError):
        rig.operate(send_action, action.digest)
    assert ledger.outcome(action.digest) is None
    rig.internet.hosts[f"{API}:443"] = route
    rig.reload()
    for _ in range(2):
        with pytest.raises(SbxError):
            rig.operate(send_action, action.digest)
    assert (ledger.outcome(action.digest).state, len(server.requests)) == ("unknown", 1)


def test_an_altered_or_since_denied_action_is_not_sent(rig, ledger):
    server = rig.serve(API)
    for path in ("/body", "/target", "/denied"):
        rig.fetch(API, path, method="POST", body="1")
    digests, folder = [each.digest for each in ledger.all()], rig.sandbox.folder / "actions"
    (folder / f"{digests[0]}.body").write_text("2")
    stored = folder / f"{digests[1]}.json"
    stored.write_text(stored.read_text().replace('"/target"', '"/other"'))
    rig.rule(f"{API}/denied", "deny")
    for digest in digests:
        with pytest.raises(SbxError):
            rig.operate(send_action, digest)
    assert server.requests == []


def test_a_later_push_replaces_an_earlier_and_a_servers_refusal_is_a_failure(rig, ledger, folders):
    folders.init_repository()
    folders.git("init", "-q", "--bare", folders.top / "served/a.git")
    rig.serve(API, git_backend(folders.top / "served"), tls=False)
    git = ["git", "-c", f"http.curloptResolve={API}:{(port := rig.port(API, 80))}:127.0.0.1"]
    git += ["-c", f"http.extraHeader=Host: {API}", "push", f"http://{API}:{port}/a.git"]
    for ref in ("HEAD:refs/heads/a", "HEAD:refs/heads/a", "HEAD:refs/heads/a/b"):
        folders.git("commit", "-q", "--allow-empty", "-m", ref)
        assert b"kept as action" in subprocess.run([*git, ref], env=folders.env, capture_output=True).stderr
    first, second = ledger.all()
    assert first.refs == {"refs/heads/a": folders.git("rev-parse", "HEAD~")}
    for each in (first, second):
        rig.operate(send_action, each.digest)
    assert [ledger.outcome(each.digest).state for each in (first, second)] == ["done", "failed"]
