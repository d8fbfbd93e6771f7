"""Real servers on loopback for the protocols that the proxy carries. Each joins an `Internet`."""

import contextlib
import email
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.cli import wait_for
from tests.support.upstream import Reply


def git_backend(root, login=None):
    """A handler that runs git-http-backend on the repositories in `root`. It may demand an Authorization."""

    def handle(request):
        if login and request.headers["Authorization"] != login:
            return Reply(401, {"WWW-Authenticate": 'Basic realm="git"'})
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.target.partition("?")[2],
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        done = subprocess.run(["git", "http-backend"], input=request.body, env=variables, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(email.message_from_bytes(head))
        return Reply(int(headers.pop("Status", "200")[:3]), headers, body)

    return handle


def serve_websocket(internet, host):
    """Sends the Authorization header that it got, then echoes. Returns the list of those headers."""
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.server import serve

    seen = []

    def handle(peer):
        seen.append(peer.request.headers.get("Authorization", "none"))
        with contextlib.suppress(ConnectionClosed):
            peer.send(iter([seen[-1][:15], seen[-1][15:]]))
            for message in peer:
                peer.send(message)

    server = serve(handle, "127.0.0.1", 0, ssl=internet.authority.server_context(host), ping_interval=None)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    internet.callback(server.shutdown)
    internet.route(host, 443, server.socket.getsockname()[1])
    return seen


def serve_grpc(internet, host, port=443, tls=True):
    """/test.Echo/Chat echoes a stream, and /test.Echo/Fail quotes Authorization in its status and trailers.

    Returns the list of those headers.
    """
    import grpc

    seen = []

    def chat(messages, context):
        yield from messages
        context.set_trailing_metadata([("farewell", "bye")])

    def fail(message, context):
        seen.append(dict(context.invocation_metadata()).get("authorization", "none"))
        context.set_trailing_metadata([("got", seen[-1])])
        yield seen[-1].encode()
        context.abort(grpc.StatusCode.NOT_FOUND, seen[-1])

    methods = {
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_stream_rpc_method_handler(fail),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test.Echo", methods)])
    if tls:
        certificate, key = (each.read_bytes() for each in internet.authority.issue(host))
        local = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    else:
        local = server.add_insecure_port("127.0.0.1:0")
    server.start()
    internet.callback(lambda: server.stop(None).wait())
    internet.route(host, port, local)
    return seen


def serve_tcp(internet, handle):
    """`handle` gets each connection's socket. Returns the port."""

    def guarded(peer, *_):
        with contextlib.suppress(OSError):
            handle(peer)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), guarded)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    internet.callback(server.server_close)
    internet.callback(server.shutdown)
    return server.server_address[1]


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def start_program(internet, command_for):
    """Run `command_for(port)` until the end, and return the port once it listens there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = internet.authority.folder / f"server-{port}.log"
    with log.open("wb") as output:
        child = subprocess.Popen(command_for(port), stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    internet.callback(child.wait)
    internet.callback(child.terminate)

    def listens():
        assert child.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens, every=0.05)
    return port
