"""Names with made-up lists of loopback addresses, of which some lose every packet."""

import contextlib
import socket

import pytest


class Addresses(contextlib.ExitStack):
    """A test fails if anything waits for a dead address. No name outside `names` resolves."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self.tried, self._dead = {}, [], []
        connect = socket.socket.connect

        def noting(connection, address):
            self.tried.append(address)
            if address in self._dead and connection.gettimeout() != 0:
                pytest.fail(f"it waits for {address}")
            connect(connection, address)

        monkeypatch.setattr(socket.socket, "connect", noting)
        monkeypatch.setattr(socket, "getaddrinfo", self._resolve)

    def _resolve(self, host, *_, **__):
        name = host.decode() if isinstance(host, bytes) else host
        return [
            (socket.AF_INET6 if ":" in each[0] else socket.AF_INET, socket.SOCK_STREAM, 6, "", each)
            for each in self.names[name]
        ]

    def dead(self, host="::1", port=0):
        """The kernel drops what is sent to a listener whose queue is full."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = self.enter_context(
            socket.create_server((host, port), family=family, backlog=0)
        ).getsockname()
        self.enter_context(socket.socket(family)).connect(address)
        self.tried.remove(address)
        self._dead.append(address)
        return address

    def refusing(self):
        bound = self.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return bound.getsockname()
