#!/usr/bin/python3 -IS
"""sbx-mcp NAME: a granted MCP server over standard input and output, for clients that speak no HTTP.

A client gives up on a server that exits, and a snapshot or a suspend breaks every connection. After a break
this fails the calls that were under way, and connects and repeats the handshake when the next message comes.
"""

import json
import os
import select
import socket
import sys
from typing import Any

GATEWAY = ("mcp.sbx.internal", 80)
_HANDSHAKE = ("initialize", "notifications/initialized")
_CONNECTION_CLOSED = -32000


def _connect(name: str, address: tuple[str, int]) -> socket.socket:
    link = socket.create_connection(address)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    request = (
        f"GET /{name} HTTP/1.1\r\nHost: {GATEWAY[0]}\r\nConnection: upgrade\r\nUpgrade: mcp-stdio\r\n\r\n"
    )
    link.sendall(request.encode())
    with link.makefile("rb", buffering=0) as answer:
        status = answer.readline()
        while answer.readline().strip():
            pass
        if status.startswith(b"HTTP/1.1 101"):
            return link
        said = _parse(answer.read() or b"").get("error", {}).get("message")
    link.close()
    raise ConnectionError(said or "the gateway closed the connection")


def _parse(line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}


def _emit(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


class Shim:
    def __init__(self, name: str, address: tuple[str, int] = GATEWAY) -> None:
        self._name = name
        self._address = address
        self._link: socket.socket | None = _connect(name, address)
        self._handshake: dict[str, bytes] = {}
        self._waiting: set[str] = set()
        self._repeated: str | None = None
        # Never sent in one blocking call: the gateway may be waiting for us to read.
        self._unsent = bytearray()
        self._unread = bytearray()

    def run(self) -> None:
        typed, listening = bytearray(), True
        while listening or self._waiting:
            links = [self._link] if self._link else []
            sources: list[Any] = [0, *links] if listening else links
            readable = select.select(sources, links if self._unsent else [], [])[0]
            if 0 in readable:
                data = os.read(0, 65536)
                listening = bool(data)
                for line in _lines(typed, data or b"\n"):
                    self._from_client(line)
            if self._link:
                self._exchange(self._link, self._link in readable)

    def _from_client(self, line: bytes) -> None:
        message = _parse(line)
        method, params = message.get("method"), message.get("params")
        if method and isinstance(message.get("id"), int | str):
            self._waiting.add(json.dumps(message["id"]))
        if method == "notifications/cancelled" and isinstance(params, dict):
            self._waiting.discard(json.dumps(params.get("requestId")))
        if self._link is None:
            try:
                self._link = _connect(self._name, self._address)
            except OSError as error:
                self._broken(str(error))
                return
            if "initialize" in self._handshake and method != "initialize":
                self._repeated = json.dumps(_parse(self._handshake["initialize"]).get("id"))
                self._unsent += b"\n".join(self._handshake.values()) + b"\n"
        if method in _HANDSHAKE:
            self._handshake[method] = line
        self._unsent += line + b"\n"

    def _exchange(self, link: socket.socket, readable: bool) -> None:
        try:
            if readable:
                if not (data := link.recv(65536)):
                    raise ConnectionResetError
                for line in _lines(self._unread, data):
                    self._from_gateway(line)
            if self._unsent:
                del self._unsent[: link.send(self._unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:
            link.close()
            self._broken("the connection to the sbx gateway broke; the call may or may not have run")

    def _from_gateway(self, line: bytes) -> None:
        message = _parse(line)
        if "method" not in message:
            number = json.dumps(message.get("id"))
            if number == self._repeated:
                self._repeated = None
                return
            self._waiting.discard(number)
        _emit(line)

    def _broken(self, why: str) -> None:
        self._link = None
        self._unsent.clear()
        self._unread.clear()
        error = {"code": _CONNECTION_CLOSED, "message": why}
        while self._waiting:
            reply = {"jsonrpc": "2.0", "id": json.loads(self._waiting.pop()), "error": error}
            _emit(json.dumps(reply).encode())


def _lines(buffer: bytearray, data: bytes) -> list[bytes]:
    """The lines that `data` completes. The rest stays in `buffer`."""
    buffer += data
    if b"\n" not in data:
        return []
    *lines, buffer[:] = bytes(buffer).split(b"\n")
    return [line for line in lines if line.strip()]


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: sbx-mcp NAME")
    try:
        Shim(sys.argv[1]).run()
    except OSError as error:
        sys.exit(f"sbx-mcp: {error}")
