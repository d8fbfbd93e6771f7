"""Clone mode and the share, for a repository of 5,000 files and one of 50,000.

Work in the guest is timed in the guest. Memory is the peak of sbx's own processes on the host: the command
that clones, and the supervisor that guards the share.
"""

import json
import os
import subprocess
import time

from tests.support.cli import CACHE, Sbx
from tests.support.machines import peak_memory, supervisor_of

SMALL, LARGE = 5_000, 50_000
CREATED = 20_000

TIMED = """
import json, os, subprocess, sys, time

def timed(work, *args, **how):
    start = time.monotonic()
    work(*args, **how)
    return time.monotonic() - start

def create(folder):
    os.makedirs(folder)
    for number in range(1000):
        handle = os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT)
        os.write(handle, b"x" * 100)
        os.close(handle)

def status():
    time.sleep(1.1)  # the guest believes what it knows of the share for a second, which favours the small
    return timed(subprocess.run, ["git", "status", "--porcelain"], check=True, capture_output=True)

statuses = [status() for _ in range(5)]
batches = [timed(create, f"made/{batch}") for batch in range(int(sys.argv[1]) // 1000)]
print(json.dumps({"status": statuses, "create": [sum(batches)]}))
"""


def fill(sbx, count):
    for number in range(count):
        path = sbx.project / f"src/{number // 1000}/{number // 50 % 20}/{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 40)
        os.utime(path, (1e9, 1e9))  # git reads again whatever is as new as its index
    sbx.git("init", "-q")
    sbx.git("-c", "core.bigFileThreshold=1", "add", ".")  # straight into a pack
    sbx.git("commit", "-qm", "Start")


def create(sbx, name, mode):
    """The seconds and the peak megabytes of the command."""
    start = time.monotonic()
    command = sbx.popen(
        "create", "-n", name, "--workspace", mode, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    peak = 0
    while command.poll() is None:
        peak = max(peak, peak_memory(command.pid) / 2**20)
        time.sleep(0.02)
    assert command.returncode == 0, command.stderr.read()
    return time.monotonic() - start, peak


def sample(count):
    sbx, found = Sbx(CACHE), {}
    try:
        fill(sbx, count)
        for mode in ("clone", "mount"):
            took, memory = create(sbx, mode, mode)
            found[mode] = json.loads(sbx("exec", "-n", mode, "--", "python3", "-c", TIMED, CREATED).stdout)
            if mode == "mount":
                memory = peak_memory(supervisor_of(sbx, mode).pid) / 2**20
            found[mode] |= {"start": [took], "memory": [memory]}
            sbx("rm", "--force", "--purge", mode)
    finally:
        sbx.destroy()
    return found


def warm_up():
    """So that no sample pays for a template."""
    sbx = Sbx(CACHE)
    try:
        for mode in ("none", "mount"):
            sbx("run", "--rm", "--workspace", mode, "--", "true")
    finally:
        sbx.destroy()


def measure(report):
    warm_up()
    small, large = sample(SMALL), sample(LARGE)
    for count, found in ((SMALL, small), (LARGE, large)):
        for key, what in (("status", "`git status`"), ("create", f"Creating {CREATED:,} files")):
            name = f"{what} on the share, repository of {count:,} files"
            report.compare(name, found["mount"][key], "on the guest's disk", found["clone"][key])
    growth = LARGE // SMALL
    for name, mode, key, unit, most in (
        ("`sbx create --clone`", "clone", "start", "s", growth),
        ("`sbx create`, mounted", "mount", "start", "s", growth),
        ("`git status` on the guest's disk", "clone", "status", "s", growth),
        ("`git status` on the share", "mount", "status", "s", growth),
        ("Memory of the command that clones", "clone", "memory", "MB", 1.5),
        ("Memory of the supervisor of a mount", "mount", "memory", "MB", 1.5),
    ):
        ours, theirs = large[mode][key], small[mode][key]
        report.compare(f"{name}, {LARGE:,} files", ours, f"{SMALL:,} files", theirs, unit=unit, target=most)
