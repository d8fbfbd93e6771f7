"""Where a connection may lead. Addresses other than loopback exist only in the fake network."""

import socket
import ssl
import subprocess

import pytest

from sbx.http.names import Host
from sbx.policy import store as rules
from sbx.policy.decision import Request
from tests.support.cli import wait_for
from tests.support.proxy import ask, read_to_end
from tests.support.servers import copy, serve_tcp
from tests.support.upstream import Authority, Reply, Server, echo

API = "api.example.test"
OTHER = "other.example.test"
PUBLIC = "93.184.215.14"


def unlisted(rig, host=API, *answers):
    """A server that is found by resolving its name, and is not in [network.hosts]."""
    server = rig.internet.serve(host)
    rig.internet.hosts.clear()
    rig.network.answers[host] = list(answers)
    rig.network.places = {address: server.port for answer in answers for address in answer}
    rig.rule(host)
    return server


def test_a_denial_is_the_same_for_the_guest_the_log_and_the_policy_and_looks_nothing_up(rig):
    host = "stolen-data.denied.test"
    response = rig.fetch(host, "/x")
    decision = rules.load(rig.sandbox).decide(Request(Host(host), 443, "GET", "/x"))
    assert (response.status, response.content.decode()) == (403, decision.explanation)
    assert decision.hint == f"sbx policy allow {host}"
    assert [(each["reason"], each["hint"]) for each in rig.records()] == [(decision.reason, decision.hint)]
    assert (rig.network.lookups, rig.network.dialled) == ([], [])


def test_every_spelling_of_a_name_is_one_host_for_rules_secrets_and_the_log(rig):
    server = rig.serve("xn--bcher-kva.test")
    placeholder = rig.secret("key", "the-real-value", "xn--bcher-kva.test")
    for spelling in ("XN--BCHER-KVA.test.", "B\u00fccher.test"):
        headers = {"Host": "Xn--Bcher-Kva.Test.:443", "Authorization": placeholder}
        assert rig.fetch(spelling, headers=headers, sni="xn--bcher-kva.test").status == 200
    assert [each.headers["Authorization"] for each in server.requests] == ["the-real-value"] * 2
    assert {each["host"] for each in rig.records()} == {"xn--bcher-kva.test"}


def test_a_name_that_is_none_is_refused(rig):
    server = rig.serve(API, tls=False)
    for name in (f"[{API}]", f"{API}\0.x", f"me@{API}", "", "/run/some.sock"):
        assert read_to_end(rig.socket(name, 80)) == b""
    assert server.connections == 0
    assert {each["decision"] for each in rig.records()} == {"deny"}


def test_a_name_is_resolved_once_and_only_a_vetted_address_is_dialled(rig):
    unlisted(rig, API, ["10.0.0.1", PUBLIC], ["10.0.0.1"], ["127.0.0.1"], ["::ffff:192.168.1.1"])
    assert rig.fetch(API).status == 200
    assert (rig.network.lookups, rig.network.dialled) == ([API], [PUBLIC])
    for why in (b"a private address", b"the host itself", b"a private address"):
        assert why in rig.fetch(API).content
    assert rig.network.dialled == [PUBLIC]


def test_the_next_address_is_tried_and_a_failure_says_why(rig):
    unlisted(rig, API, ["93.184.215.15", PUBLIC], ["93.184.215.15"])
    del rig.network.places["93.184.215.15"]
    assert rig.fetch(API).status == 200
    for why in (b"cannot reach", b"does not resolve"):
        response = rig.fetch(API)
        assert response.status == 502 and why in response.content


def test_a_kept_connection_is_not_used_once_its_address_is_denied(rig):
    server = unlisted(rig, API, [PUBLIC], [PUBLIC])
    connection = rig.http(API)
    assert ask(connection).status == 200
    rig.rule(f"{PUBLIC}:443", "deny")
    assert ask(connection).status == 403
    assert len(server.requests) == 1


def test_the_hosts_loopback_is_reached_only_by_its_name_and_a_rule(rig):
    server = rig.internet.serve(API, tls=False)
    assert rig.fetch("host.sbx.internal", port=server.port).status == 403
    rig.rule(f"host.sbx.internal:{server.port}")
    assert rig.fetch("host.sbx.internal", port=server.port).status == 200


def test_sni_and_host_must_name_the_destination_on_every_request(rig):
    servers = [rig.serve(API), rig.serve(OTHER)]
    lax = rig.client_context()
    lax.check_hostname = False
    assert b"asked for other.example.test" in rig.fetch(API, sni=OTHER, context=lax).content
    connection = rig.http(API)
    assert ask(connection).status == 200
    for name in (OTHER, f"{API}:8443", f"{API}@{OTHER}", f"{API}, {OTHER}"):
        assert ask(connection, headers={"Host": name}).status == 403
    assert [len(each.requests) for each in servers] == [1, 0]


def test_tls_straight_to_an_address_does_not_get_a_names_rule(rig):
    unlisted(rig, API, [PUBLIC])
    lax = rig.client_context()
    lax.check_hostname = False
    assert rig.fetch(PUBLIC, headers={"Host": API}, sni=API, context=lax).status == 403
    assert rig.fetch(PUBLIC).status == 403
    assert rig.network.dialled == []


@pytest.mark.parametrize("port", [80, 443])
def test_method_and_path_rules_hold_with_and_without_tls(rig, port):
    server = rig.serve(API, allow=False, tls=port == 443)
    rig.rule(API, method=["GET"], path=["/ok/**"])
    connection = rig.http(API, port)
    for target in ("/admin", "/ok/../admin", "/ok/%2e%2e/admin", "/ok/..;/admin", "//admin", "/ok/..\\admin"):
        assert ask(connection, target).status == 403
    for name, value in (("X-HTTP-Method-Override", "DELETE"), ("X-Original-URL", "/admin")):
        assert ask(connection, "/ok/a", {name: value}).status == 403
    assert ask(connection, "/ok/a", method="DELETE").status == 403
    assert ask(connection, "/ok/a%20b?c=../d").status == 200
    assert [each.target for each in server.requests] == ["/ok/a%20b?c=../d"]


@pytest.mark.parametrize("fault", ["name", "issuer"])
def test_an_upstream_with_a_bad_certificate_gets_nothing(rig, fault):
    strange = Authority(rig.installation.top / "strange")
    context = rig.internet.authority.server_context(OTHER) if fault == "name" else strange.server_context(API)
    server = Server(echo, context)
    rig.callback(server.close)
    rig.internet.route(API, 443, server.port)
    rig.rule(API)
    response = rig.fetch(API, headers={"Authorization": rig.secret("key", "the-real-value", API)})
    assert response.status == 502 and b"is not trusted" in response.content
    assert server.requests == []


def test_a_tunnel_shows_the_real_certificate_checks_sni_and_ends_with_a_grant(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, tunnel=True)
    pinned = ssl.create_default_context(cafile=rig.internet.authority.path)
    connection = rig.http(API, context=pinned)
    assert ask(connection).status == 200
    pinned.check_hostname = False
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.socket(API, context=pinned, sni=OTHER)
    assert server.connections == 1
    rig.secret("key", "the-real-value", API)
    assert read_to_end(connection.sock) == b""
    assert rig.fetch(API).status == 200


def test_a_client_that_keeps_refusing_the_ca_is_reported(rig):
    rig.serve(API)
    for _ in range(3):
        with pytest.raises(ssl.SSLCertVerificationError):
            rig.socket(API, context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    assert "does not trust the sandbox's CA" in wait_for(rig.records, every=0.01)[0]["reason"]


def greeter(peer):
    peer.sendall(b"hello\n")
    copy(peer, peer)


@pytest.mark.parametrize("speaks_first", [True, False])
def test_raw_tcp_passes_with_a_half_close(rig, speaks_first):
    rig.internet.route(API, 5432, serve_tcp(rig.internet, greeter))
    rig.rule(f"{API}:5432")
    peer = rig.socket(API, 5432)
    greeting = b"" if speaks_first else peer.recv(6)
    peer.sendall(b"\0\1\2")
    peer.shutdown(socket.SHUT_WR)
    assert greeting + read_to_end(peer) == b"hello\n\0\1\2"
    assert wait_for(lambda: rig.records("egress-result"), every=0.01)[0]["received"] == 9


def test_tls_that_begins_late_on_a_raw_port_is_still_inspected(rig, monkeypatch):
    monkeypatch.setattr("sbx.proxy.connection.SERVER_FIRST_TIMEOUT", 0.001)
    server = rig.serve(API, port=8443)
    connection = rig.http(API, 8443)
    wait_for(lambda: server.connections, every=0.01)
    connection.sock = rig.enter_context(
        rig.client_context().wrap_socket(connection.sock, server_hostname=API)
    )
    assert [ask(connection, headers=each).status for each in ({}, {"Host": OTHER})] == [200, 403]


def test_a_new_deny_cuts_raw_tcp_and_a_download(rig):
    rig.internet.route(API, 5432, serve_tcp(rig.internet, greeter))
    rig.rule(f"{API}:5432")
    rig.serve(API, lambda request: Reply(body=iter(lambda: bytes(65536), None)))
    raw, web = rig.socket(API, 5432), rig.socket(API)
    raw.sendall(b"\0")
    web.sendall(b"GET / HTTP/1.1\r\nHost: api.example.test\r\n\r\n")
    assert raw.recv(1) and web.recv(1)
    rig.rule(f"{API}:*", "deny")
    assert not any(read_to_end(peer).endswith(b"0\r\n\r\n") for peer in (raw, web))
    assert [each["error"][:7] for each in rig.records("egress-result")] == ["cut off"] * 2


def test_another_protocol_gets_past_neither_a_path_rule_nor_a_web_port(rig):
    heard = []
    for port in (80, 8080):
        rig.internet.route(API, port, serve_tcp(rig.internet, heard.append))
    rig.rule(API)
    rig.rule(f"{API}:8080", path=["/ok"])
    for port in (80, 8080):
        peer = rig.socket(API, port)
        peer.sendall(b"\r\nGET /admin HTTP/1.1\r\n\r\n")
        peer.shutdown(socket.SHUT_WR)
        assert b"only HTTP is let through" in read_to_end(peer)
    assert heard == []


def test_ssh_shows_a_denial(rig):
    command = ["ssh", "-F", "none", "-o", "BatchMode=yes", "-p", str(rig.port(API, 22)), "127.0.0.1"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert f"sbx policy allow {API}:22" in done.stderr
