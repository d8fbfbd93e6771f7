"""`sbx serve` in a pod, through the API server's exec, so that Kubernetes' own rights decide who gets in."""

import contextlib
import socket
from typing import Any

import websocket
from kubernetes import client, stream

from sbx.channel.frames import MAX_PAYLOAD
from sbx.errors import UnreachableError
from sbx.remote.calling import Server, lost
from sbx.remote.cluster.namespace import PASSING, RETRY, Namespace
from sbx.remote.connection import Connection, in_background
from sbx.text import one_line

# The first byte of each message.
_STDIN, _STDOUT = b"\0", b"\1"


def _is_passing(cause: BaseException | None) -> bool:
    if isinstance(cause, websocket.WebSocketBadStatusException):
        return cause.status_code in PASSING
    return isinstance(cause, ConnectionError | websocket.WebSocketConnectionClosedException)


def open_exec(namespace: Namespace, pod: str) -> Any:
    # A client of its own, since `stream` swaps out a part of the one that it is given.
    execute = client.CoreV1Api(namespace.new_client()).connect_get_namespaced_pod_exec
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), True)
    retry = RETRY
    with namespace.asking():
        while True:
            try:
                return stream.stream(
                    execute,
                    pod,
                    namespace.name,
                    command=["sbx", "serve", "--stdio"],
                    _preload_content=False,
                    **streams,
                ).sock
            except client.ApiException as error:
                # The library repeats no upgrade, and gives every failure of one the same status.
                if not retry.total or not _is_passing(error.__context__):
                    raise
                retry = retry.increment()
                retry.sleep()


def connect(namespace: Namespace, pod: str) -> Server:
    web = open_exec(namespace, pod)
    ours, theirs = socket.socketpair()
    said = bytearray()

    def receive() -> None:
        with contextlib.suppress(OSError, websocket.WebSocketException):
            while (message := web.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                if message[1][:1] == _STDOUT:
                    theirs.sendall(message[1][1:])
                else:
                    said[:] = (said + message[1][1:])[-2000:]
        with contextlib.suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    def send() -> None:
        with theirs, contextlib.suppress(OSError, websocket.WebSocketException):
            while data := theirs.recv(MAX_PAYLOAD):
                web.send_binary(_STDIN + data)
            web.send_close()
        web.abort()
        web.shutdown()

    def explain() -> UnreachableError:
        if connection.was_answered:
            return lost(namespace.address)
        return UnreachableError(
            f"`sbx serve` did not start in the pod {pod}: {one_line(said.decode(errors='replace'), 400)}",
            "check the setting kubernetes.image",
        )

    connection = Connection(ours)
    in_background(receive)
    in_background(send)
    server = Server(namespace.address, connection, explain)
    server.check_version()
    return server
