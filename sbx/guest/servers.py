"""Finding the guest's web servers.

None is ever connected to: a database would log that, and a debugger or a test's server may accept only once.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from sbx.guest import container
from sbx.guest.link import operation
from sbx.guest.network import owner_of

_PERIOD, _LONGEST_WAIT = 2, 60
# Each new one costs a search for its program.
_MAX_SOCKETS = 128
_LISTEN = "0A"
# As the kernel writes them: all addresses, and those that `dial` tries.
_REACHABLE = {"0" * 8, "0100007F", "0" * 32, f"{'0' * 24}01000000", f"{'0' * 16}FFFF00000100007F"}
# Mail, DNS, databases, queues and debuggers.
_OTHER_PORTS = {22, 25, 53, 1025, 1433, 1521, 1883, 2181, 3306, 4222, 4369, 5005, 5432, 5672, 5678, 6379}
_OTHER_PORTS |= {9042, 9092, 9229, 11211, 25672, 27017, 33060}
_OTHER_PROGRAMS = {"containerd", "sshd", "postgres", "pgbouncer", "mysqld", "mariadbd", "mongod", "memcached"}
_OTHER_PROGRAMS |= {"redis-server", "valkey-server", "php-fpm", "Xvfb"}


def _listeners(process: int | str) -> Iterator[tuple[int, str]]:
    """The port and inode of each, in that process's network."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{process}/net/{table}") as file:
            rows = map(str.split, itertools.islice(file, 1, None))
            for row in itertools.takewhile(lambda row: row[3] == _LISTEN, rows):  # they come first
                address, _, port = row[1].partition(":")
                if address in _REACHABLE:
                    yield int(port, 16), row[9]


@functools.lru_cache(maxsize=4 * _MAX_SOCKETS)
def _may_speak_http(port: int, inode: str) -> bool:
    if port in _OTHER_PORTS or (pid := owner_of(inode)) == str(os.getpid()):
        return False
    with contextlib.suppress(OSError, ValueError, IndexError):
        if (program := Path(f"/proc/{pid}/comm").read_text().strip()) != "docker-proxy":
            return program not in _OTHER_PROGRAMS
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        return int(words[words.index("-container-port") + 1]) not in _OTHER_PORTS
    return True


def web_ports() -> list[int]:
    found = set(_listeners("self"))
    if state := container.running():
        found.update(_listeners(state["pid"]))
        for port, pid in state["services"].items():
            found.update(each for each in _listeners(pid) if each[0] == int(port))
    return sorted({port for port, inode in sorted(found)[:_MAX_SOCKETS] if _may_speak_http(port, inode)})


@operation("await_servers")
async def await_servers(known: list[int] | None, most: int) -> list[int]:
    """Their ports, once those are not the `known` ones, or after a minute."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while (found := (await asyncio.to_thread(web_ports))[:most]) == known and time.monotonic() < deadline:
        await asyncio.sleep(_PERIOD)
    return found
