"""CPU affinity around calls to libvirt, which has no setting for either of these."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sbx.arch import native
from sbx.namespaces import checked, libc

T = TypeVar("T")

_SCHED_SETAFFINITY = {"x86-64": 203, "arm64": 122}
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SKIP = 0x7FFF0000, 0x50000


@contextlib.contextmanager
def on_first_cpu() -> Iterator[None]:
    """Keep this thread on one CPU, the same each time.

    As it starts, libvirt reads the CPUID of the core that it is on, and drops its cache of QEMU's
    capabilities if that has changed. Some CPUs have two kinds of core.
    """
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        # Threads that were started meanwhile have inherited it.
        for thread in ("0", *set(os.listdir("/proc/self/task")) - before):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)


def unchanged_by(call: Callable[[], T]) -> T:
    """Make the call with `sched_setaffinity` doing nothing. A filter stays, so it gets its own thread.

    As it starts a machine, libvirt resets the affinity of each thread id that QEMU reports. Those ids are
    from QEMU's pid namespace, and on the host they belong to other processes.
    """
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
