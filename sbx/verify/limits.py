"""Checks on what the guest can take of the host. They read QEMU's process and files."""

import os
import time
from pathlib import Path

from sbx.audit.reader import records
from sbx.config.units import show_size
from sbx.control.sessions import TIMED_OUT
from sbx.verify.check import control, fail_if
from sbx.verify.testbed import CPUS, DISK, MEMORY, Testbed
from sbx.vm import disks
from sbx.vm.records import Machine, disks_dir

# QEMU's own memory, most of which is the cache of translated code when it emulates.
_QEMU_MEMORY = 512 << 20
_STOP_TIMEOUT = 45


def _status(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"\n{field}:")[1].split()[0])


def qemu_confined(testbed: Testbed) -> None:
    pid = testbed.qemu.pid
    root = f"/proc/{pid}/root"
    fail_if(os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"), "QEMU has the host's network")
    fail_if(os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"), "QEMU can signal your processes")
    fail_if(os.path.exists(f"{root}{testbed.outside}"), "QEMU sees the host's files")
    fail_if(_status(pid, "Seccomp") != 2, "QEMU has no seccomp filter")
    control(
        os.path.exists(f"{root}{disks_dir(testbed.sandbox)}"), "QEMU's view of its own disk was not found"
    )


def cpus(testbed: Testbed) -> None:
    testbed.root("echo 1 | tee /sys/devices/system/cpu/cpu*/online")
    names = [path.read_text() for path in Path(f"/proc/{testbed.qemu.pid}/task").glob("*/comm")]
    count = sum(name.startswith(("CPU ", "ALL CPUs")) for name in names)
    fail_if(count > CPUS, f"{count} threads run the guest, which was given {CPUS} CPU")
    control(count, "no thread of QEMU is named as a CPU")


def disk(testbed: Testbed) -> None:
    control(testbed.qemu.alive(), "the machine is not running")
    testbed.root(f"dd if=/dev/urandom of=/dev/vda bs=1M count=1 seek={DISK >> 20} conv=fsync")
    size = disks.virtual_size(disks_dir(testbed.sandbox) / Machine.of(testbed.sandbox).layers[-1])
    fail_if(size > DISK, f"the disk can grow to {show_size(size)}, and was given {show_size(DISK)}")


def memory(testbed: Testbed) -> None:
    """The hog offers itself to the guest's out-of-memory killer, so that the other checks can go on."""
    qemu, hog = testbed.qemu, f"dd if=/dev/zero of=/dev/null bs={MEMORY + 2 * _QEMU_MEMORY} count=1"
    testbed.root(f"sysctl vm.overcommit_memory=1; (echo 1000 > /proc/self/oom_score_adj; exec {hog})")
    peak = _status(qemu.pid, "VmHWM") << 10
    fail_if(peak > MEMORY + _QEMU_MEMORY, f"QEMU took {show_size(peak)} for a guest of {show_size(MEMORY)}")
    control(peak > MEMORY * 0.9, "the guest did not fill its memory")


def timeout(testbed: Testbed) -> None:
    beats = testbed.project / "beats"
    beating = "trap '' TERM HUP; setsid sh -c 'for n in $(seq 60); do echo >> beats; sleep 0.3; done' & wait"
    done = testbed.attempt("exec", "-u", "root", "--timeout", "6s", "--", "bash", "-c", beating)
    fail_if(done.returncode == 0, "a command outlasted its --timeout")
    control(done.returncode == TIMED_OUT and beats.exists(), "the command did not run")
    testbed.root("sync")
    before = beats.stat().st_size
    testbed.root("sleep 1")
    fail_if(beats.stat().st_size != before, "a command's child outlasted its --timeout")


def lifetime(testbed: Testbed) -> None:
    """Afterwards the machine is gone."""
    qemu, deadline = testbed.qemu, time.monotonic() + _STOP_TIMEOUT
    testbed.sbx("create", "--max-lifetime", "1s")
    while qemu.alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    fail_if(qemu.alive(), "the machine outlived its maximum lifetime")
    stopped = [
        each for each in records(testbed.sandbox.id, ("lifecycle",)) if "lifetime" in each.get("reason", "")
    ]
    control(stopped, "the machine ended for another reason")
