"""Giving back the memory that an idle guest only uses as a cache. The host caches the disk too."""

import asyncio
import contextlib
from pathlib import Path

from sbx.guest.disks import libc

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
