"""Servers on loopback that record whatever reaches them. They run until the process ends."""

import contextlib
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

_READ_TIMEOUT = 60


class Visit(NamedTuple):
    method: str
    target: str
    authorization: str


class RecordingSite(socketserver.ThreadingTCPServer):
    """A web server that sends the Authorization header back, as a careless API might."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tls: ssl.SSLContext | None, handler: "type[RecordingHandler] | None" = None) -> None:
        super().__init__(("127.0.0.1", 0), handler or RecordingHandler)
        self.connections = 0
        self.visits: list[Visit] = []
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
