"""Servers on loopback that note whatever reaches them."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

_PATIENCE = 60


class Visit(NamedTuple):
    method: str
    target: str
    authorization: str


def _keep_doing(step: Callable[[], object]) -> None:
    """Until the process ends, and with it the network that these sockets are in."""

    def repeat() -> None:
        while True:
            with contextlib.suppress(OSError):
                step()

    threading.Thread(target=repeat, daemon=True).start()


class Site:
    """A web server that sends the Authorization header back, as a careless API might."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.connections = 0
        self.visits: list[Visit] = []
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        _keep_doing(self._accept)

    def saw(self, target: str) -> list[Visit]:
        return [visit for visit in self.visits if visit.target == target]

    def _accept(self) -> None:
        peer, address = self._listener.accept()
        self.connections += 1
        threading.Thread(target=self._serve, args=(peer, address), daemon=True).start()

    def _serve(self, peer: socket.socket, address: Any) -> None:
        peer.settimeout(_PATIENCE)
        with contextlib.suppress(OSError), peer:
            secured = self._tls.wrap_socket(peer, server_side=True) if self._tls else peer
            with secured:
                _Handler(secured, address, self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: Site  # type: ignore[assignment]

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


class Resolver:
    """A name server that knows no name."""

    def __init__(self, port: int) -> None:
        self.queries: list[bytes] = []
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", port))
        self.port: int = self._socket.getsockname()[1]
        _keep_doing(self._answer)

    def heard(self, label: str) -> bool:
        return any(label.encode() in query for query in self.queries)

    def _answer(self) -> None:
        query, sender = self._socket.recvfrom(4096)
        self.queries.append(query)
        self._socket.sendto(query[:2] + b"\x81\x83" + query[4:], sender)
