"""A repository of 500,000 files beside one of 50,000, synced and cloned."""

import os

from benchmarks.parts.report import timed
from benchmarks.workspace import create, fill, warm_up
from tests.support.cli import CACHE, Sbx
from tests.support.machines import peak_memory, supervisor_of

SMALL, LARGE = 50_000, 500_000


def sample(count):
    sbx, found = Sbx(CACHE), {}
    try:
        fill(sbx, count)
        os.sync()
        took, memory = create(sbx, "clone", "clone")
        found["`sbx create --clone`", "s"], found["Peak memory of that command", "MB"] = [took], [memory]
        sbx("rm", "--force", "--purge", "clone")
        found["`sbx create`, synced", "s"] = [create(sbx, "sync", "sync")[0]]
        found["`sbx exec -- true` in it", "s"] = [
            timed(sbx, "exec", "-n", "sync", "--", "true") for _ in range(9)
        ]
        found["Peak memory of its supervisor", "MB"] = [peak_memory(supervisor_of(sbx, "sync").pid) / 2**20]
    finally:
        sbx.destroy()
    return found


def measure(report):
    warm_up()
    small, large = sample(SMALL), sample(LARGE)
    for (name, unit), ours in large.items():
        theirs = small[name, unit]
        report.compare(
            f"{name}, {LARGE:,} files", ours, f"{SMALL:,}", theirs, unit=unit, target=LARGE // SMALL
        )
