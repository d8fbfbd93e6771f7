import asyncio
import http.server
import socket
import threading

import httpx2
import pytest

from sbx.config.settings import NetworkSettings
from sbx.http import transports
from sbx.http.transports import AsyncTransport, Transport
from sbx.proxy.dial import Network
from tests.support.addresses import Addresses

URL = "http://mirror.test/file"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["Host"].encode())


@pytest.fixture
def addresses(folders, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Addresses(monkeypatch) as made:
        yield made


@pytest.fixture
def live():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def fetch():
    with transports.download_client() as client, transports.download(client, URL, "") as pieces:
        return b"".join(pieces)


def test_a_download_turns_to_ipv4_after_one_of_many_dead_ipv6_addresses(addresses, live):
    dead = [addresses.dead() for _ in range(4)]
    addresses.names["mirror.test"] = [*dead, live]
    assert fetch() == b"mirror.test"
    assert addresses.tried[:2] == [dead[0], live]


def test_dead_and_refusing_addresses_of_one_family_are_passed_over_too(addresses, live):
    addresses.names["mirror.test"] = [addresses.dead("127.0.0.1"), addresses.refusing(), live]
    assert fetch() == b"mirror.test"


def test_so_is_a_dead_address_of_the_upstream_proxy(addresses, live, folders):
    folders.configure('[network]\nupstream_proxy = "http://proxy.test"\n')
    addresses.names["proxy.test"] = [addresses.dead(), live]
    assert fetch() == b"mirror.test"


def test_where_no_address_works_the_reason_is_given(addresses):
    addresses.names["mirror.test"] = [addresses.refusing(), addresses.refusing()]
    with pytest.raises(transports.InterruptedDownloadError, match="refused"):
        fetch()
    addresses.names["mirror.test"] = [addresses.dead(), addresses.dead("127.0.0.1")]
    client = httpx2.Client(transport=Transport(NetworkSettings()), timeout=0.5)
    with client, pytest.raises(httpx2.ConnectTimeout):
        client.get(URL)


def test_the_lookups_of_a_program_that_imports_sbx_stay_as_they_are(addresses, live):
    listed = addresses.names["mirror.test"] = [addresses.dead(), live]
    fetch()
    addresses.tried.clear()
    assert [each[4] for each in socket.getaddrinfo("mirror.test", 80)] == listed
    assert addresses.tried == []


def test_the_client_of_mcp_servers_does_not_wait_either(addresses, live):
    addresses.names["mirror.test"] = [addresses.dead(port=live[1]), live]

    async def get():
        async with httpx2.AsyncClient(transport=AsyncTransport(NetworkSettings()), timeout=60) as client:
            return (await client.get(f"http://mirror.test:{live[1]}/")).status_code

    assert asyncio.run(get()) == 200


def test_the_proxys_dialler_starts_with_ipv4(addresses, live):
    addresses.names["mirror.test"] = [addresses.dead(), live]
    assert asyncio.run(Network().resolve("mirror.test")) == ["127.0.0.1", "::1"]
