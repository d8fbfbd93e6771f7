"""Web servers on loopback that stand in for hosts on the internet, under a CA of their own.

with Internet(folder) as internet:
    api = internet.serve("api.example.test", lambda request: Reply(body=b"hello"))
    sbx.configure(internet.config())
"""

import contextlib
import datetime
import ipaddress
import json
import ssl
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    """`path` is its certificate, as a PEM file."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=Test CA")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.path = self.folder / "test-ca.pem"
        self.path.write_bytes(self._sign(self._name, self._key, x509.BasicConstraints(True, None), usage))

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)

    def issue(self, host):
        """The paths of a new certificate for `host` and of its key."""
        try:
            name = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name.from_rfc4514_string("CN=Test server")
        certificate_path, key_path = self.folder / f"{host}.crt", self.folder / f"{host}.key"
        certificate_path.write_bytes(self._sign(subject, key, x509.SubjectAlternativeName([name])))
        key_path.write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return certificate_path, key_path

    def server_context(self, host):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(host))
        return context


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    # The connection's `rfile` and `wfile`, for a handler that writes the answer itself and returns None.
    connection: BaseHTTPRequestHandler

    @property
    def path(self):
        return self.target.partition("?")[0]

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    # Anything but bytes is sent chunked, each piece at once.
    body: bytes | Iterable[bytes] = b""


def echo(request):
    """Answers with the request, as JSON."""
    seen = {
        "method": request.method,
        "target": request.target,
        "headers": {name.lower(): value for name, value in request.headers.items()},
        "length": len(request.body),
    }
    return Reply(headers={"Content-Type": "application/json"}, body=json.dumps(seen).encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._exactly(int(self.headers["Content-Length"] or 0))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self._exactly(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(parts)

    def _exactly(self, count):
        data = self.rfile.read(count)
        if len(data) < count:
            raise ConnectionResetError
        return data

    def _answer(self):
        try:
            request = Request(self.command, self.path, self.headers, self._body(), self)
        except ValueError:
            raise ConnectionResetError from None
        self.server.requests.append(request)
        reply = self.server.handler(request)
        if not reply:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        whole = isinstance(reply.body, bytes)
        if not whole:
            self.send_header("Transfer-Encoding", "chunked")
        elif "Content-Length" not in reply.headers:
            self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(reply.body)
            return
        for piece in filter(None, reply.body):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    """`requests` holds every complete request so far. `handler` may be replaced at any time."""

    request_queue_size = 1024

    def __init__(
        self, handler: Callable[[Request], Reply | None], tls: ssl.SSLContext | None, address="127.0.0.1"
    ):
        super().__init__((address, 0), _Handler)
        self.handler = handler
        self.port = self.server_address[1]
        self.requests = []
        self.connections = 0
        self._tls = tls
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        # The inherited one looks up this machine's name.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def finish_request(self, request, client_address):
        self.connections += 1
        with (
            contextlib.suppress(OSError),
            self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection,
        ):
            super().finish_request(connection, client_address)

    def close(self):
        self.shutdown()
        self.server_close()


class Internet(contextlib.ExitStack):
    def __init__(self, folder, address="127.0.0.1"):
        super().__init__()
        self.address = address
        self.authority = Authority(folder)
        self.hosts = {}

    def serve(self, host, handler=echo, *, tls=True, port=None):
        """Start a server that the proxy reaches as `host`, on port 443 or 80 unless another is given."""
        server = Server(handler, self.authority.server_context(host) if tls else None, self.address)
        self.callback(server.close)
        self.route(host, port or (443 if tls else 80), server.port)
        return server

    def route(self, host, port, local_port):
        """Send `host:port` to a server of your own on loopback."""
        self.hosts[f"{host}:{port}"] = f"{self.address}:{local_port}"

    def config(self, network=""):
        """Text for config.toml. `network` is further lines for the [network] table."""
        routes = "".join(f'"{name}" = "{address}"\n' for name, address in self.hosts.items())
        return f'[network]\nca_files = ["{self.authority.path}"]\n{network}\n[network.hosts]\n{routes}'
