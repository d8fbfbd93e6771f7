"""Keeps a jail from this host's own addresses, by routes that the jail has no right to change.

slirp4netns connects from the host, so those would arrive over loopback, which firewalls trust.
"""

import contextlib
import fcntl
import socket
import struct
from ipaddress import IPv4Network

from sbx.policy.addresses import classify, own_addresses, special_ranges

# Reserved for documentation. The usual 10.0.2.0/24 would hide a part of many private networks.
JAIL_RANGE = IPv4Network("198.51.100.0/24")

# A cloud's metadata, multicast, and loopback too: a socket that is bound to the jail's device would send even
# 127.0.0.1 to slirp4netns.
_ALWAYS = [
    each
    for each in special_ranges()
    if isinstance(each, IPv4Network) and each.prefixlen and classify(each[0]) != "private"
]
_SIOCADDRT, _RTF_UP, _RTF_REJECT = 0x890B, 0x1, 0x200
_RTMGRP_IPV4_ROUTE = 0x40


class Fence:
    def __init__(self, inside: socket.socket) -> None:
        """`inside` is any socket of the jail's network. Call `update` whenever `changes` is readable."""
        self._inside = inside
        self._closed_off: set[IPv4Network] = set()
        self.changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self.changes.bind((0, _RTMGRP_IPV4_ROUTE))

    def update(self) -> None:
        # The messages only say when to look, so it does not matter if some were lost.
        with contextlib.suppress(OSError):
            while self.changes.recv(1):
                pass
        own = (IPv4Network(each) for each in own_addresses() if each.version == 4 and each not in JAIL_RANGE)
        for network in {*_ALWAYS, *own} - self._closed_off:
            self._reject(network)
            self._closed_off.add(network)

    def _reject(self, network: IPv4Network) -> None:
        addresses = (network.network_address.packed, bytes(4), network.netmask.packed)
        fields = (struct.pack("HH4s8x", socket.AF_INET, 0, each) for each in addresses)
        # struct rtentry
        route = struct.pack("L16s16s16sHhLPhPLLH0L", 0, *fields, _RTF_UP | _RTF_REJECT, *[0] * 8)
        fcntl.ioctl(self._inside, _SIOCADDRT, route)
