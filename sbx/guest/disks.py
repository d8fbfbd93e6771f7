"""The root disk, and the read-only layers in the spare slots."""

import asyncio
import ctypes
import fcntl
import os
import struct
from pathlib import Path

from sbx.guest.operations import operation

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
