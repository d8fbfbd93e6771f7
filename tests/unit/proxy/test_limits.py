"""Size limits, load limits, and requests that wait for approval."""

import http.client
import threading
import time

import pytest

from sbx.base.errors import SbxError
from sbx.policy import store as rules
from sbx.policy.approvals import answer_approval, policy_status
from sbx.policy.rules import make_rule
from tests.support.cli import wait_for
from tests.support.proxy import KEY, ask, read_to_end
from tests.support.servers import serve_tcp
from tests.support.upstream import Reply

API = "api.example.test"


def test_a_body_over_the_limit_never_arrives_whole(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, max_request=1000)
    assert rig.fetch(API, method="POST", body=bytes(1000)).status == 200
    for body in (bytes(1001), iter([bytes(600)] * 2), iter([bytes(600)] * 2000)):
        response = rig.fetch(API, method="POST", body=body)
        assert response.status == 403 and b"limit of 1000B" in response.content
    assert len(server.requests) == 1


def test_an_answer_over_the_limit_is_refused_or_broken_off(rig):
    limit = 2 << 20
    bodies = {"/fits": bytes(limit), "/known": bytes(limit + 1), "/endless": iter(lambda: bytes(9999), None)}
    rig.serve(API, lambda request: Reply(body=bodies[request.path]), allow=False)
    rig.rule(API, max_response=limit)
    assert [rig.fetch(API, path).status for path in ("/fits", "/known")] == [200, 403]
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        rig.fetch(API, "/endless")
    assert "over the limit" in rig.records()[-1]["reason"]


def test_too_many_open_requests_get_429_until_one_ends(rig):
    release = threading.Event()
    rig.settings = "max_open_requests = 2"
    server = rig.serve(API, lambda request: release.wait(30) and Reply())
    waiting = [rig.http(API) for _ in range(2)]
    for connection in waiting:
        connection.request("GET", "/")
    wait_for(lambda: len(server.requests) == 2, every=0.01)
    assert any(service.busy() for service in rig.context.services)
    response = rig.fetch(API)
    assert response.status == 429 and b"max_open_requests" in response.content
    release.set()
    assert [each.getresponse().status for each in waiting] + [rig.fetch(API).status] == [200] * 3


def test_too_high_a_rate_gets_429(rig):
    rig.settings = "max_requests_per_second = 1"
    rig.serve(API)
    connection = rig.http(API)
    statuses = [ask(connection).status for _ in range(40)]
    assert statuses[:10] == [200] * 10 and 429 in statuses


def test_a_request_that_cannot_be_recorded_is_not_sent(rig, monkeypatch):
    def full(*args, **fields):
        raise SbxError("the disk is full", "free some space")

    server = rig.serve(API)
    monkeypatch.setattr(rig.context.audit, "append", full)
    response = rig.fetch(API)
    assert (response.status, server.requests) == (503, []) and b"disk is full" in response.content


def held(rig):
    def find():
        return [each for each in rig.operate(policy_status).items if each.state == "held"]

    return wait_for(find, every=0.01)[0]


def test_a_held_request_is_sent_only_once_approved_and_exactly_as_it_was(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, "ask")
    headers, body = {"Authorization": rig.secret("key", KEY, API)}, bytes(range(256)) * 4000
    for how, status in (("once", 200), ("deny", 403)):
        connection, before = rig.http(API), server.connections
        connection.request("POST", "/pay", iter([body]), headers)
        item = held(rig)
        assert server.connections == before
        rig.operate(answer_approval, item.id, how)
        assert connection.getresponse().status == status
    assert [(each.body, each.headers["Authorization"]) for each in server.requests] == [(body, KEY)]
    assert rig.gate.budget.held_bytes == 0


def test_an_approval_that_came_late_fits_only_the_same_body(rig, monkeypatch):
    monkeypatch.setattr("sbx.http.http1.HALF_CLOSE_TIMEOUT", 0.01)
    server = rig.serve(API, allow=False)
    rig.rule(API, "ask")
    first, other = rig.http(API), rig.http(API)
    first.request("POST", "/pay", b"10")
    item = held(rig)
    first.close()
    wait_for(lambda: not rig.gate.transfers, every=0.01)
    rig.operate(answer_approval, item.id, "once")
    other.request("POST", "/pay", b"99")
    assert held(rig).id != item.id
    assert rig.fetch(API, "/pay", method="POST", body=b"10").status == 200
    assert [each.body for each in server.requests] == [b"10"]


def test_a_deny_reaches_a_held_request(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, "ask")
    connection = rig.http(API)
    connection.request("GET", "/")
    held(rig)
    rig.rule(API, "deny")
    assert (connection.getresponse().status, server.connections) == (403, 0)


def test_bodies_that_wait_are_bounded(rig, monkeypatch):
    monkeypatch.setattr("sbx.proxy.bodies.MAX_HELD_BYTES", 1000)
    rig.rule(API, "ask")
    assert rig.fetch(API, method="POST", body=bytes(2000)).status == 413


def test_an_upload_that_the_upstream_does_not_read_stops_the_sender(rig):
    done = threading.Event()
    rig.callback(done.set)
    rig.internet.route(API, 80, serve_tcp(rig.internet, lambda peer: done.wait()))
    rig.rule(API)
    peer = rig.socket(API, 80)
    peer.sendall(b"PUT / HTTP/1.1\r\nHost: api.example.test\r\nContent-Length: 9999999999\r\n\r\n")
    peer.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(100):
            peer.sendall(bytes(1 << 20))


def test_an_answer_with_too_many_headers_is_refused(rig):
    rig.serve(API, lambda request: Reply(headers={f"X-{n}": "x" * 1000 for n in range(140)}))
    response = rig.fetch(API)
    assert response.status == 502 and b"128 KiB" in response.content


def test_a_rule_that_expires_cuts_what_it_let_through(rig, monkeypatch):
    server = rig.serve(API, lambda request: request.connection.rfile.read() and None, allow=False)
    with rules.edit(rig.sandbox) as stored:
        stored.add([make_rule(API, expires=time.time() + 3600)])
    rig.reload()
    peer = rig.socket(API)
    peer.sendall(b"GET / HTTP/1.1\r\nHost: api.example.test\r\n\r\n")
    wait_for(lambda: server.requests, every=0.01)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3601)
    assert rig.fetch(API).status == 403
    assert read_to_end(peer) == b""
    assert rig.records("egress-result")[0]["error"].startswith("cut off")
