"""The inspecting proxy beside mitmproxy, on the host, with no VM.

Both terminate TLS, check a rule, swap a placeholder, scrub the answer as a stream and write a log. One client
and one origin serve both, in turns. sbx is reached as a guest reaches it, over the channel, and mitmproxy by
CONNECT. mitmproxy is installed once, into a virtual environment of its own in the tests' cache.
"""

import contextlib
import json
import socket
import subprocess
import sys

import uvloop

from benchmarks.parts.proxy import load
from sbx.http.messages import keep_buffers_mapped
from tests.support.cli import CACHE, REPOSITORY, Sbx, wait_for
from tests.support.machines import peak_memory
from tests.support.proxy import KEY
from tests.support.upstream import Authority

MITMPROXY = "mitmproxy==11.0.2"  # the last that runs on Python 3.11
ROUNDS = 7
SECONDS = 2
CONNECTIONS = 16


def mitmdump():
    venv = CACHE / MITMPROXY.replace("==", "-")
    if not (venv / "bin" / "mitmdump").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        done = subprocess.run([venv / "bin" / "pip", "install", MITMPROXY], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return venv / "bin" / "mitmdump"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def contenders(wrapper=()):
    """The two proxies, running. `wrapper` goes before `-m` in sbx's command line, for a profiler."""
    with contextlib.ExitStack() as stack:
        sbx = Sbx()
        stack.callback(sbx.destroy)

        def start(*command):
            how = {"env": sbx.env, "cwd": sbx.project, "stdout": subprocess.PIPE}
            child = stack.enter_context(subprocess.Popen(list(map(str, command)), **how))
            stack.callback(child.terminate)
            return child

        authority = Authority(sbx.top / "ca")
        origin = start(sys.executable, "-m", "benchmarks.parts.proxy.origin", *authority.issue(load.HOST))
        port = int(origin.stdout.readline())

        # The limit is still checked for each request.
        sbx.configure(
            f'[network]\nca_files = ["{authority.path}"]\nmax_requests_per_second = 1000000\n'
            f'[network.hosts]\n"{load.HOST}:443" = "127.0.0.1:{port}"\n'
        )
        sbx("policy", "preset", "locked")
        sbx("policy", "allow", load.HOST, "--method", "GET", "--path", "/v1/**")
        # The proxy must also look at these for each request.
        sbx("policy", "allow", load.HOST, "--path", "/graphql", "--graphql", "query")
        sbx("policy", "deny", load.HOST, "--path", "/v1/admin/**")
        sbx("secret", "set", "key", "--host", load.HOST, input=KEY)
        sbx("secret", "grant", "key")
        ours = start(sys.executable, *wrapper, "-m", "benchmarks.parts.proxy.supervisor", sbx.top / "channel")
        ready = json.loads(ours.stdout.readline())

        their_port, their_folder = free_port(), sbx.top / "mitmproxy"
        settings = {"confdir": their_folder, "ssl_verify_upstream_trusted_ca": authority.path}
        settings |= {"origin": port, "placeholder": ready["placeholder"], "key": KEY}
        theirs = start(
            mitmdump(),
            *("--quiet", "--listen-host", "127.0.0.1", "--listen-port", their_port),
            *("--scripts", REPOSITORY / "benchmarks/parts/proxy/addon.py"),
            *(word for name, value in settings.items() for word in ("--set", f"{name}={value}")),
        )
        wait_for(lambda: listens(their_port))
        their_ca = their_folder / "mitmproxy-ca-cert.pem"
        yield (
            load.Proxy(load.by_channel(sbx.top / "channel"), ready["ca"], ready["placeholder"], ours.pid),
            load.Proxy(load.by_connect(their_port), their_ca, ready["placeholder"], theirs.pid),
        )


def measure(report):
    rows = [
        ("Inspected HTTPS requests, 1 KiB", "requests/s", 10, "/v1/small", CONNECTIONS, 1),
        ("Inspected bulk transfer on the host", "MB/s", 2, "/v1/bulk", 1, load.BULK / 1e6),
    ]
    keep_buffers_mapped()  # so that the client costs less, for both
    with contenders() as proxies:
        for name, unit, target, path, connections, scale in rows:
            samples = [
                [scale * uvloop.run(proxy.rate(path, connections, SECONDS)) for proxy in proxies]
                for _ in range(1 + ROUNDS)
            ]
            ours, theirs = map(list, zip(*samples[1:], strict=True))  # the first round warms up
            report.compare(name, ours, "mitmproxy with an equal addon", theirs, unit=unit, target=target)
        for name, proxy in zip(("the proxy alone", "mitmproxy"), proxies, strict=True):
            report.figure(f"Peak memory of {name}", peak_memory(proxy.pid) / 2**20, "MB")
