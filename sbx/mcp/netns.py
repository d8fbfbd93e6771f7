"""A small program that joins a jail's network namespace, to open sockets or to start the jail in it."""

import os
import signal
import socket
from collections.abc import Iterator, Sequence

from sbx.base.namespaces import checked, libc


def _sockets(addresses: Sequence[str]) -> Iterator[socket.socket]:
    """One through which routes are added, and then a listening one for each ADDRESS:PORT."""
    yield socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for address in addresses:
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            yield socket.create_server((host, int(port)), family=family)
        except OSError:
            if family == socket.AF_INET:  # otherwise the host has IPv6 turned off
                raise


def _send_sockets(channel: str, *addresses: str) -> None:
    with socket.socket(fileno=int(channel)) as parent:
        for each in _sockets(addresses):
            with each:
                socket.send_fds(parent, [b"."], [each.fileno()])


def main(user: str, network: str, job: str, *arguments: str) -> None:
    for handle in (int(user), int(network)):
        checked(libc.setns(handle, 0))
        os.close(handle)
    if job == "start":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        os.execv(arguments[0], arguments)
    else:
        _send_sockets(*arguments)
