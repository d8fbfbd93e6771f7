import contextlib
import queue
import socket
import subprocess
import threading
from pathlib import Path

import grpc
import h2.config
import h2.connection
import pytest
from h2 import events

from tests.support.cli import wait_for
from tests.support.proxy import KEY, ask
from tests.support.servers import serve_grpc, start_program
from tests.support.upstream import Reply

API = "api.example.test"


class Client:
    """Sends whatever it is given, valid or not."""

    def __init__(self, rig):
        self.peer = rig.socket(API, context=rig.client_context("h2"))
        lax = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.protocol = h2.connection.H2Connection(lax)
        self.protocol.initiate_connection()

    def send(self, path="/", *more, method="GET", authority=API, body=None):
        number = self.protocol.get_next_available_stream_id()
        head = [(":method", method), (":scheme", "https"), (":authority", authority), (":path", path), *more]
        self.protocol.send_headers(number, head, end_stream=body is None)
        if body is not None:
            self.protocol.send_data(number, body, end_stream=True)
        return number

    def status(self, number):
        """None if the stream or the connection ends first."""
        with contextlib.suppress(ConnectionError):
            self.peer.sendall(self.protocol.data_to_send())
            while data := self.peer.recv(65536):
                for event in self.protocol.receive_data(data):
                    if isinstance(event, events.ResponseReceived) and event.stream_id == number:
                        return int(dict(event.headers)[b":status"])
                    if isinstance(event, events.ConnectionTerminated | events.StreamReset):
                        return None
        return None


def channel(rig, port=443, tls=True):
    target = f"ipv4:127.0.0.1:{rig.port(API, port)}"
    options = [("grpc.default_authority", f"{API}:{port}"), ("grpc.ssl_target_name_override", API)]
    if not tls:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(Path(rig.ca).read_bytes()), options)


@pytest.mark.parametrize(("port", "tls"), [(443, True), (50051, False)])
def test_grpc_streams_both_ways_with_trailers(rig, port, tls):
    serve_grpc(rig.internet, API, port, tls)
    rig.rule(f"{API}:{port}", path=["/test.Echo/*"])
    rig.secret("key", KEY, f"{API}:{port}")
    with channel(rig, port, tls) as connection:
        outbox = queue.Queue()
        call = connection.stream_stream("/test.Echo/Chat")(iter(outbox.get, None), timeout=30)
        # The first ends as the secret begins, and the second is larger than any window.
        for message in (KEY[:6].encode(), bytes(3 << 20), b""):
            outbox.put(message)
            assert next(call) == message
        outbox.put(None)
        assert (list(call), dict(call.trailing_metadata())) == ([], {"farewell": "bye"})
        with pytest.raises(grpc.RpcError) as refused:
            connection.unary_unary("/test.Admin/Drop")(b"", timeout=30)
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert "sbx policy allow" in refused.value.details()


def test_grpc_gets_the_swap_and_its_messages_status_and_trailers_are_scrubbed(rig):
    seen = serve_grpc(rig.internet, API)
    rig.rule(API)
    metadata = [("authorization", rig.secret("key", KEY, API))]
    masked = "*" * len(KEY)
    with channel(rig) as connection:
        call = connection.unary_stream("/test.Echo/Fail")(b"", metadata=metadata, timeout=30)
        assert (next(call).decode(), seen) == (masked, [KEY])
        assert (call.code(), call.details()) == (grpc.StatusCode.NOT_FOUND, masked)
        assert dict(call.trailing_metadata()) == {"got": masked}


def test_large_bodies_pass_between_http2_and_an_http1_server(rig):
    rig.serve(API, lambda request: Reply(body=request.body))
    data = bytes(range(256)) * 20_000
    for upload in (["--data-binary", "@-"], ["-T", "-"]):
        command = [*rig.curl(API), "--http2", *upload, "-w", "%{http_version}", f"https://{API}/"]
        assert subprocess.run(command, input=data, capture_output=True).stdout == data + b"2"


def test_an_empty_post_gets_a_length_and_cookies_are_joined(rig):
    server, client = rig.serve(API), Client(rig)
    assert client.status(client.send("/", ("cookie", "a=1"), ("cookie", "b=2"), method="POST")) == 200
    assert [server.requests[0].headers[name] for name in ("Content-Length", "Cookie")] == ["0", "a=1; b=2"]


def test_a_later_stream_cannot_name_another_authority(rig):
    server, client = rig.serve(API), Client(rig)
    assert client.status(client.send()) == 200
    assert client.status(client.send(authority="other.example.test")) == 403
    assert len(server.requests) == 1


def test_nothing_that_would_mean_something_else_in_http1_is_forwarded(rig):
    server = rig.serve(API)
    for path, fields, details in [
        ("/ HTTP/1.1\r\nHost: x\r\n\r\nGET /admin", [], {}),
        ("/a b", [], {}),
        ("/", [], {"method": "GET /admin"}),
        ("/", [("a", "b\r\nc: d")], {}),
        ("/", [("a: b", "c")], {}),
        ("/", [("host", "other.example.test")], {}),
        ("/", [("transfer-encoding", "chunked")], {"method": "POST", "body": b"0\r\n\r\n"}),
        ("/", [("content-length", "0")], {"method": "POST", "body": b"GET /admin HTTP/1.1\r\n\r\n"}),
        ("/", [("content-length", "5")], {"method": "POST"}),
        ("/", [("content-length", "1"), ("content-length", "2")], {"method": "POST", "body": b"a"}),
    ]:
        client = Client(rig)
        assert client.status(client.send(path, *fields, **details)) is None
    assert server.connections == 0


def test_a_stream_that_is_not_read_stalls_no_other_and_a_reset_frees_it(rig):
    endless = iter(lambda: bytes(65536), None)
    rig.serve(API, lambda request: Reply(body=endless if request.path == "/big" else b""))
    client = Client(rig)
    client.protocol.increment_flow_control_window(1 << 20)
    big = client.send("/big")
    assert client.status(big) == 200
    assert client.status(client.send("/small")) == 200
    client.protocol.reset_stream(big)
    client.peer.sendall(client.protocol.data_to_send())
    wait_for(lambda: not rig.gate.transfers, every=0.01)
    assert max(each.get("received", 0) for each in rig.records("egress-result")) < 1 << 20


# It speaks nothing but HTTP/2, and says GOAWAY before it finishes each answer.
ONLY_HTTP2 = """
const [cert, key] = process.argv.slice(1, 3).map(path => require("fs").readFileSync(path));
require("http2").createSecureServer({cert, key}, (request, response) => {
    response.write(`${request.httpVersion} `);
    request.stream.session.close();
    request.pipe(response);
}).listen(process.argv[3], "127.0.0.1");
"""


def test_http1_reaches_a_server_that_speaks_only_http2_and_keeps_leaving(rig):
    files = rig.internet.authority.issue(API)
    local = start_program(rig.internet, lambda port: ["node", "-e", ONLY_HTTP2, *files, str(port)])
    rig.internet.route(API, 443, local)
    rig.rule(API)
    connection = rig.http(API)
    for body in (b"first", bytes(100_000)):
        assert ask(connection, method="POST", body=body).content == b"2.0 " + body


def test_an_http2_servers_odd_headers_are_repaired(rig):
    def answer(peer):
        lax = h2.config.H2Configuration(False, validate_outbound_headers=False)
        protocol = h2.connection.H2Connection(lax)
        protocol.initiate_connection()
        head = [(":status", "200"), ("set-cookie", "a=\x01b"), *[("content-length", "2")] * 2]
        while data := peer.recv(65536):
            for event in protocol.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    protocol.send_headers(event.stream_id, head)
                    protocol.send_data(event.stream_id, b"ok", end_stream=True)
            peer.sendall(protocol.data_to_send())

    def serve():
        with contextlib.suppress(OSError), context.wrap_socket(listener.accept()[0], True) as peer:
            answer(peer)

    context = rig.internet.authority.server_context(API)
    context.set_alpn_protocols(["h2"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        rig.internet.route(API, 443, listener.getsockname()[1])
        rig.rule(API)
        got = subprocess.run([*rig.curl(API), "--http2", "-i", f"https://{API}/"], capture_output=True).stdout
    assert got.endswith(b"\r\nset-cookie: a= b\r\ncontent-length: 2\r\n\r\nok")
