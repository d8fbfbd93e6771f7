"""A network of its own for this process and all that it starts: loopback, and nothing else.

If a protection fails, the guest still reaches only the recording servers, which also get the host's lookups.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

from sbx import process
from sbx.errors import SbxError
from sbx.namespaces import checked, libc

_NEW_MOUNTS = 0x20000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_HINT = "they need user namespaces; `sbx doctor` says how to allow them"


def isolate(scratch: Path) -> None:
    """This cannot be undone, and the kernel allows it only while the process has a single thread."""

    def mount(source: Path | None, target: str, flags: int) -> None:
        checked(libc.mount(source and bytes(source), target.encode(), None, ctypes.c_ulong(flags), None))

    try:
        _join_empty_network()
        checked(libc.unshare(_NEW_MOUNTS))
        mount(None, "/", _RECURSIVE | _SLAVE)
        for target, stand_in in _resolver_settings(scratch).items():
            mount(stand_in, target, _BIND)
    except OSError as error:
        raise SbxError(f"the checks cannot get a network of their own: {error.strerror}", _HINT) from None


def _join_empty_network() -> None:
    """bubblewrap makes the namespaces, since on Ubuntu it is the one program that may."""
    kinds = ("user", "net") if os.geteuid() else ("net",)
    words = [process.find_program("bwrap"), *(f"--unshare-{kind}" for kind in kinds), "--ro-bind", "/", "/"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*words, "/bin/sh", "-c", "echo $$; read _"], stdin=pipe, stdout=pipe, stderr=pipe
    ) as holder:
        assert holder.stdout and holder.stderr
        if not (pid := holder.stdout.readline().strip()):
            raise process.failure("making a network for the checks", holder.stderr.read(), _HINT)
        for handle in [os.open(f"/proc/{int(pid)}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
            checked(libc.setns(handle, 0))
            os.close(handle)


def _resolver_settings(scratch: Path) -> dict[str, Path]:
    """Stand-ins that send every lookup to loopback, and none to a daemon that is reached by its socket."""
    made = {"/etc/resolv.conf": scratch / "resolv.conf", "/var/run/nscd": scratch / "nscd"}
    made["/etc/resolv.conf"].write_text("nameserver 127.0.0.1\n")
    made["/var/run/nscd"].mkdir()
    if (services := Path("/etc/nsswitch.conf")).exists():
        stand_in = made[str(services)] = scratch / services.name
        stand_in.write_bytes(re.sub(rb"(?m)^\s*hosts:.*", b"hosts: files dns", services.read_bytes()))
    return {target: stand_in for target, stand_in in made.items() if os.path.exists(target)}
