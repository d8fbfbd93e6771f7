"""A company's proxy."""

import base64
import socket
import threading

import httpx2
import pytest

from sbx.base.errors import SbxError
from sbx.config.settings import NetworkSettings, load_settings
from sbx.http.names import canonical_host
from sbx.http.routes import Routes
from sbx.http.transports import Transport
from tests.support.proxy import KEY
from tests.support.servers import copy, serve_tcp

API = "api.example.test"
LOGIN = b"Basic " + base64.b64encode(b"me:p@ss")


def company_proxy(rig, local_port, login="me:p%40ss", tls=False):
    """Whatever is asked for, it connects to `local_port`. Returns the list of request lines."""
    lines = []
    context = rig.internet.authority.server_context("127.0.0.1") if tls else None

    def handle(peer):
        peer = context.wrap_socket(peer, server_side=True) if context else peer
        head = peer.recv(65536)
        lines.append(head.split(b"\r\n")[0].decode())
        if LOGIN not in head:
            return peer.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        with socket.create_connection(("127.0.0.1", local_port)) as onward:
            if not head.startswith(b"CONNECT"):
                onward.sendall(head)
                return copy(onward, peer)
            peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(peer, onward), daemon=True).start()
            return copy(onward, peer)

    rig.internet.hosts.clear()
    port = serve_tcp(rig.internet, handle)
    rig.settings = f'upstream_proxy = "http{"s" * tls}://{login}@127.0.0.1:{port}"'
    return lines


def test_https_goes_by_connect_and_the_origin_never_sees_the_login(rig):
    server = rig.internet.serve(API)
    lines = company_proxy(rig, server.port)
    rig.rule(API)
    assert rig.fetch(API, headers={"Authorization": rig.secret("key", KEY, API)}).status == 200
    assert lines == [f"CONNECT {API}:443 HTTP/1.1"]
    assert [server.requests[0].headers[name] for name in ("Authorization", "Proxy-Authorization")] == [
        KEY,
        None,
    ]


@pytest.mark.parametrize("tls", [False, True])
def test_plain_http_goes_as_a_whole_url(rig, tls):
    lines = company_proxy(rig, rig.internet.serve(API, lambda request: None, tls=False).port, tls=tls)
    rig.rule(API)
    rig.fetch(API, "/a?b", port=80)
    assert lines == [f"GET http://{API}/a?b HTTP/1.1"]


def test_a_server_that_speaks_first_is_heard(rig):
    company_proxy(rig, serve_tcp(rig.internet, lambda peer: peer.sendall(b"SSH-2.0-x\r\n")))
    rig.rule(f"{API}:22")
    assert rig.socket(API, 22).recv(100) == b"SSH-2.0-x\r\n"


def scripted_proxy(rig, scheme, *answers):
    def handle(peer):
        for each in answers:
            peer.recv(65536)
            peer.sendall(each)

    rig.internet.hosts.clear()
    rig.settings = f'upstream_proxy = "{scheme}://127.0.0.1:{serve_tcp(rig.internet, handle)}"'


@pytest.mark.parametrize(
    ("scheme", "answers"),
    [("http", [b"HTTP/1.1 200 OK\r\n\r\nhello"]), ("socks5", [b"\5\0", b"\5\0\0\1" + bytes(6) + b"hello"])],
)
def test_a_greeting_that_comes_with_the_proxys_answer_is_kept(rig, scheme, answers):
    scripted_proxy(rig, scheme, *answers)
    rig.rule(f"{API}:22")
    assert rig.socket(API, 22).recv(100) == b"hello"


@pytest.mark.parametrize(
    ("scheme", "answers", "said"),
    [
        ("http", [b"HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\nno"], b"refused the connection (403)"),
        ("socks5", [b"\5\0", b"\5\4\0\1" + bytes(6)], b"refused the connection (host unreachable)"),
        ("socks5", [b"\5\2"], b"valid user name and password"),
        ("socks5", [b"HTTP/1.1 400 Bad\r\n\r\n"], b"does not speak SOCKS5"),
    ],
)
def test_a_proxys_refusal_is_explained(rig, scheme, answers, said):
    scripted_proxy(rig, scheme, *answers)
    rig.rule(API)
    response = rig.fetch(API)
    assert response.status == 502 and said in response.content


@pytest.mark.parametrize("port", [80, 443])
def test_a_wrong_password_is_explained_and_not_shown(rig, port):
    company_proxy(rig, 0, "me:mistaken")
    rig.rule(API)
    response = rig.fetch(API, port=port)
    assert response.status == 502 and b"(407)" in response.content and b"mistaken" not in response.content


def test_a_private_address_stays_closed_behind_it(rig):
    lines = company_proxy(rig, 0)
    rig.network.answers[API] = [["10.1.2.3"]]
    rig.rule(API)
    assert (rig.fetch(API).status, lines) == (403, [])


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("example.test", API, True),
        ("x.test, .example.test", API, True),
        ("*.EXAMPLE.test:443", API, True),
        ("example.test:8443", API, False),
        ("ample.test", API, False),
        ("*", API, True),
        ("10.0.0.0/8,<local>,", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    routes = Routes(NetworkSettings(), {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": no_proxy})
    assert (routes.proxy_for(canonical_host(host), 443, False) is None) == direct


def test_settings_beat_the_environment_and_a_bad_one_is_not_quoted():
    environment = {"HTTPS_PROXY": "http://proxy.test:3128"}
    assert (
        Routes(NetworkSettings(upstream_proxy=""), environment).proxy_for(canonical_host(API), 443, False)
        is None
    )
    with pytest.raises(SbxError) as raised:
        Routes(NetworkSettings(upstream_proxy="socks4://me:hunter2@proxy.test:1080"), {})
    assert "hunter2" not in raised.value.message


def socks_proxy(rig, local_port, login):
    """Returns the list of the destinations that it was asked for."""
    asked = []

    def handle(peer):
        peer.recv(100)
        peer.sendall(b"\5\2")
        if peer.recv(600) != b"\1\2me\4p@ss":
            return peer.sendall(b"\1\1")
        peer.sendall(b"\1\0")
        request = peer.recv(300)
        asked.append((request[5:-2].decode(), int.from_bytes(request[-2:])))
        peer.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", local_port)) as onward:
            threading.Thread(target=copy, args=(peer, onward), daemon=True).start()
            return copy(onward, peer)

    rig.internet.hosts.clear()
    rig.settings = f'upstream_proxy = "socks5://{login}@127.0.0.1:{serve_tcp(rig.internet, handle)}"'
    rig.rule(API)
    return asked


def test_the_proxy_and_sbxs_own_requests_go_through_socks(rig):
    asked = socks_proxy(rig, rig.internet.serve(API).port, "me:p%40ss")
    assert rig.fetch(API).status == 200
    with httpx2.Client(transport=Transport(load_settings().network)) as client:
        assert client.get(f"https://{API}/").status_code == 200
    assert asked == [(API, 443)] * 2


def test_a_wrong_password_for_socks_is_explained_and_not_shown(rig):
    socks_proxy(rig, 0, "me:mistaken")
    said = rig.fetch(API).content
    assert b"valid user name and password" in said and b"mistaken" not in said


def test_a_vpns_made_up_addresses_are_dialled_once_the_setting_names_them(rig):
    rig.network.places["198.18.0.7"] = rig.internet.serve(API).port
    rig.internet.hosts.clear()
    rig.network.answers[API] = [["198.18.0.7"]] * 2
    rig.rule(API)
    assert b"network.fake_ip_ranges 198.18.0.0/15" in rig.fetch(API).content and rig.network.dialled == []
    rig.settings = 'fake_ip_ranges = ["198.18.0.0/15"]'
    rig.reload()
    assert rig.fetch(API).status == 200 and rig.network.dialled == ["198.18.0.7"]
