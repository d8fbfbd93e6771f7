"""Eight idle forks beside one, of a guest that has only booted and of one that has 1 GB in use."""

import time
from pathlib import Path

from benchmarks.parts.report import timed
from sbx.vm import status
from tests.support.cli import CACHE, Sbx
from tests.support.machines import run_dir_of, supervisor_of

MANY, ROUNDS, IDLE = 8, 3, 10
IN_USE = "head -c 1000MB /dev/urandom >/dev/shm/large"


def proportional(pid, field):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition(f"\n{field}:")[2].split()[0]) * 1024


def megabytes(sbx, names):
    """The PSS of QEMU and the supervisor. The RAM that they load counts whole and once, mapped or not."""
    total, rams = 0, {}
    for name in names:
        run_dir = run_dir_of(sbx, name)
        jail, qemu = status.qemu_processes(run_dir)
        ram = status.ram_file(run_dir).stat()
        rams[ram.st_dev, ram.st_ino] = ram.st_blocks * 512
        total += sum(proportional(each.pid, "Pss") for each in (jail, qemu, supervisor_of(sbx, name)))
        for mapping in Path(f"/proc/{qemu.pid}/smaps").read_text().split("microvm.ram")[1:]:
            pss, own = (
                int(mapping.partition(f"\n{each}:")[2].split()[0]) * 1024 for each in ("Pss", "Anonymous")
            )
            total -= pss - own
    return (total + sum(rams.values())) / 1e6


def sample(sbx, count, *flags):
    names = [f"fork-{number}" for number in range(count)]
    took = timed(sbx, "fork", "--from", "ready", *flags, *names)
    time.sleep(IDLE)
    used = megabytes(sbx, names)
    sbx("rm", "--force", "--purge", *names)
    return took, used


def measure(report):
    for what, script in (("booted", "true"), ("1 GB in use", IN_USE)):
        sbx = Sbx(CACHE)
        try:
            sbx("run", "--workspace", "none", "--", "sh", "-c", script)
            time.sleep(IDLE)  # or each fork would finish the work that a new sandbox does in the background
            sbx("snapshot", "ready")
            sbx("stop")
            sample(sbx, 1, "--share-memory")  # the first unpacks the memory
            one, many = (
                list(zip(*(sample(sbx, count, "--share-memory") for _ in range(ROUNDS)), strict=True))
                for count in (1, MANY)
            )
            report.compare(f"{MANY} forks that share memory, {what}: time", many[0], "one", one[0], target=3)
            report.compare("Their memory", many[1], "one", one[1], unit="MB", target=2)
            report.compare("Their memory", many[1], f"{MANY} that copy it", [sample(sbx, MANY)[1]], unit="MB")
        finally:
            sbx.destroy()
