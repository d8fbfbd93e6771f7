"""Saving and loading a paused machine's memory.

libvirt's own save reads every page of shared RAM, touched or not, and ends the machine. Here the RAM is a
sparse file, so only its used extents are copied, and QEMU's migration carries just the devices.

The file: the extents' bytes, the devices' state, a table of (offset, length), then the two counts.
"""

import contextlib
import errno
import mmap
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

from sbx import process
from sbx.errors import SbxError
from sbx.state import files
from sbx.vm import host, running
from sbx.vm.faults import REPORT_IT, MachineError
from sbx.vm.hypervisor import Hypervisor
from sbx.vm.integrity import DamagedError, digest, unchanged
from sbx.vm.records import FileDigest

_PAIR = struct.Struct("!QQ")
_TIMEOUT = 120


def _extents(handle: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(handle, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(handle, start, os.SEEK_HOLE)
        yield start, end - start


def _copy(source: int, offset: int, length: int, target: int) -> None:
    while length:
        moved = os.sendfile(target, source, offset, length)
        if not moved:
            raise OSError(errno.EIO, "saved memory ends early")
        offset, length = offset + moved, length - moved


def used(machine: Hypervisor) -> int:
    return running.ram_file(machine.run_dir, machine.qemu).stat().st_blocks * 512


def _prepare_migration(machine: Hypervisor) -> Path:
    machine.command(
        "migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}]
    )
    path = running.state_dir(machine.run_dir) / "state.sock"
    path.unlink(missing_ok=True)
    return path


def _await_migration(machine: Hypervisor) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while (report := machine.command("query-migrate")).get("status") != "completed":
        if report.get("status") in ("failed", "cancelled") or time.monotonic() > deadline:
            said = report.get("error-desc", "QEMU did not finish")
            raise process.failure("moving the devices' state", said.encode(), "try again")
        time.sleep(0.002)


def abandon_save(machine: Hypervisor) -> None:
    """Cancel a save that a dead supervisor began, and wait for it to end."""
    machine.command("migrate_cancel")
    deadline = time.monotonic() + _TIMEOUT
    over = (None, "completed", "failed", "cancelled")
    while machine.command("query-migrate").get("status") not in over and time.monotonic() < deadline:
        time.sleep(0.01)


def save(machine: Hypervisor, path: Path) -> None:
    address = _prepare_migration(machine)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(_TIMEOUT)
        listener.bind(str(address))
        listener.listen()
        machine.command("migrate", uri=f"unix:{address}")
        with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            connection.settimeout(_TIMEOUT)
            devices = incoming.read()
    _await_migration(machine)
    with (
        running.ram_file(machine.run_dir, machine.qemu).open("rb") as ram,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
    ):
        extents = list(_extents(ram.fileno()))
        for offset, length in extents:
            _copy(ram.fileno(), offset, length, file.fileno())
        file.write(devices)
        file.write(b"".join(_PAIR.pack(*pair) for pair in (*extents, (len(devices), len(extents)))))


def _wait_for_ram(machine: Hypervisor, launching: Future[None], needed: int) -> IO[bytes]:
    while not launching.done():
        with contextlib.suppress(OSError, SbxError):
            path = running.ram_file(machine.run_dir, machine.qemu)
            if path.stat().st_size and host.free_space(path) > needed:
                return path.open("r+b", buffering=0)
        time.sleep(0.005)
    launching.result()
    return running.ram_file(machine.run_dir, machine.qemu).open("r+b", buffering=0)


def load(
    machine: Hypervisor, launch: Callable[[], None], path: Path, recorded: FileDigest, borrowed: bool
) -> None:
    """Load saved memory while `launch` starts QEMU. QEMU parses nothing until the digest has matched.

    The two can overlap: libvirt's start-up continues long after the RAM exists, and an incoming QEMU does not
    touch it. `borrowed` RAM is there already, and `fork` has checked the digest once for all the copies.
    """
    checked = borrowed and unchanged(path, recorded)
    with ThreadPoolExecutor(2) as pool:
        launching = pool.submit(launch)
        intact = pool.submit(lambda: checked or digest(path) == recorded.digest)
        try:
            with (
                contextlib.nullcontext()
                if borrowed
                else _wait_for_ram(machine, launching, path.stat().st_size) as ram
            ):
                devices = fill(ram, path)
        finally:
            launching.result()
            if not intact.result():
                raise DamagedError(f"{path} has been altered or cut short")
    address = _prepare_migration(machine)
    machine.command("migrate-incoming", uri=f"unix:{address}")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        try:
            connection.connect(str(address))
            connection.sendall(devices)
            _await_migration(machine)
        except (ConnectionError, TimeoutError, SbxError):
            raise MachineError("QEMU did not load the saved state of its devices", REPORT_IT) from None


def unpack(path: Path, target: Path, size: int) -> None:
    """Make a sparse file that has each page at its address, for forks to map."""
    with files.staging(target) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o400), "wb", buffering=0) as ram:
            ram.truncate(size)
            fill(ram, path)
        files.sync(draft)


def fill(ram: IO[bytes] | None, path: Path) -> bytes:
    """Returns the devices' state."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as saved:
        device_bytes, count = _PAIR.unpack(saved[-_PAIR.size :])
        table = len(saved) - (count + 1) * _PAIR.size
        at = 0
        for offset, length in _PAIR.iter_unpack(saved[table : -_PAIR.size]):
            if ram:
                ram.seek(offset)
                _copy(file.fileno(), at, length, ram.fileno())
            at += length
        return saved[table - device_bytes : table]
