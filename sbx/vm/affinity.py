"""Keeps libvirt from changing the CPU affinity of strangers.

As it starts a machine, libvirt resets the affinity of each thread id that QEMU reports. Those ids are from
QEMU's pid namespace, and on the host they belong to other processes. libvirt has no setting against it.
"""

import ctypes
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sbx.arch import native
from sbx.namespaces import checked, libc

T = TypeVar("T")

_SCHED_SETAFFINITY = {"x86-64": 203, "arm64": 122}
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SKIP = 0x7FFF0000, 0x50000


def unchanged_by(call: Callable[[], T]) -> T:
    """Make the call with `sched_setaffinity` doing nothing. A filter stays, so it gets its own thread."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_skip_setaffinity).result()
        return thread.submit(call).result()


def _skip_setaffinity() -> None:
    number = _SCHED_SETAFFINITY[native().name]
    program = [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _SKIP), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    checked(libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    checked(libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), header))
