"""A small program that joins a jail's network namespace, to prepare it or to start the jail in it."""

import ctypes
import fcntl
import os
import signal
import socket
import struct

from sbx.namespaces import checked, libc

DEVICE = "tap0"

_SIOCADDRT, _RTF_UP = 0x890B, 1


def _keep_loopback_inside() -> None:
    """A socket that is bound to the device could address 127.0.0.1, and slirp4netns would deliver that.

    With this route the kernel looks for such an address on the link, where nobody answers for it.
    """

    def address(text: str) -> bytes:
        return struct.pack("HH4s8x", socket.AF_INET, 0, socket.inet_aton(text))

    device = ctypes.create_string_buffer(DEVICE.encode())
    addresses = map(address, ("127.0.0.0", "0.0.0.0", "255.0.0.0"))
    # struct rtentry
    route = struct.pack(
        "L16s16s16sHhLPhPLLH0L", 0, *addresses, _RTF_UP, *[0] * 4, ctypes.addressof(device), 0, 0, 0
    )
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCADDRT, route)


def _listen(channel: str, *addresses: str) -> None:
    """Send back a listening socket for each ADDRESS:PORT."""
    with socket.socket(fileno=int(channel)) as parent:
        for address in addresses:
            host, _, port = address.rpartition(":")
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = socket.create_server((host, int(port)), family=family)
            except OSError:
                if family == socket.AF_INET6:  # the host has IPv6 turned off
                    continue
                raise
            with listener:
                socket.send_fds(parent, [b"."], [listener.fileno()])


def _start(*command: str) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


def main(user: str, network: str, job: str, *arguments: str) -> None:
    for handle in (int(user), int(network)):
        checked(libc.setns(handle, 0))
        os.close(handle)
    if job == "start":
        _start(*arguments)
    elif job == "listen":
        _listen(*arguments)
    else:
        _keep_loopback_inside()
