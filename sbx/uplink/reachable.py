"""Keeps blocking clients from waiting for a dead address while another one works.

A host often has a route for IPv6 that loses every packet, and sometimes one for IPv4. httpx, urllib3 and
websocket-client give each address of a name their whole timeout in turn, and have no option to do otherwise.
The one step that they share is getaddrinfo, so the order is chosen there.
"""

import contextlib
import itertools
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

# An entry of getaddrinfo's answer.
Address = tuple[Any, ...]

# How long an address is tried alone, as RFC 8305 recommends.
HEAD_START = 0.25

_timeout: ContextVar[float | None] = ContextVar("timeout", default=None)


@contextlib.contextmanager
def reachable_first(timeout: float) -> Iterator[None]:
    """In this thread, a lookup starts with an address that answers, or fails as a connection would."""
    if not isinstance(socket.getaddrinfo, _Resolver):
        socket.getaddrinfo = _Resolver(socket.getaddrinfo)  # type: ignore[assignment]
    before = _timeout.set(timeout)
    try:
        yield
    finally:
        _timeout.reset(before)


class _Resolver:
    """Stands in for getaddrinfo, and changes nothing outside `reachable_first`."""

    def __init__(self, resolve: Callable[..., Sequence[Address]]) -> None:
        self._resolve = resolve

    def __call__(self, *args: Any, **named: Any) -> Sequence[Address]:
        found, timeout = self._resolve(*args, **named), _timeout.get()
        if timeout is None or len(found) < 2 or any(each[1] != socket.SOCK_STREAM for each in found):
            return found
        winner = _first_to_answer(_alternating(found), time.monotonic() + timeout)
        return sorted(found, key=lambda each: each != winner)


def _alternating(addresses: Sequence[Address]) -> list[Address]:
    preferred = [each for each in addresses if each[0] == addresses[0][0]]
    others = [each for each in addresses if each not in preferred]
    return [each for pair in itertools.zip_longest(preferred, others) for each in pair if each]


def _first_to_answer(untried: list[Address], deadline: float) -> Address:
    failures: list[OSError] = []
    with contextlib.ExitStack() as probes, selectors.DefaultSelector() as pending:
        while untried or pending.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            if untried:
                address = untried.pop(0)
                try:
                    probe = probes.enter_context(socket.socket(*address[:3]))
                    probe.setblocking(False)
                    with contextlib.suppress(BlockingIOError):
                        probe.connect(address[4])
                except OSError as error:
                    failures.insert(0, error)  # a family with no route fails here, and says least
                    continue
                pending.register(probe, selectors.EVENT_WRITE, (probe, address))
            for key, _ in pending.select(min(HEAD_START, left) if untried else left):
                probe, address = pending.unregister(key.fileobj).data
                if not (code := probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return tuple(address)
                failures.append(OSError(code, os.strerror(code)))
    raise failures[-1]
