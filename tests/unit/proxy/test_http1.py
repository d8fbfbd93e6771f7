import json
import threading

import pytest

from tests.support.cli import wait_for
from tests.support.proxy import ask, read_to_end
from tests.support.upstream import Reply

API = "api.example.test"
HEAD = b"POST / HTTP/1.1\r\nHost: api.example.test\r\n"


def test_requests_share_one_upstream_connection_and_are_recorded(rig):
    server = rig.serve(API)
    connection = rig.http(API)
    for method, body in (
        ("GET", None),
        ("HEAD", None),
        ("POST", b"x" * 300_000),
        ("PUT", iter([b"a", b"bc"])),
    ):
        assert ask(connection, "/path?token=hidden", {"X-Mixed-Case": "1"}, method, body).status == 200
    assert [len(each.body) for each in server.requests] == [0, 0, 300_000, 3]
    assert "X-Mixed-Case" in server.requests[0].headers.keys()  # noqa: SIM118
    assert server.connections == 1
    assert [each["method"] for each in rig.records()] == ["GET", "HEAD", "POST", "PUT"]
    assert [each["sent"] for each in rig.records("egress-result")] == [0, 0, 300_000, 3]
    assert "hidden" not in json.dumps(rig.records())


@pytest.mark.parametrize(
    "request_bytes",
    [
        HEAD + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        HEAD + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        HEAD + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\nA\r\n0\r\n\r\n",
        HEAD + b"A: b\nContent-Length: 0\r\n\r\n",
        HEAD + b"A: b\r\n folded\r\n\r\n",
        b"GET / HTTP/1.1\nHost: api.example.test\n\n",
        b"GET /a b HTTP/1.1\r\nHost: api.example.test\r\n\r\n",
        b"GET /\r\n\r\n",
        b"GET http://other.example.test/ HTTP/1.1\r\nHost: api.example.test\r\n\r\n",
        b"CONNECT other.example.test:443 HTTP/1.1\r\nHost: api.example.test\r\n\r\n",
    ],
)
def test_ambiguous_framing_closes_the_connection_and_forwards_nothing(rig, request_bytes):
    server = rig.serve(API, tls=False)
    peer = rig.socket(API, 80)
    peer.sendall(request_bytes)
    assert read_to_end(peer).startswith(b"HTTP/1.1 400 ")
    assert server.connections == 0
    assert [each["decision"] for each in rig.records()] == ["deny"]


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_headers_over_the_limit_are_refused_by_name(rig, ending):
    rig.serve(API, tls=False)
    assert rig.fetch(API, headers={"A": "x" * 60_000}, port=80).status == 200
    peer = rig.socket(API, 80)
    peer.sendall(HEAD + b"A: " + b"x" * 66_000 + ending)
    assert b"over the limit of 64 KiB" in read_to_end(peer)


def test_pipelined_requests_are_answered_in_order_after_a_half_close(rig):
    rig.serve(API, lambda request: Reply(body=request.target.encode()), tls=False)
    peer = rig.socket(API, 80)
    peer.sendall(b"".join(b"GET /%d HTTP/1.1\r\nHost: api.example.test\r\n\r\n" % n for n in range(10)))
    peer.shutdown(1)
    assert [each[-1:] for each in read_to_end(peer).split(b"HTTP/1.1 200")[1:]] == [
        b"%d" % n for n in range(10)
    ]


def test_an_offer_of_h2c_is_dropped_and_its_body_kept(rig):
    server = rig.serve(API, tls=False)
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert rig.fetch(API, "/", offer, "POST", b"hello", port=80).status == 200
    assert (server.requests[0].body, server.requests[0].headers["Upgrade"]) == (b"hello", None)


def test_expect_is_answered_only_for_an_allowed_request(rig):
    server = rig.serve(API)
    peer = rig.socket(API)
    peer.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert peer.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    peer.sendall(b"hi")
    assert peer.recv(1000).startswith(b"HTTP/1.1 200")
    assert server.requests[0].body == b"hi"
    rig.rule(API, "deny", method=["POST"])
    peer = rig.socket(API)
    peer.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert peer.recv(1000).startswith(b"HTTP/1.1 403")


def test_a_refused_upload_is_told_why(rig):
    response = rig.fetch(API, method="POST", body=bytes(8 << 20))
    assert (response.status, response.content[:6]) == (403, b"error:")


def test_each_event_arrives_before_the_next_is_made(rig):
    seen = threading.Semaphore(0)

    def events():
        for number in range(3):
            assert seen.acquire(timeout=60)
            yield b"data: %d sk-\n\n" % number

    rig.serve(API, lambda request: Reply(headers={"Content-Type": "text/event-stream"}, body=events()))
    rig.secret("key", "sk-0123456789abcdef", API)
    connection = rig.http(API)
    connection.request("GET", "/")
    response = connection.getresponse()
    for number in range(3):
        seen.release()
        assert response.readline() + response.readline() == b"data: %d sk-\n\n" % number


def test_an_answer_that_ends_with_its_connection_arrives_whole(rig):
    rig.serve(API, lambda request: request.connection.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nall") and None)
    connection = rig.http(API)
    assert [ask(connection).content for _ in range(2)] == [b"all", b"all"]


def test_an_idle_connection_that_the_upstream_drops_is_replaced(rig):
    server = rig.serve(API, lambda request: None if len(server.requests) in (2, 4) else Reply())
    connection = rig.http(API)
    assert [ask(connection).status for _ in range(2)] == [200, 200]
    assert ask(connection, method="POST", body=b"once").status == 502
    assert [each.method for each in server.requests] == ["GET", "GET", "GET", "POST"]


def test_a_client_that_leaves_frees_the_upstream(rig, monkeypatch):
    monkeypatch.setattr("sbx.http.http1.HALF_CLOSE_TIMEOUT", 0.01)
    server = rig.serve(API, lambda request: request.connection.rfile.read() and None)
    peer = rig.socket(API)
    peer.sendall(HEAD + b"\r\n")
    wait_for(lambda: server.requests, every=0.005)
    peer.close()
    assert wait_for(lambda: rig.records("egress-result"), every=0.005)[0]["error"] == "the client left"
