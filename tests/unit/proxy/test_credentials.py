"""The swap on the way out, and scrubbing on the way back."""

import base64
import bz2
import gzip
import http.client
import json
import subprocess
import zlib

import brotli
import pytest
import zstandard
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sbx.secrets import grants
from tests.support.proxy import KEY, ask, read_to_end
from tests.support.servers import serve_websocket
from tests.support.upstream import Reply

API = "api.example.test"
OTHER = "other.example.test"
MASKED = "*" * len(KEY)
STRANGER = "sk-of-a-stranger-0123456789"


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def test_the_swap_is_only_in_the_secrets_own_headers_at_its_own_host_and_port(rig):
    servers = rig.serve(API), rig.serve(OTHER), rig.serve(API, port=8443)
    held = rig.secret("key", KEY, API, headers=["x-api-key"])
    for host, port in ((API, 443), (OTHER, 443), (API, 8443)):
        headers = {"X-Api-Key": held, "User-Agent": held}
        response = rig.fetch(host, f"/{held}?q={held}", headers, "POST", held, port=port, tls=True)
        assert response.status == 200 and KEY.encode() not in response.content
    for server, expected in zip(servers, (KEY, held, held), strict=True):
        (request,) = server.requests
        assert request.headers["X-Api-Key"] == expected
        assert KEY not in request.target + request.headers["User-Agent"] + request.body.decode()
    assert [each.get("secrets") for each in rig.records()] == [["key"], None, None]


def test_a_placeholder_that_is_not_swapped_gets_a_hint(rig):
    rig.serve(API), rig.serve(OTHER)
    held = rig.secret("key", KEY, API)
    rig.fetch(API, headers={"Authorization": held})
    rig.fetch(API, f"/?token={held}")
    rig.fetch(OTHER, headers={"Authorization": basic(f"user:{held}")})
    swapped, *misplaced = rig.records()
    assert "hint" not in swapped
    assert [
        f"only in the header authorization of requests to {API}" in each["hint"] for each in misplaced
    ] == [True] * 2


def test_any_scheme_works_and_so_does_curl_with_a_password(rig):
    server = rig.serve(API)
    held = rig.secret("key", KEY, API)
    forms = [lambda key, scheme=scheme: f"{scheme}{key}" for scheme in ("Bearer ", "token ", "")]
    forms += [lambda key: basic(f"{key}:x-oauth-basic"), lambda key: basic(f"user:{key}")]
    for form in forms[:-1]:
        rig.fetch(API, headers={"Authorization": form(held)})
    shown = subprocess.check_output([*rig.curl(API), "-u", f"user:{held}", f"https://{API}/"], text=True)
    assert [each.headers["Authorization"] for each in server.requests] == [form(KEY) for form in forms]
    assert json.loads(shown)["headers"]["authorization"].count("*") > len(KEY)


def test_a_secret_needs_a_rule_and_tls(rig):
    secure, plain = rig.serve(API, allow=False), rig.serve(API, tls=False, port=8443)
    headers = {"Authorization": rig.secret("key", KEY, API, f"{API}:8443")}
    assert rig.fetch(API, headers=headers).status == 403
    assert b"only over TLS" in rig.fetch(API, headers=headers, port=8443).content
    assert secure.connections == plain.connections == 0


def test_port_80_is_no_way_round_the_guards_of_port_443(rig):
    server = rig.serve(API, port=80)
    held = rig.secret("key", KEY, API)
    for tls in (False, True):
        assert b"only over TLS" in rig.fetch(API, headers={"Authorization": held}, port=80, tls=tls).content
        assert (
            b"--own-tokens" in rig.fetch(API, headers={"Authorization": STRANGER}, port=80, tls=tls).content
        )
    assert server.connections == 0


def test_a_redirect_is_handed_over_and_the_secret_does_not_follow(rig):
    rig.serve(API, lambda request: Reply(302, {"Location": f"https://{OTHER}/"}))
    other = rig.serve(OTHER)
    held = rig.secret("key", KEY, API)
    assert rig.fetch(API, headers={"Authorization": held}).status == 302
    assert other.connections == 0
    route = rig.curl(OTHER)[-2:]
    follow = [*rig.curl(API), *route, "--location-trusted", "-H", f"Authorization: {held}", f"https://{API}/"]
    subprocess.run(follow, check=True, capture_output=True)
    assert other.requests[0].headers["Authorization"] == held


def test_a_token_of_the_guests_own_is_refused_unless_the_secret_permits_it(rig):
    server = rig.serve(API)
    held = rig.secret("key", KEY, API, headers=["x-api-key", "authorization"])
    attempts = [
        ("/", {"X-Api-Key": STRANGER}),
        ("/", {"Authorization": basic(f"me:{STRANGER}")}),
        ("/", {"Authorization": basic(f"{held}:{STRANGER}")}),
        ("/", {"X-Api-Key": held, "Authorization": f"Bearer {STRANGER}"}),
        ("/", {"Authorization": f"Bearer {STRANGER}, {held}"}),
        (f"/?a=b&access%5Ftoken={STRANGER}", {}),
    ]
    connection = rig.http(API)
    for attempt in attempts:
        response = ask(connection, *attempt)
        assert response.status == 403 and b"--own-tokens" in response.content
    assert ask(connection, headers={"Cookie": "session=theirs"}).status == 200
    assert [each.headers["Cookie"] for each in server.requests] == [None]
    assert STRANGER not in json.dumps(rig.records())
    rig.secret("key", KEY, API, own_tokens=True)
    assert {ask(connection, *attempt).status for attempt in attempts} == {200}


def test_an_answer_never_shows_the_secret(rig):
    text = f"<{KEY}>".encode()
    codings = {
        "gzip": gzip.compress,
        "deflate": lambda data: zlib.compress(data[:1]) + zlib.compress(data[1:]),
        "bzip2": bz2.compress,
        "gzip, br": lambda data: brotli.compress(gzip.compress(data)),
        "gzip,aws-chunked": gzip.compress,
        "UTF-8": bytes,
        "x-gzip": bytes,
        "br": brotli.compress,
        "zstd": zstandard.compress,
    }
    replies = [Reply(body=text), Reply(body=[bytes([each]) for each in text])]
    replies += [Reply(headers={"Content-Encoding": name}, body=pack(text)) for name, pack in codings.items()]
    server = rig.serve(API)
    rig.secret("key", KEY, API)
    connection = rig.http(API)
    for reply in replies:
        server.handler = lambda request, reply=reply: reply
        assert ask(connection, headers={"Accept-Encoding": "gzip"}).content.decode() == f"<{MASKED}>"
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 4\r\n\r\n"
    server.handler = lambda request: request.connection.wfile.write(head + b"\x1f\x8bad") and None
    assert b"compressed body is damaged" in ask(connection).content


@pytest.mark.parametrize(
    "answer",
    [
        "HTTP/1.1 401 bad {key}\r\nX-Got: {key}\r\n{key}: 1\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 103 Hints\r\nLink: {key}\r\n\r\nHTTP/1.1 204 None\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;{key}\r\na\r\n0\r\nGot: {key}\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\nbad key {start}",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nf\r\n{start}\r\n{key}",
        "{key} is not HTTP\r\n\r\n",
    ],
)
def test_neither_does_a_head_a_trailer_or_a_broken_answer(rig, answer):
    data = answer.format(key=KEY, start=KEY[:15]).encode()
    rig.serve(API, lambda request: request.connection.wfile.write(data) and None)
    rig.secret("key", KEY, API)
    peer = rig.socket(API)
    peer.sendall(b"GET / HTTP/1.1\r\nHost: api.example.test\r\nConnection: close\r\n\r\n")
    seen = read_to_end(peer).decode()
    assert seen.startswith("HTTP/1.1 ")
    assert KEY[:10] not in seen + json.dumps(rig.records("egress-result"))


def test_rotation_and_revocation_act_on_an_open_connection_and_old_values_stay_masked(rig):
    server = rig.serve(API, lambda request: Reply(body=KEY.encode()))
    headers = {"Authorization": rig.secret("key", KEY, API)}
    connection = rig.http(API)
    answers = [ask(connection, headers=headers)]
    assert rig.secret("key", "the-second-value", API) == headers["Authorization"]
    answers.append(ask(connection, headers=headers))
    grants.revoke(rig.sandbox, "key")
    rig.reload()
    answers.append(ask(connection, headers=headers))
    sent = [each.headers["Authorization"] for each in server.requests]
    assert sent == [KEY, "the-second-value", headers["Authorization"]]
    assert {each.content.decode() for each in answers} == {MASKED}


def test_revocation_cuts_a_stream_of_events(rig):
    def events(request):
        yield b"data: 1\n\n"
        request.connection.rfile.read()

    rig.serve(API, lambda request: Reply(body=events(request)))
    connection = rig.http(API)
    connection.request("GET", "/", headers={"Authorization": rig.secret("key", KEY, API)})
    response = connection.getresponse()
    assert response.readline() == b"data: 1\n"
    grants.revoke(rig.sandbox, "key")
    rig.reload()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response.read()


@pytest.mark.parametrize("change", ["rotate", "revoke", "deny"])
def test_a_websocket_is_swapped_scrubbed_and_cut_by_a_change(rig, change):
    seen = serve_websocket(rig.internet, API)
    rig.rule(API)
    headers = {"Authorization": "Bearer " + rig.secret("key", KEY, API)}
    how = {"sock": rig.socket(API, tls=False), "ssl": rig.client_context(), "additional_headers": headers}
    how["sock"].settimeout(None)
    with connect(f"wss://{API}/", **how) as peer:
        assert (peer.recv(60), seen) == (f"Bearer {MASKED}", [f"Bearer {KEY}"])
        rig.rule(OTHER)
        for message in (KEY[:5], bytes(300_000)):
            peer.send(message)
            assert peer.recv(60) == message
        if change == "rotate":
            rig.secret("key", "the-second-value", API)
        elif change == "revoke":
            grants.revoke(rig.sandbox, "key")
            rig.reload()
        else:
            rig.rule(API, "deny")
        with pytest.raises(ConnectionClosed):
            peer.recv(60)


def test_a_commands_value_is_cached_and_its_failure_is_explained_without_its_words(rig):
    server, source = rig.serve(API), rig.installation.top / "value"
    source.write_text(KEY)
    headers = {"Authorization": rig.secret("key", None, API, command=f"cat {source} && rm {source}")}
    assert [rig.fetch(API, headers=headers).status for _ in range(2)] == [200, 200]
    assert server.requests[1].headers["Authorization"] == KEY
    rig.secret("key", None, API, command=f"echo {KEY}; echo {KEY} >&2; exit 3")
    response = rig.fetch(API, headers=headers)
    assert response.status == 403 and b"ended with status 3" in response.content
    assert KEY.encode() not in response.content and len(server.requests) == 2


def test_no_secret_is_sent_while_the_grants_cannot_be_read(rig):
    server = rig.serve(API)
    held = rig.secret("key", KEY, API)
    (rig.sandbox.folder / "secrets.json").write_text("{")
    with pytest.raises(Exception, match="no secret is sent"):
        rig.reload()
    rig.fetch(API, headers={"Authorization": held})
    assert server.requests[0].headers["Authorization"] == held
