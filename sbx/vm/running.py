"""Inspecting a running machine through /proc, without libvirt or its supervisor."""

import contextlib
import os
from pathlib import Path

from sbx.process import Process


def libvirt_root(run_dir: Path) -> Path:
    return run_dir / "v"


def qemu_log(run_dir: Path) -> Path:
    return libvirt_root(run_dir) / "log" / "qemu" / "sbx.log"


def state_dir(run_dir: Path) -> Path:
    """The one folder besides its disks' that QEMU can write."""
    return libvirt_root(run_dir) / "lib" / "qemu"


def ram_dir(run_dir: Path) -> Path:
    return state_dir(run_dir) / "ram"


def processes(run_dir: Path) -> list[Process]:
    """The jail's process and then QEMU's, if they are alive."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        pid = int((run_dir / "jail.pid").read_text())
        if os.fsencode(run_dir) + b"/" in Path(f"/proc/{pid}/cmdline").read_bytes():
            found.append(Process.of(pid))
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text()
            found += [Process.of(int(child)) for child in children.split()]
    return found


def kill(run_dir: Path) -> None:
    for each in reversed(processes(run_dir)):
        each.end()


def ram_file(run_dir: Path, qemu: Process) -> Path:
    for file in Path(f"/proc/{qemu.pid}/root{ram_dir(run_dir)}").glob("*/*"):
        return file
    raise FileNotFoundError(2, "QEMU is gone")


def private_memory(process: Process) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) << 10
    return 0


def memory_used(run_dir: Path) -> int:
    """The guest's RAM as far as it is in use, and QEMU's own."""
    with contextlib.suppress(OSError, ValueError):
        _, qemu = processes(run_dir)
        ram = ram_file(run_dir, qemu)
        is_own = ram.stat().st_dev == ram.parent.stat().st_dev  # not so where forks share it
        return ram.stat().st_blocks * 512 * is_own + private_memory(qemu)
    return 0


def cpu_seconds(process: Process) -> float:
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0
