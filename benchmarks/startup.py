"""`sbx ls` and tab completion with 50 sandboxes, beside the import that any typer program pays for."""

import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.parts.report import timed
from sbx.sandbox.record import SandboxRecord
from tests.support.cli import CACHE, REPOSITORY, Sbx

FEW, SANDBOXES, MANY = 10, 50, 100
ROUNDS = 40
TARGET = 1.5
FLOOR = 'python -c "import typer"'
# What bash does for a Tab at the end of the line $2, loading the script included.
TAB = '. "$1"; COMP_LINE=$2 COMP_POINT=${#2}; _sbx "$0" "${2##* }"; echo "${COMPREPLY[@]}"'


def populate(sbx):
    """Two sandboxes that run, one that is stopped, and copies of its folder for the rest."""
    sbx("secret", "set", "payments", "--host", "pay.test", input="made-up-value")
    for number in range(3):
        sbx("create", "-n", f"box-{number}", "--workspace", "none")
    sbx("stop", "box-2")
    copy_up_to(sbx, FEW)


def copy_up_to(sbx, count):
    stopped = Path(sbx.json("inspect", "box-2")["folder"])
    for number in range(len(sbx.json("ls")), count):
        copy = stopped.with_name(f"{number:012x}")
        shutil.copytree(stopped, copy, symlinks=True, copy_function=os.link)
        record = SandboxRecord.load(copy / "sandbox.json")
        record.id, record.name = copy.name, f"box-{number}"
        record.save(copy / "sandbox.json")
    assert Counter(each["state"] for each in sbx.json("ls")) == {"running": 2, "stopped": count - 2}


def costs(sbx):
    commands = {"`sbx ls`": ["ls"], "`sbx exec -- true`": ["exec", "-n", "box-0", "--", "true"]}
    return {name: [timed(sbx, *words) for _ in range(ROUNDS // 2)] for name, words in commands.items()}


def seconds(sbx, command, expected):
    started = time.perf_counter()
    done = subprocess.run(command, cwd=sbx.project, env=sbx.env, capture_output=True, text=True, check=True)
    taken = time.perf_counter() - started
    assert expected in done.stdout, (command, done.stdout)
    return taken


def measure(report):
    program = Path(sys.executable).with_name("sbx")
    tab = ["bash", "-c", TAB, program, REPOSITORY / "completions/sbx.bash"]
    last = f"box-{SANDBOXES - 1}"
    cases = {
        FLOOR: ([sys.executable, "-c", "import typer"], ""),
        f"sbx ls, {SANDBOXES} sandboxes": ([program, "ls"], last),
        "Tab on a command or flag": ([*tab, "sbx policy allow --me"], "--method"),
        "Tab on a sandbox's name": ([*tab, "sbx exec -n box-"], last),
        "Tab on a secret's name": ([*tab, "sbx secret grant pay"], "payments"),
    }
    sbx = Sbx(CACHE)
    try:
        populate(sbx)
        few = costs(sbx)
        copy_up_to(sbx, SANDBOXES)
        samples = {name: [] for name in cases}
        for _ in range(ROUNDS):
            for name, (command, expected) in cases.items():
                samples[name].append(seconds(sbx, command, expected))
        copy_up_to(sbx, MANY)
        for name, ours in costs(sbx).items():
            report.compare(
                f"{name}, {MANY} sandboxes", ours, f"{FEW} sandboxes", few[name], target=MANY // FEW
            )
    finally:
        sbx.destroy()
    floor = samples.pop(FLOOR)
    for name, ours in samples.items():
        report.compare(name, ours, FLOOR, floor, target=TARGET)
