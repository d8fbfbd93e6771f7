"""A snapshot with the project mounted beside one of a clone, and the hundredth beside the tenth."""

from benchmarks.parts.report import timed
from tests.support.cli import CACHE, Sbx

ROUNDS, MANY = 7, 100


def costs(sbx):
    """Of taking a snapshot, going back to it, and listing them."""
    found = {"`snapshot`": [], "`resume LABEL`": [], "`snapshot ls`": []}
    for _ in range(3):
        found["`snapshot`"].append(timed(sbx, "snapshot", "-n", "clone", "probe"))
        found["`resume LABEL`"].append(timed(sbx, "resume", "-n", "clone", "probe"))
        found["`snapshot ls`"].append(timed(sbx, "snapshot", "ls", "-n", "clone"))
        sbx("snapshot", "rm", "--purge", "-n", "clone", "probe", "before-resume-1")
    return found


def add(sbx, count):
    for _ in range(count):
        sbx.sh("head -c 1M /dev/urandom >>~/growing", "clone")
        sbx("snapshot", "-n", "clone")


def measure(report):
    sbx = Sbx(CACHE)
    try:
        sbx.init_repository()
        taken = {"mount": [], "clone": []}
        for mode in taken:
            sbx("run", "-n", mode, "--workspace", mode, "--", "git", "status")
        for _ in range(ROUNDS):
            for mode, samples in taken.items():
                samples.append(timed(sbx, "snapshot", "-n", mode, "probe"))
                sbx("snapshot", "rm", "--purge", "-n", mode, "probe")
        report.compare(
            "`snapshot` in mount mode, 4 GiB", taken["mount"], "in clone mode", taken["clone"], target=2
        )
        sbx("rm", "--force", "mount")
        add(sbx, MANY // 10)
        few = costs(sbx)
        add(sbx, MANY - MANY // 10)
        for name, samples in costs(sbx).items():
            report.compare(
                f"{name} among {MANY} snapshots", samples, f"among {MANY // 10}", few[name], target=10
            )
    finally:
        sbx.destroy()
