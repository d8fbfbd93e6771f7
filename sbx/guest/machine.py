"""The machine as a whole: freezing, identity, clock, and shutting down."""

import asyncio
import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import time
from pathlib import Path

from sbx.guest.disks import libc
from sbx.guest.files import write_file
from sbx.guest.link import operation

WORK = Path("/sys/fs/cgroup/work")

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_FIFREEZE = 0xC0045877
_HOSTS_MARK = "# sbx"


def set_limits() -> None:
    """Leave the agent room to answer beside a memory hog or a fork bomb. The host has limits of its own."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    (WORK / "memory.max").write_text(str(total - max(128 << 20, total // 32)))
    (WORK / "pids.max").write_text(str(max(1024, total >> 20)))


def _sync_root() -> None:
    root = os.open("/", os.O_RDONLY)
    libc.syncfs(root)
    os.close(root)


@operation("freeze")
async def freeze() -> None:
    """Stop the workload and put its writes on disk, so that the disk is good without the memory too."""
    (WORK / "cgroup.freeze").write_text("1")
    deadline = time.monotonic() + 30
    while "frozen 1" not in (WORK / "cgroup.events").read_text():
        if time.monotonic() > deadline:
            raise OSError("a program is stuck in the kernel and cannot be frozen")
        await asyncio.sleep(0.005)
    _sync_root()


@operation("thaw")
async def thaw() -> None:
    (WORK / "cgroup.freeze").write_text("0")


@operation("set_clock")
async def set_clock(now: float) -> None:
    if abs(time.time() - now) > 0.25:
        time.clock_settime(time.CLOCK_REALTIME, now)


@operation("admit")
async def admit(now: float, seed: str, hostname: str, machine_id: str) -> None:
    (WORK / "cgroup.freeze").write_text("1")
    await set_clock(now)
    entropy = bytes.fromhex(seed)
    with open("/dev/urandom", "wb") as pool:
        fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        fcntl.ioctl(pool, _RNDRESEEDCRNG)
    identity = Path("/etc/machine-id")
    if socket.gethostname() == hostname and identity.is_file() and identity.read_text().strip() == machine_id:
        return
    socket.sethostname(hostname)
    hosts = Path("/etc/hosts")
    kept = (
        [line for line in hosts.read_text().splitlines() if _HOSTS_MARK not in line] if hosts.exists() else []
    )
    ours = [f"127.0.0.1 localhost {hostname} {_HOSTS_MARK}", f"::1 localhost ip6-localhost {_HOSTS_MARK}"]
    write_file(hosts, "\n".join([*ours, *kept, ""]).encode())
    write_file(Path("/etc/hostname"), f"{hostname}\n".encode())
    write_file(identity, f"{machine_id}\n".encode())


@operation("await_docker")
async def await_docker() -> None:
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_unix_connection("/run/docker.sock")
            with contextlib.closing(writer):
                writer.write(b"GET /_ping HTTP/1.0\r\n\r\n")
                if b" 200 " in await reader.readline():
                    return
        await asyncio.sleep(0.1)


@operation("shed_memory")
async def shed_memory() -> None:
    """Drop what can be read again, and gather the free pages so that they are reported to the host."""
    _sync_root()
    libc.malloc_trim(0)
    with contextlib.suppress(OSError):  # it reports that there was less than this
        (WORK / "memory.reclaim").write_text("1T")  # unlike drop_caches, it takes mapped files too
    Path("/proc/sys/vm/drop_caches").write_text("3")
    Path("/proc/sys/vm/compact_memory").write_text("1")


@operation("read_ahead")
async def read_ahead(kilobytes: int) -> int:
    """Sets it for the root disk, and returns what it was."""
    setting = Path("/sys/block/vda/queue/read_ahead_kb")
    before = int(setting.read_text())
    setting.write_text(str(kilobytes))
    return before


def _workload() -> list[int]:
    found = []
    for listing in WORK.rglob("cgroup.procs"):
        with contextlib.suppress(OSError):
            found += [int(pid) for pid in listing.read_text().split()]
    return found


@operation("end_programs")
async def end_programs(grace: float) -> None:
    await thaw()
    handles = []
    for pid in _workload():
        with contextlib.suppress(OSError):
            handles.append(os.pidfd_open(pid))
            os.kill(pid, signal.SIGHUP if _is_shell(pid) else signal.SIGTERM)
    deadline = time.monotonic() + grace
    for handle in handles:
        ended = select.poll()
        ended.register(handle, select.POLLIN)
        while not ended.poll(0) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
    (WORK / "cgroup.kill").write_text("1")


@operation("shut_down")
async def shut_down(grace: float) -> None:
    """End the workload and leave the root filesystem clean. The host then cuts the power."""
    await end_programs(grace)
    with contextlib.suppress(OSError):
        fcntl.ioctl(os.open("/", os.O_RDONLY), _FIFREEZE)


def _is_shell(pid: int) -> bool:
    """An interactive shell ignores SIGTERM."""
    return Path(f"/proc/{pid}/comm").read_text().strip() in ("bash", "sh", "zsh", "fish")
