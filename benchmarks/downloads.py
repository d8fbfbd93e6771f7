"""Downloads and `npm ci` through the proxy, beside the same guest on QEMU's open user-mode network card."""

import asyncio
import base64
import hashlib
import io
import json
import random
import tarfile

from benchmarks.parts import bare
from tests.support.cli import CACHE, Sbx
from tests.support.upstream import Internet, Reply

MEGABYTES, PACKAGES = 32, 50
ROUNDS = {"http": 11, "https": 11, "npm": 3}
NAME = "mirror.example.test"
CARD = ["-netdev", "user,id=open,ipv6=off", "-device", "virtio-net-device,netdev=open"]
# 10.0.2.2 is QEMU's name for the host's loopback.
OPEN_NETWORK = f"""
modprobe virtio_net; nft flush ruleset
ip addr add 10.0.2.15/24 dev eth0; ip link set eth0 up
echo 10.0.2.2 {NAME} >>/etc/hosts
"""
# Each prints the seconds that it took, by the guest's clock.
CURL = "curl -sfo /dev/null -w '%{{time_total}}' {scheme}://{name}:{port}/large"
NPM = """
cd ~/app; rm -rf node_modules ~/.npm; began=$(date +%s.%N)
npm ci --no-audit --no-fund --no-update-notifier >&2
[ $(ls node_modules | wc -l) = {count} ]; awk "BEGIN {{print $(date +%s.%N) - $began}}"
"""


def package(name, chance):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        contents = {f"lib{n}.js": f"// {chance.randbytes(4000).hex()}" for n in range(5)}
        for path, text in (
            contents | {"package.json": json.dumps({"name": name, "version": "1.0.0"})}
        ).items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


def project(packages, port):
    root = {"name": "app", "dependencies": dict.fromkeys(packages, "1.0.0")}
    locked = {
        f"node_modules/{name}": {
            "version": "1.0.0",
            "resolved": f"https://{NAME}:{port}/{name}",
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}",
        }
        for name, data in packages.items()
    }
    return {
        "package.json": root,
        "package-lock.json": {"name": "app", "lockfileVersion": 3, "packages": {"": root} | locked},
    }


async def in_turns(sbx, authority, scripts):
    """By script, our seconds and the peer's. The first round only warms up."""
    async with bare.machine(bare.Recording(sbx, "shop"), restore=False, extra=CARD) as (guest, _):
        await guest.call("await_docker", timeout=600)
        await guest.call("write_files", files=[{"path": "/etc/test-ca.pem", "text": authority.read_text()}])
        assert (await guest.run(["sh", "-ec", OPEN_NETWORK], user="root")).status == 0
        env = dict.fromkeys(("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), "/etc/test-ca.pem")

        async def both(script):
            return float(sbx.sh(script)), float((await guest.run(["bash", "-ec", script], env=env)).stdout)

        return {
            name: [await both(script) for _ in range(1 + ROUNDS[name])][1:]
            for name, script in scripts.items()
        }


def measure(report):
    chance = random.Random(1)
    packages = {f"part-{number}": package(f"part-{number}", chance) for number in range(PACKAGES)}
    files = packages | {"large": bytes(MEGABYTES * 1_000_000)}
    sbx = Sbx(CACHE)
    try:
        with Internet(sbx.top / "internet") as internet:
            ports = {}
            for scheme in ("http", "https"):
                port = internet.serve(
                    NAME, lambda request: Reply(body=files[request.path[1:]]), tls=scheme == "https"
                ).port
                internet.route(NAME, port, port)
                ports[scheme] = port
            sbx.configure(internet.config())
            sbx("create", "--workspace", "none", *(f"--allow={NAME}:{port}" for port in ports.values()))
            for name, content in project(packages, ports["https"]).items():
                sbx.sh(f"mkdir -p ~/app; cat >~/app/{name}", input=json.dumps(content))
            scripts = {
                scheme: CURL.format(scheme=scheme, name=NAME, port=port) for scheme, port in ports.items()
            }
            scripts["npm"] = NPM.format(count=PACKAGES)
            # A boot, as for the peer. It also gives the initramfs that the peer boots from.
            sbx("stop")
            sbx("start")
            taken = asyncio.run(in_turns(sbx, internet.authority.path, scripts))
    finally:
        sbx.destroy()
    for key, name, amount, unit in (
        ("https", "Download into the guest, HTTPS", MEGABYTES, "MB/s"),
        ("http", "Download into the guest, HTTP", MEGABYTES, "MB/s"),
        ("npm", f"`npm ci` of {PACKAGES} packages", PACKAGES, "packages/s"),
    ):
        ours, theirs = ([amount / seconds for seconds in side] for side in zip(*taken[key], strict=True))
        report.compare(
            name, ours, "QEMU's open user-mode card", theirs, unit=unit, target=1 if key == "https" else 0.8
        )
