"""What an idle sandbox costs the host, alone and as one of ten."""

import time
from pathlib import Path

from benchmarks.parts.report import timed
from sbx.base.process import Process
from sbx.vm import status
from tests.support.cli import CACHE, Sbx
from tests.support.machines import qemu_of, run_dir_of, supervisor_of

IDLE, MANY, ROUNDS = 30, 10, 15
# Like an install and a compile, it reads and writes some 700 MB in tens of thousands of files.
BUILD = """mkdir ~/build; cd ~/build; cp -r /usr/lib /usr/share .
printf '#include <regex>\\nint main() { std::regex found("a"); }' | g++ -x c++ -"""


def megabytes(process, *fields):
    status = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return sum(int(status[field].split()[0]) for field in fields) * 1024 / 1e6


def in_all(sbx, name):
    """Every resident page of QEMU, its jail, the supervisor and the file server, and all the guest's RAM."""
    run_dir = run_dir_of(sbx, name)
    processes = [
        *status.qemu_processes(run_dir),
        supervisor_of(sbx, name),
        Process.noted(run_dir / "share.pid"),
    ]
    ram = status.ram_file(run_dir).stat().st_blocks * 512 / 1e6
    return ram + sum(megabytes(each, "RssAnon", "RssFile") for each in processes)


def parts(sbx, name):
    qemu = qemu_of(sbx, name)
    mappings = Path(f"/proc/{qemu.pid}/smaps").read_text().split(" rwxp ")[1:]
    translated = sum(int(each.partition("\nRss:")[2].split()[0]) for each in mappings) * 1024 / 1e6
    return {
        "the guest's RAM": status.ram_file(run_dir_of(sbx, name)).stat().st_blocks * 512 / 1e6,
        "code that TCG has translated": translated,
        "the rest of QEMU": megabytes(qemu, "RssAnon", "RssFile") - translated,
    }


def after_a_build(sbx, report, idle):
    sbx.sh(BUILD, "box-0")
    busy = in_all(sbx, "box-0")
    time.sleep(60)
    report.compare("Memory as a build ends", [busy], "idle", [idle], unit="MB")
    report.compare("Memory a minute later", [in_all(sbx, "box-0")], "idle", [idle], unit="MB", target=1.5)


def alone(sbx, report):
    supervisor, qemu = supervisor_of(sbx, "box-0"), qemu_of(sbx, "box-0")
    time.sleep(5)
    before = [status.cpu_seconds(each) for each in (supervisor, qemu)]
    time.sleep(IDLE)
    ours, emulator = (
        100 * (status.cpu_seconds(each) - then) / IDLE
        for each, then in zip((supervisor, qemu), before, strict=True)
    )
    idle = in_all(sbx, "box-0")
    report.figure(
        "Idle, mounted, with Docker: the supervisor's memory", megabytes(supervisor, "VmRSS"), "MB", target=80
    )
    report.figure("Idle: memory in all", idle, "MB", target=350)
    for part, size in parts(sbx, "box-0").items():
        report.figure(f"Of that, {part}", size, "MB")
    report.figure("Idle: the supervisor's CPU", ours, "% of a core", target=1)
    report.figure("Idle: QEMU's CPU", emulator, "% of a core")
    sbx.sh("head -c 1000MB /dev/zero >/dev/shm/large", "box-0")
    full = in_all(sbx, "box-0")
    sbx.sh("rm /dev/shm/large", "box-0")
    time.sleep(IDLE)
    name = f"Memory still held {IDLE} s after the guest freed 1,000 MB"
    report.compare(
        name, [in_all(sbx, "box-0") - idle], "while it was in use", [full - idle], unit="MB", target=0.1
    )
    after_a_build(sbx, report, idle)


def costs(sbx):
    return {
        "`sbx exec -- true`": [timed(sbx, "exec", "-n", "box-0", "true") for _ in range(ROUNDS)],
        "`sbx ls`": [timed(sbx, "ls") for _ in range(ROUNDS)],
    }


def measure(report):
    sbx = Sbx(CACHE)
    try:
        sbx.init_repository()
        sbx("run", "-n", "box-0", "--workspace", "mount", "--", "docker", "info")
        one, memory = costs(sbx), in_all(sbx, "box-0")
        alone(sbx, report)
        for number in range(1, MANY):
            sbx("run", "-n", f"box-{number}", "--workspace", "mount", "--", "docker", "info")
        for name, samples in costs(sbx).items():
            report.compare(
                f"{name} with {MANY} sandboxes running", samples, "with one", one[name], target=MANY
            )
        each = [in_all(sbx, f"box-{number}") for number in range(1, MANY)]
        report.compare(
            f"Memory of each of {MANY} sandboxes", each, "of one alone", [memory], unit="MB", target=1.1
        )
    finally:
        sbx.destroy()
