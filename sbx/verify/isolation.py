"""A network of its own for this process and all that it starts: loopback, and nothing else.

So a guard that fails lets the guest reach only the witnesses, and every lookup by the host lands at one.
"""

import ctypes
import fcntl
import os
import re
import socket
import struct
from pathlib import Path

from sbx.errors import SbxError

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolate(scratch: Path) -> None:
    """There is no way back. It must come before the first thread, as the kernel demands."""
    libc = ctypes.CDLL(None, use_errno=True)

    def checked(status: int) -> None:
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: Path | None, target: str, flags: int) -> None:
        checked(libc.mount(source and bytes(source), target.encode(), None, ctypes.c_ulong(flags), None))

    user, group = os.geteuid(), os.getegid()
    try:
        if libc.unshare(_NEW_MOUNTS | _NEW_NETWORK):
            checked(libc.unshare(_NEW_USER | _NEW_MOUNTS | _NEW_NETWORK))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        mount(None, "/", _RECURSIVE | _SLAVE)
        for target, stand_in in _resolver_settings(scratch).items():
            mount(stand_in, target, _BIND)
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise SbxError(
            f"the checks cannot get a network of their own: {error.strerror}",
            "they need user namespaces; `sbx doctor` says how to allow them",
        ) from None


def _resolver_settings(scratch: Path) -> dict[str, Path]:
    """Stand-ins that send every lookup to loopback, and none to a daemon that is reached by its socket."""
    made = {"/etc/resolv.conf": scratch / "resolv.conf", "/var/run/nscd": scratch / "nscd"}
    made["/etc/resolv.conf"].write_text("nameserver 127.0.0.1\n")
    made["/var/run/nscd"].mkdir()
    if (services := Path("/etc/nsswitch.conf")).exists():
        stand_in = made[str(services)] = scratch / services.name
        stand_in.write_bytes(re.sub(rb"(?m)^\s*hosts:.*", b"hosts: files dns", services.read_bytes()))
    return {target: stand_in for target, stand_in in made.items() if os.path.exists(target)}
