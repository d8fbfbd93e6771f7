"""The page server on real sockets, with servers on loopback in place of a guest's."""

import asyncio
import contextlib
import socket
from urllib.parse import urlsplit

import httpx2
import pytest
import uvloop
import websockets
from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.channel.mux import in_background, relay
from sbx.http.messages import Body, HttpRequest
from sbx.ports import page_headers, page_server, pages
from sbx.ports.pages import Pages, Site
from tests.support.channel import channel_pair
from tests.support.inline import stopped_sandbox

SITE = Site("login", 20001)
HOST = "3000.login.localhost:20001"


def request(target="/", upgrade=False, **headers):
    fields = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return HttpRequest(b"GET", HOST.encode(), target.encode(), fields, 0, Body(), upgrade)


def changed(name, value):
    return page_headers.for_browser(SITE, request(), [(name, value.encode())])[0][1].decode()


@pytest.mark.parametrize(
    ("host", "port"),
    [
        (HOST, 3000),
        ("80.LOGIN.localhost", 80),
        ("3000-login.localhost:9", 3000),
        ("3000.billing.localhost:20001", None),
        ("3000.login-2.localhost:20001", None),
        ("3000.login.localhost.example.test", None),
        ("65536.login.localhost", None),
        ("0.login.localhost", None),
        ("127.0.0.1:20001", None),
        (f"{HOST}, {HOST}", None),
    ],
)
def test_only_the_site_s_own_names_lead_to_a_port(host, port):
    assert page_headers.guest_port(SITE, host.encode()) == port


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ("http://localhost:3000/a?b=//c", f"http://{HOST}/a?b=//c"),
        ("http://localhost:20001/a", f"http://{HOST}/a"),
        ("//[::1]:8000", "http://8000.login.localhost:20001"),
        ("http://3000.login.localhost/dir/", f"http://{HOST}/dir/"),
        ("http://3000.login.localhost:3000/", f"http://{HOST}/"),
        ("/relative", None),
        ("https://localhost:3000/", None),
        ("http://localhost.example.test/", None),
    ],
)
def test_a_redirect_to_the_guest_s_own_address_stays_on_the_site(sent, seen):
    assert changed(b"location", sent) == (seen or sent)


def test_no_cookie_is_for_a_domain_beyond_the_site():
    assert changed(b"set-cookie", "a=1; Domain=localhost; Path=/") == "a=1; Path=/"
    assert changed(b"set-cookie", "a=1;domain = .billing.localhost;DOMAIN=localhost") == "a=1"
    for kept in ("a=1; Domain=.login.localhost", "domain=localhost; Path=/"):
        assert changed(b"set-cookie", kept) == kept


def test_a_page_that_retries_or_reloads_by_itself_is_not_deliberate():
    def is_deliberate(site, mode="navigate", **more):
        return page_headers.is_deliberate(request(sec_fetch_site=site, sec_fetch_mode=mode, **more))

    assert is_deliberate("none") and is_deliberate("cross-site")
    assert is_deliberate("same-origin", sec_fetch_user="?1")
    assert page_headers.is_deliberate(request(sec_fetch_mode="cors"))  # Node's fetch
    assert not is_deliberate("same-origin")
    assert not is_deliberate("same-origin", "cors")
    assert not is_deliberate("none", sec_purpose="prefetch")
    assert not page_headers.is_deliberate(request(upgrade=True, origin=f"http://{HOST}"))


def test_only_the_page_s_own_origin_is_passed_off_as_localhost_to_next():
    def origin(target, value):
        return page_headers.for_server(request(target, origin=value), 3000)[0][1].decode()

    assert origin("/_next/webpack-hmr", f"http://{HOST}") == "http://localhost:3000"
    assert origin("/_next/webpack-hmr", "http://example.test") == "http://example.test"
    assert origin("/form", f"http://{HOST}") == f"http://{HOST}"


def test_a_site_is_kept_where_it_can_be_and_its_name_is_never_another_s(folders):
    first = stopped_sandbox()
    (second := replace(first, id="b" * 12, name="other", primary=False)).store()
    for each in (first, second):
        pages.reserve_site(each, "login")
    site = Pages.of(first).site
    assert (site.name, Pages.of(second).site.name) == ("login", "login-2")

    again, sockets = pages.bind_site(first, "login")
    moved, more = pages.bind_site(first, "login")
    for each in sockets + more:
        each.close()
    assert again == site
    assert moved == Pages.of(first).site
    assert (moved.name, moved.host_port == site.host_port) == ("login", False)


class Backend:
    """Port 3000 leads, over a channel, to the server at `target`."""

    def __init__(self, target):
        self.target, self.dials, self.touches = target, [], 0
        self.mux = channel_pair(None, lambda stream, header: in_background(self.carry(stream)))[0]

    async def carry(self, stream):
        await relay(stream, *await asyncio.open_connection("127.0.0.1", self.target))

    async def dial(self, port, wake):
        self.dials.append(wake)
        if port != 3000:
            raise SbxError("nothing listens", "wait")
        return self.mux.open({}, quiet=True)

    def touch(self):
        self.touches += 1


@pytest.fixture
def serve(folders):
    """Runs `check(client, server)`, with the server that `start()` makes behind port 3000."""

    async def run(start, check, **options):
        guest = await start()
        backend = Backend(guest.sockets[0].getsockname()[1])
        with contextlib.closing(page_server.PageServer(stopped_sandbox(), backend, **options)) as server:
            await server.listen("login")
            address, host = (
                f"http://127.0.0.1:{server.site.host_port}",
                urlsplit(server.site.url(3000)).netloc,
            )
            async with httpx2.AsyncClient(
                base_url=address, headers={"Host": host}, trust_env=False, timeout=60
            ) as client:
                await check(client, server)
        guest.close()

    return lambda *args, **options: uvloop.run(run(*args, **options))


def answering(respond):
    """`respond(head, reader, writer)` gets each request of a connection."""

    async def connected(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                await respond(await reader.readuntil(b"\r\n\r\n"), reader, writer)

    return lambda: asyncio.start_server(connected, "127.0.0.1", 0)


def whole(content, status=200):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(content), content)


async def echo(head, reader, writer):
    writer.write(whole(await reader.readexactly(3_000_000) if head.startswith(b"POST") else head))
    if b"/last" in head:
        raise EOFError


def test_requests_pass_unchanged_over_a_connection_that_is_kept(serve):
    async def check(client, server):
        for path in ("/one", "/last", "/again"):
            assert (await client.get(path)).text.startswith(f"GET {path} HTTP/1.1\r\nHost: 3000.login.")
        assert server.backend.dials == [True, True]
        assert (await client.post("/", content=b"x" * 3_000_000)).content == b"x" * 3_000_000
        assert server.backend.touches and not server.awaited and not server.backend.mux.traffic

    serve(answering(echo), check)


def test_a_wrong_name_or_origin_reaches_no_server(serve):
    async def check(client, server):
        wrong = await client.get("/", headers={"Host": "rebound.example.test"})
        assert wrong.status_code == 421 and "login" not in wrong.text
        assert (await client.get("/", headers={"Origin": "http://1.billing.localhost"})).status_code == 403
        assert (await client.get("/", headers={"Large": "x" * 70_000})).status_code == 431
        assert not server.backend.dials
        assert (await client.get("/", headers={"Origin": server.site.url(5173)})).status_code == 200
        absent = await client.get("/", headers={"Host": "81.login.localhost"})
        assert (absent.status_code, absent.text) == (502, "sbx: nothing listens; wait\n")

    serve(answering(echo), check)


def test_an_event_stream_arrives_as_it_is_sent_and_is_no_visit(serve):
    async def beat(head, reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbeat\r\n")

    async def check(client, server):
        async with client.stream("GET", "/", headers={"Accept": "text/event-stream"}) as response:
            async with contextlib.aclosing(response.aiter_raw()) as parts:
                assert await anext(parts) == b"beat"
            assert not server.backend.touches and not server.awaited

    serve(answering(beat), check)


def test_a_websocket_works_and_is_no_visit(serve):
    async def repeat(peer):
        async for message in peer:
            await peer.send(message)

    async def check(client, server):
        url, near = server.site.url(3000), socket.create_connection(("127.0.0.1", server.site.host_port))
        async with websockets.connect(url.replace("http", "ws"), sock=near, origin=url) as peer:
            await peer.send("ping")
            assert await peer.recv() == "ping"
        assert (server.backend.dials, server.backend.touches, server.backend.mux.traffic) == ([False], 0, 0)

    serve(lambda: websockets.serve(repeat, "127.0.0.1", 0), check)


def test_rails_gets_a_name_that_it_accepts_and_other_protocols_get_a_notice(serve):
    async def refuse(head, reader, writer):
        writer.write(b"-ERR\r\n" if b"/redis" in head else whole(b"Blocked hosts: config.hosts << x", 403))

    async def check(client, server):
        short = f"3000-login.localhost:{server.site.host_port}"
        assert (await client.get("/a?b")).headers["location"] == f"http://{short}/a?b"
        assert (await client.get("/", headers={"Host": short})).status_code == 403
        assert "its answer is not HTTP" in (await client.get("/redis")).text

    serve(answering(refuse), check)


def test_a_head_that_never_ends_and_a_connection_too_many_are_cut(serve, monkeypatch):
    async def is_cut(server):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.site.host_port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(b"GET / HTTP/1.1\r\n")
            return await asyncio.wait_for(reader.read(), 60) == b""
        return True

    async def check(client, server):
        assert await is_cut(server)
        monkeypatch.setattr(page_server, "MAX_CONNECTIONS", 1)
        server.head_timeout = 600
        assert (await client.get("/")).status_code == 200
        assert await is_cut(server)

    serve(answering(echo), check, head_timeout=0.05)
