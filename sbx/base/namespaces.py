"""Changing the mounts of a running jail from outside, so that nothing inside needs a capability.

A process with threads cannot join a user namespace. So each such change is made by a small program of its
own, which imports this module and little else.
"""

import ctypes
import fcntl
import os
import sys

libc = ctypes.CDLL(None, use_errno=True)

_NS_GET_USERNS = 0xB701
_MS_NOSUID, _MS_NODEV, _MS_REMOUNT = 2, 4, 32


def helper(module: str, *args: object) -> list[str]:
    """The command that runs a module's `main`. It skips site-packages, which halves the time to start."""
    source = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main(*sys.argv[2:])"
    above_package = __file__.rsplit("/", 3)[0]
    return [sys.executable, "-I", "-S", "-c", source, above_package, *map(str, args)]


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def join(pid: str) -> None:
    """Enter a process's mount namespace, with every capability there. Only the jail's owner can."""
    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    checked(libc.setns(fcntl.ioctl(mounts, _NS_GET_USERNS), 0))
    checked(libc.setns(mounts, 0))


def main(pid: str, path: str, options: str) -> None:
    """Set the options of a jail's tmpfs. bubblewrap cannot refuse huge pages, nor before 0.7 give a size."""
    join(pid)
    checked(libc.mount(None, os.fsencode(path), None, _MS_REMOUNT | _MS_NOSUID | _MS_NODEV, options.encode()))
