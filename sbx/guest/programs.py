"""Which programs made a connection. The host asks only where a rule names one."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sbx.guest.operations import operation

# The client's port, and the address and port that it asked for.
Ends = tuple[int, bytes, int]

# By the number of their stream.
connections: dict[int, Ends] = {}


def _inode(ends: Ends) -> str | None:
    source, address, port = ends
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                remote = f"{address[::-1].hex().upper()}:{port:04X}"
                if row[1].endswith(f":{source:04X}") and row[2].endswith(remote) and row[9] != "0":
                    return row[9]
    return None


def _owner(inode: str) -> str | None:
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int, reverse=True):
        with contextlib.suppress(OSError):
            for handle in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(handle) == f"socket:[{inode}]":
                        return pid
    return None


def _with_parents(pid: str) -> Iterator[str]:
    """git, for one, leaves the connection to a helper. The walk ends below this process."""
    with contextlib.suppress(OSError):
        while int(pid) not in (0, 1, os.getpid()):
            yield os.readlink(f"/proc/{pid}/exe")
            pid = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1].decode()


def programs_among(ends: Ends, among: list[str]) -> list[str] | None:
    """None if the connection has no owner here, as when it comes from a container."""
    if not ((inode := _inode(ends)) and (pid := _owner(inode))):
        return None
    running = set(_with_parents(pid))
    return [each for each in among if os.path.realpath(each) in running]


@operation("programs_of")
async def programs_of(number: int, among: list[str]) -> list[str] | None:
    ends = connections.get(number)
    return await asyncio.to_thread(programs_among, ends, among) if ends else None
