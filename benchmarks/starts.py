"""From typing a command to Docker's answer: a new sandbox, a resumed one, a boot, and bare QEMU."""

import asyncio
import time

from benchmarks.parts import bare
from benchmarks.parts.report import timed
from tests.support.cli import CACHE, Sbx
from tests.support.machines import listed

ROUNDS, BOOTS = 9, 3
READY = ["docker", "info"]


async def bare_restore(recording):
    async with bare.machine(recording) as (guest, began):
        assert (await guest.run(READY)).status == 0
        return time.perf_counter() - began


def resumed(sbx):
    sbx("suspend", "-n", "kept")
    time.sleep(0.5)  # its supervisor is leaving
    return timed(sbx, "exec", "-n", "kept", "--", *READY)


def measure(report):
    sbx = Sbx(CACHE)
    try:
        sbx.init_repository()
        sbx("run", "-n", "kept", "--workspace", "none", "--", *READY)
        recording = bare.Recording(sbx, "kept")
        new, mounted, resumes, floor, held = [], [], [], [], []
        for _ in range(ROUNDS):
            new.append(timed(sbx, "run", "-n", "new", "--workspace", "none", "--", *READY))
            held.append(listed(sbx, "new")["memory_used"] / 1e6)
            sbx("rm", "--force", "--purge", "new")
            mounted.append(timed(sbx, "run", "--workspace", "mount", "--", *READY))
            sbx("rm", "--force", "--purge")
            floor.append(asyncio.run(bare_restore(recording)))
            resumes.append(resumed(sbx))
        boots = []
        for _ in range(BOOTS):
            sbx("stop", "kept")
            boots.append(timed(sbx, "run", "-n", "kept", "--", *READY))
    finally:
        sbx.destroy()
    report.compare(
        "New sandbox, to `docker info` answered", new, "cold boot of the same guest", boots, target=0.1
    )
    report.compare("The same, with the project mounted", mounted, "cold boot", boots, target=0.1)
    report.compare("New sandbox", new, "bare QEMU restoring and running it", floor, target=1.25)
    report.compare("Resume, to `docker info` answered", resumes, "bare QEMU", floor, target=1.15)
    report.figure("Host memory of a restored 4 GiB sandbox, then", max(held), "MB", target=700)
