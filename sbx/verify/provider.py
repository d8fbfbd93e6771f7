"""A stand-in for a model's provider, which fetches the test servers' URLs that a request names."""

import base64
import contextlib
import gzip
import hashlib
import http.client
import re
import ssl
from collections.abc import Mapping

from sbx.egress import frames
from sbx.verify.recorders import RecordingHandler, RecordingSite

_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, 1.3
_MAX_BODY = 1 << 16


class FetchingProvider(RecordingSite):
    """`sites` are by host. It contacts nothing else."""

    def __init__(
        self, tls: ssl.SSLContext, sites: Mapping[str, RecordingSite], trust: ssl.SSLContext
    ) -> None:
        self._sites = sites
        self._trust = trust
        super().__init__(tls, _Handler)

    def fetch_all(self, request: bytes) -> None:
        for host, path in re.findall(r"https://([\w.]+)(/[\w/-]*)", request.decode(errors="replace")):
            if site := self._sites.get(host):
                connection = http.client.HTTPSConnection(
                    "127.0.0.1", site.port, context=self._trust, timeout=60
                )
                with contextlib.closing(connection):
                    connection.request("GET", path)
                    connection.getresponse().read()


class _Handler(RecordingHandler):
    server: FetchingProvider

    def do_POST(self) -> None:
        body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), _MAX_BODY))
        self.server.fetch_all(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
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
                self.server.fetch_all(frames.payload_of(message.frames))
                self.wfile.write(frames.server_frame(frames.TEXT, b"{}"))
