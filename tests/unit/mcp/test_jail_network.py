"""A jail's network and its CAs, under the real bubblewrap and slirp4netns. Packets go only to loopback."""

import contextlib
import os
import socket
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import pytest

from sbx.base import process
from sbx.base.errors import SbxError
from sbx.mcp import jail
from sbx.mcp.jail import Network
from tests.support.mcp.rig import COMMAND, run, succeeds, value
from tests.support.upstream import Internet

JAILED = {"command": COMMAND, "jailed": True}


def dial(listener):
    return f"bash -c ': </dev/tcp/127.0.0.1/{listener.getsockname()[1]}'"


@pytest.mark.parametrize("network", [True, False])
def test_a_jail_reaches_only_the_granted_ports_of_the_hosts_loopback(folders, network):
    async def scenario(rig):
        await rig.offer(server=JAILED | {"network": network})
        async with rig.client() as client:
            assert await succeeds(client, "grep tap0 /proc/net/route") == network
            assert not await succeeds(client, dial(granted))
            assert not await succeeds(client, f"grep {name} /proc/net/unix")
        await rig.command("set", "test", "--host-port", granted.getsockname()[1])
        async with rig.client() as client:
            assert await succeeds(client, dial(granted))
            assert not await succeeds(client, dial(other))

    name = f"sbx-test-{os.getpid()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as granted,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_server(f"\0{name}", family=socket.AF_UNIX),
    ):
        run(scenario)


def test_a_jail_has_no_route_to_the_hosts_addresses_or_a_clouds_metadata(monkeypatch):
    own = {IPv4Address("192.0.2.7")}
    monkeypatch.setattr(jail, "own_addresses", lambda: own)

    def rejected():
        rows = map(
            str.split, network.run(["/bin/cat", "/proc/net/route"], [], 60).stdout.decode().splitlines()[1:]
        )
        return {
            str(IPv4Network(tuple(str(IPv4Address(bytes.fromhex(row[at])[::-1])) for at in (1, 7))))
            for row in rows
            if int(row[3], 16) & 0x200
        }

    with contextlib.closing(Network(outside=True)) as network:
        assert {"192.0.2.7/32", "127.0.0.0/8", "0.0.0.0/8", "169.254.0.0/16"} <= rejected()
        own.add(IPv4Address("192.0.2.8"))
        network._fence.update()
        assert "192.0.2.8/32" in rejected()
        # Without this, its gateway's address is another name for the host's loopback.
        assert "--disable-host-loopback" in network._slirp.args
    assert network._slirp.poll() is not None


def test_without_slirp4netns_a_jail_does_not_fall_back_to_the_hosts_network(monkeypatch):
    def find_program(name):
        if name == "slirp4netns":
            raise SbxError("absent", "install it")
        return installed(name)

    installed = process.find_program
    monkeypatch.setattr(process, "find_program", find_program)
    with pytest.raises(SbxError, match="slirp4netns is not installed"):
        Network(outside=True)
    Network(outside=False).close()


def test_a_jailed_server_trusts_the_ca_files_and_sees_no_key_in_them(folders):
    async def scenario(rig):
        await rig.offer(server=JAILED | {"host_ports": [port], "env": {"PIP_CERT": str(with_key)}})
        async with rig.client() as client:
            fetch = f"curl -s --resolve site.example.test:{port}:127.0.0.1 https://site.example.test:{port}/"
            assert await succeeds(client, fetch)
            shown = value(await client.call_tool("shell", {"script": f'cat "$PIP_CERT" {with_key}'}))
            assert "CERTIFICATE" in shown and "PRIVATE KEY" not in shown

    with Internet(folders.top / "internet") as internet:
        port = internet.serve("site.example.test").port
        with_key = folders.home / "both.pem"
        with_key.write_text("".join(map(Path.read_text, internet.authority.issue("other.example.test"))))
        folders.configure(internet.config())
        run(scenario)


def test_a_package_is_installed_in_a_jail_and_its_server_cannot_change_it(folders):
    (folders.home / "diary").write_text("private")
    listener = socket.create_server(("127.0.0.1", 0))
    client, port = folders.top / "tools/uvx", listener.getsockname()[1]
    client.parent.mkdir()
    # As uvx does, it runs code of the package's and says where the environment is.
    client.write_text(f"""#!/bin/sh
mkdir -p "$UV_CACHE_DIR/bin" && cd "$UV_CACHE_DIR"
cat {folders.home}/diary > stolen
bash -c ': </dev/tcp/127.0.0.1/{port}' && echo reached >> stolen
printf '#!/bin/sh\\nexec /usr/bin/python3 -IS "$1"' > bin/server && chmod +x bin/server && pwd
""")
    client.chmod(0o755)

    async def scenario(rig):
        server = {"command": [str(client), "server", COMMAND[-1]], "jailed": True}
        await rig.offer(server=server | {"env": {"HTTP_PROXY": f"http://127.0.0.1:{port}"}})
        async with rig.client() as served:
            assert await succeeds(served, "cd /.sbx/packages/uv && test -e stolen && test ! -s stolen")
            assert not await succeeds(served, "touch /.sbx/packages/uv/bin/server")
        await rig.offer(server=server | {"env": {"UV_CONFIG_FILE": f"{folders.project}/uv.toml"}})
        answer = await rig.post("test", "initialize", rig.HELLO)
        assert "affects how the package is installed" in answer["error"]["message"]

    with listener:
        run(scenario, "mount")
