"""The machine as a whole: its disks and memory, freezing, identity, clock, and shutting down."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import time
from pathlib import Path

from sbx.guest.files import LAYERS, write_file
from sbx.guest.link import operation

PROC, GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
WORK = GROUPS / "work"

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_FIFREEZE = 0xC0045877
_BLOCK = 4096
_EXT4_IOC_RESIZE_FS = 0x40086610
_BLKFLSBUF = 0x1261
_MS_RDONLY = 1
_MNT_DETACH = 2
_HOSTS_MARK = "# sbx"
# Seconds between looks, and the share of a CPU up to which the guest counts as idle.
_PERIOD, _IDLE = 15, 0.2
# Enough for the programs that keep running, and for those that most commands use.
_KEPT, _WORTH_IT = 96 << 20, 32 << 20

libc = ctypes.CDLL(None, use_errno=True)
_root = os.open("/", os.O_RDONLY)


def checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(f"cannot {what}: {os.strerror(ctypes.get_errno())}")
    return result


def set_limits() -> None:
    """Leave the agent room to answer beside a memory hog or a fork bomb. The host has limits of its own."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    (WORK / "memory.max").write_text(str(total - max(128 << 20, total // 32)))
    (WORK / "pids.max").write_text(str(max(1024, total >> 20)))


def _root_size() -> int:
    return int(Path("/sys/block/vda/size").read_text()) * 512


def grow_root() -> None:
    fcntl.ioctl(_root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", _root_size() // _BLOCK))


@operation("grow")
async def grow(size: int) -> None:
    while _root_size() < size:  # the kernel hears of the new size by an interrupt
        await asyncio.sleep(0.02)
    grow_root()


@operation("mount_layers")
async def mount_layers(layers: dict[str, str]) -> None:
    """`layers` maps a name to the serial number of its disk."""
    devices = {(disk / "serial").read_text(): f"/dev/{disk.name}" for disk in Path("/sys/block").glob("vd*")}
    for name, serial in layers.items():
        target, device = LAYERS / name, devices[serial]
        target.mkdir(parents=True, exist_ok=True)
        if target.stat().st_dev == os.stat(device).st_rdev:
            continue
        # Programs of the version before keep running from it.
        libc.umount2(bytes(target), _MNT_DETACH)
        with open(device, "rb") as disk:
            fcntl.ioctl(disk, _BLKFLSBUF)  # the slot was blank when the kernel last looked
        result = libc.mount(device.encode(), bytes(target), b"ext4", _MS_RDONLY, b"noload")
        checked(result, f"mount the layer {name}")


def counters(path: Path) -> dict[str, int]:
    return {key.rstrip(":"): int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}


def _cached() -> int:
    """Without the files that programs have mapped, which they would read again at once."""
    info = counters(PROC / "meminfo")
    return (info["Active(file)"] + info["Inactive(file)"] + info["SReclaimable"] - info["Mapped"]) << 10


def give_back() -> None:
    if (excess := _cached() - _KEPT) < _WORTH_IT:
        return
    with contextlib.suppress(OSError):  # it reports that there was less than this
        (GROUPS / "memory.reclaim").write_text(str(excess))
    libc.malloc_trim(0)
    # Only runs of free pages are reported to the host.
    (PROC / "sys/vm/compact_memory").write_text("1")


async def trim_when_idle() -> None:
    """Give back the memory that an idle guest only uses as a cache. The host caches the disk too."""
    before = None
    while True:
        await asyncio.sleep(_PERIOD)
        used = counters(GROUPS / "cpu.stat")["usage_usec"] / 1e6
        if before is not None and used - before < _IDLE * _PERIOD:
            await asyncio.to_thread(give_back)
        before = used


@operation("freeze")
async def freeze() -> None:
    """Stop the workload and put its writes on disk, so that the disk is good without the memory too."""
    (WORK / "cgroup.freeze").write_text("1")
    deadline = time.monotonic() + 30
    while "frozen 1" not in (WORK / "cgroup.events").read_text():
        if time.monotonic() > deadline:
            raise OSError("a program is stuck in the kernel and cannot be frozen")
        await asyncio.sleep(0.005)
    libc.syncfs(_root)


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
    lines = hosts.read_text().splitlines() if hosts.exists() else []
    kept = [line for line in lines if _HOSTS_MARK not in line]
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
    libc.syncfs(_root)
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
            # An interactive shell ignores SIGTERM.
            is_shell = Path(f"/proc/{pid}/comm").read_text().strip() in ("bash", "sh", "zsh", "fish")
            os.kill(pid, signal.SIGHUP if is_shell else signal.SIGTERM)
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
        fcntl.ioctl(_root, _FIFREEZE)
