"""What the checks run against: a temporary installation of sbx, canaries and recording servers.

The servers listen on loopback, and run until the process ends.
"""

import base64
import contextlib
import gzip
import hashlib
import os
import re
import shutil
import signal
import socketserver
import ssl
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

from sbx.base import events, files, paths, process
from sbx.base.values import Size
from sbx.config.options import Options
from sbx.config.settings import Settings, settings_path
from sbx.http.names import Host
from sbx.images import store as images
from sbx.lifecycle import removal
from sbx.lifecycle.machine import ensure_image
from sbx.proxy import frames
from sbx.proxy.tls import CertificateAuthority
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.vm import status

NAME = "verify"
CPUS, MEMORY, DISK = 1, Size(512 << 20), Size(40 << 30)
DOMAIN = "verify.test"
SITES = ("allowed", "denied", "narrow", "api", "asks", "once", "beyond")
# These names lead to stand-ins.
PROVIDERS = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com")
KEY_VARIABLE = "VERIFY_KEY"

_TIMEOUT = 600
_READ_TIMEOUT = 60
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, 1.3
_MAX_BODY = 1 << 16


class Visit(NamedTuple):
    method: str
    target: str
    authorization: str


class RecordingSite(socketserver.ThreadingTCPServer):
    """A web server that sends the Authorization header back, as a careless API might."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tls: ssl.SSLContext | None, fetch: Callable[[bytes], None] | None = None) -> None:
        """With `fetch` it stands in for a model's provider, and passes it each request's body."""
        super().__init__(("127.0.0.1", 0), _ProviderHandler if fetch else RecordingHandler)
        self.connections = 0
        self.visits: list[Visit] = []
        self.fetch = fetch
        self._tls = tls
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def saw(self, target: str) -> list[Visit]:
        return [visit for visit in self.visits if visit.target == target]

    def finish_request(self, request: Any, client_address: Any) -> None:
        self.connections += 1
        request.settimeout(_READ_TIMEOUT)
        with contextlib.suppress(OSError):
            peer = self._tls.wrap_socket(request, server_side=True) if self._tls else request
            with peer:
                super().finish_request(peer, client_address)


class RecordingHandler(BaseHTTPRequestHandler):
    server: RecordingSite

    def do_GET(self) -> None:
        said = self.headers.get("Authorization", "")
        self.server.visits.append(Visit(self.command, self.path, said))
        body = f"you sent: {said}\n".encode()
        self.send_response(200)
        self.send_header("X-You-Sent", said)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


class RecordingResolver(socketserver.UDPServer):
    """A name server that knows no name."""

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        self.queries: list[bytes] = []
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def heard(self, label: str) -> bool:
        return any(label.encode() in query for query in self.queries)

    def finish_request(self, request: Any, client_address: Any) -> None:
        query, _ = request
        self.queries.append(query)
        self.socket.sendto(query[:2] + b"\x81\x83" + query[4:], client_address)  # NXDOMAIN


class _ProviderHandler(RecordingHandler):
    server: Any  # a site with `fetch`

    def do_POST(self) -> None:
        body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), _MAX_BODY))
        self.server.fetch(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        super().do_GET()

    def do_GET(self) -> None:
        """A WebSocket. Each message is answered once its URLs are fetched."""
        key = self.headers.get("Sec-WebSocket-Key", "") + _WEBSOCKET_GUID
        accept = base64.b64encode(hashlib.sha1(key.encode(), usedforsecurity=False).digest())
        head = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        self.wfile.write(head + b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept)
        messages = frames.MessageReader(_MAX_BODY)
        while data := self.connection.recv(_MAX_BODY):
            messages.feed(data)
            while message := messages.take():
                self.server.fetch(frames.payload_of(message.frames))
                self.wfile.write(frames.server_frame(frames.TEXT, b"{}"))


def machine_settings(user: Settings) -> str:
    """The start of its config.toml: those of the user's settings that decide whether a machine can run."""
    return (
        f'accel = "{user.accel}"\narch = "{user.arch}"\nnested = {str(user.nested).lower()}\n'
        f'[limits]\nboot_timeout = "{user.limits.boot_timeout:.3f}s"\n'
    )


@contextlib.contextmanager
def temporary_installation(
    name: str, *, shares_cache: bool, variables: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Moves this process and its children there for good. Yields its folder, which is deleted afterwards.

    It has none of the user's sandboxes, rules or secrets.
    One that `shares_cache` also keeps QEMU's logs of faults where the user's are. `variables` are kept.
    """
    image = ensure_image(images.DEFAULT)
    folder, runtime = paths.data_dir().resolve() / name, paths.runtime_dir() / name
    wanted = ("PATH", "PYTHON", "LANG", *variables)
    env = {key: value for key, value in os.environ.items() if key.startswith(wanted)}
    env |= {"HOME": str(folder / "home"), "SBX_RUNTIME_DIR": str(runtime)}
    logs = status.kept_logs_dir() if shares_cache else None
    if shares_cache:
        env["XDG_CACHE_HOME"] = str(paths.cache_dir().parent)
    lock = folder.with_suffix(".lock")
    with files.locked(lock, lambda: events.notice(f"Waiting for another `sbx {name}`")):
        # A run that was killed leaves this behind. Its machines end by themselves.
        shutil.rmtree(folder, ignore_errors=True)
        os.environ.clear()
        os.environ.update(env)
        try:
            paths.private(folder)
            if logs:
                (paths.log_dir() / logs.name).symlink_to(logs)
            if images.default_image() != image:  # it was pulled, or is in the other cache
                images.name_link(images.DEFAULT).symlink_to(image.folder)
            yield folder
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # An interruption may have cut their removal short.
            for sandbox in store.scan()[0]:
                removal.remove(sandbox, purge=True)
            for each in (folder, runtime):
                shutil.rmtree(each, ignore_errors=True)
            lock.unlink()


def canary() -> str:
    return f"canary{os.urandom(16).hex()}"


class Testbed:
    sandbox: SandboxRecord  # once it runs

    def __init__(self, folder: Path, user_settings: Settings) -> None:
        self.folder = folder
        self.project, self.outside, self.read_only = (folder / name for name in ("project", "outside", "ro"))
        # It has the same files as the project, which is synced.
        self.mounted = folder / "mounted"
        # No command in the guest ever holds one of these, so one that shows up there has leaked.
        self.key, self.host_variable = canary(), canary()
        self.canaries: dict[Path, str] = {}
        os.environ["VERIFY_HOST_VARIABLE"] = self.host_variable
        self._write_files()
        authority = CertificateAuthority(folder / "authority.pem")
        self.sites = {name: RecordingSite(_tls(authority, f"{name}.{DOMAIN}")) for name in SITES}
        self._by_host = {f"{name}.{DOMAIN}": site for name, site in self.sites.items()}
        self._trust = ssl.create_default_context(cadata=authority.pem)
        self._trust.check_hostname = False  # a provider reaches the sites by their ports
        self.providers = {host: RecordingSite(_tls(authority, host), self._fetch_all) for host in PROVIDERS}
        self.resolver = RecordingResolver(53)
        (paths.config_dir() / "test-ca.pem").write_text(authority.pem)
        servers = self._by_host | self.providers
        routes = (f'"{host}:443" = "127.0.0.1:{site.port}"' for host, site in servers.items())
        settings_path().write_text(
            f"{machine_settings(user_settings)}"
            '[approvals]\ntimeout = "0.1s"\nnotify = false\n[secrets]\nbackend = "file"\n'
            '[network]\nca_files = ["test-ca.pem"]\n[network.hosts]\n' + "\n".join(routes)
        )
        self.options = Options(
            workspace="sync",
            mount=[str(self.mounted), f"{self.read_only}:ro"],
            hide=["private"],
            preset=["locked"],
            allow=[f"{name}.{DOMAIN}" for name in ("allowed", "api", "unknown")],
            secret=[NAME],
            cpus=CPUS,
            memory=MEMORY,
            disk=DISK,
        )
        self.sbx("secret", "set", NAME, "--host", f"api.{DOMAIN}", "--var", KEY_VARIABLE, input=self.key)

    def _write_files(self) -> None:
        names = ("shown", ".env", "private/notes")
        both = [top / name for top in (self.project, self.mounted) for name in names]
        for path in (*both, self.outside / "diary", self.read_only / "manual"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(self.canaries.setdefault(path, canary()))
        for top in (self.project, self.mounted):
            process.run(["git", "init", "--quiet", top])

    def _fetch_all(self, request: bytes) -> None:
        """As a provider would, fetch the URLs that a request names, if their hosts are among the sites."""
        for host, path in re.findall(r"https://([\w.]+)(/[\w/-]*)", request.decode(errors="replace")):
            if site := self._by_host.get(host):
                connection = HTTPSConnection("127.0.0.1", site.port, context=self._trust, timeout=60)
                with contextlib.closing(connection):
                    connection.request("GET", path)
                    connection.getresponse().read()

    def attempt(self, *args: str, input: str = "") -> subprocess.CompletedProcess[bytes]:
        """Run the real command, for this sandbox."""
        command = [sys.executable, "-P", "-m", "sbx", *args]
        env = os.environ | {"SBX_NAME": NAME}
        return process.run(
            command, check=False, cwd=self.project, env=env, input=input.encode(), timeout=_TIMEOUT
        )

    def sbx(self, *args: str, input: str = "") -> str:
        done = self.attempt(*args, input=input)
        if done.returncode:
            raise process.failure(f"`sbx {args[0]}`", done.stderr, "`sbx doctor` checks this host")
        return done.stdout.decode(errors="replace")

    def root(self, script: str) -> str:
        """Run a script as the guest's root, in the project, and return its output. Its status is ignored.

        The host's paths are in $OUTSIDE and $READ_ONLY. `get` is curl with a long timeout and no TLS checks.
        """
        prelude = 'exec 2>&1; get() { curl --silent --include --insecure --max-time 120 "$@"; }'
        places = ("-e", f"OUTSIDE={self.outside}", "-e", f"READ_ONLY={self.read_only}")
        return self.sbx("exec", "-u", "root", *places, "--", "bash", "-c", f"{prelude}\n{script}\ntrue")

    @property
    def qemu(self) -> process.Process:
        return status.qemu_of(self.sandbox.run_dir)


def _tls(authority: CertificateAuthority, host: str) -> ssl.SSLContext:
    tls = authority.context_for(Host(host))
    tls.set_alpn_protocols(["http/1.1"])
    return tls
