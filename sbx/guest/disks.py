"""The root disk, and the read-only layers in the spare slots."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import struct
from pathlib import Path

from sbx.guest.link import operation

LAYERS = Path("/opt/sbx/layers")

_BLOCK = 4096
_EXT4_IOC_RESIZE_FS = 0x40086610
_BLKFLSBUF = 0x1261
_MS_RDONLY = 1
_MNT_DETACH = 2

libc = ctypes.CDLL(None, use_errno=True)


def _root_size() -> int:
    return int(Path("/sys/block/vda/size").read_text()) * 512


def grow_root() -> None:
    blocks = _root_size() // _BLOCK
    root = os.open("/", os.O_RDONLY)
    try:
        fcntl.ioctl(root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
    finally:
        os.close(root)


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
        if libc.mount(device.encode(), bytes(target), b"ext4", _MS_RDONLY, b"noload"):
            raise OSError(f"cannot mount the layer {name}: {os.strerror(ctypes.get_errno())}")


# Giving back the memory that an idle guest only uses as a cache. The host caches the disk too.

PROC, GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# Seconds between looks, and the share of a CPU up to which the guest counts as idle.
_PERIOD, _IDLE = 15, 0.2
# Enough for the programs that keep running, and for those that most commands use.
_KEPT, _WORTH_IT = 96 << 20, 32 << 20


def _numbers(path: Path) -> dict[str, int]:
    return {key.rstrip(":"): int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}


def _cached() -> int:
    """Without the files that programs have mapped, which they would read again at once."""
    info = _numbers(PROC / "meminfo")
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
    before = None
    while True:
        await asyncio.sleep(_PERIOD)
        used = _numbers(GROUPS / "cpu.stat")["usage_usec"] / 1e6
        if before is not None and used - before < _IDLE * _PERIOD:
            await asyncio.to_thread(give_back)
        before = used
