"""A large repository beside one of a tenth of its size: cloned, mounted and synced."""

import os

from benchmarks.parts.report import timed
from benchmarks.workspace import create, fill, warm_up
from tests.support.cli import CACHE, Sbx
from tests.support.machines import peak_memory, supervisor_of

# A project of more than 250,000 files cannot be synced.
SIZES = {500_000: ("clone", "mount"), 200_000: ("sync",)}


def sample(count, modes):
    sbx, found = Sbx(CACHE), {}
    try:
        fill(sbx, count)
        os.sync()
        for mode in modes:
            took, memory = create(sbx, mode, mode)
            commands = [timed(sbx, "exec", "-n", mode, "--", "true") for _ in range(9)]
            supervisor = peak_memory(supervisor_of(sbx, mode).pid) / 2**20
            found[f"{mode}: `sbx create`", "s"] = [took]
            found[f"{mode}: `sbx exec -- true`", "s"] = commands
            found[f"{mode}: the largest process of sbx's", "MB"] = [max(memory, supervisor)]
            sbx("rm", "--force", "--purge", mode)
    finally:
        sbx.destroy()
    return found


def measure(report):
    warm_up()
    for count, modes in SIZES.items():
        small, large = sample(count // 10, modes), sample(count, modes)
        for (name, unit), ours in large.items():
            report.compare(
                f"{name}, {count:,} files", ours, "a tenth", small[name, unit], unit=unit, target=10
            )
