"""What scripts/test-host runs."""

import argparse
import subprocess
import sys

from sbx.base.arch import native
from sbx.vm.host import choose_accel
from tests.host import first_run, machine
from tests.host.conditions import CONDITIONS

parser = argparse.ArgumentParser(
    "scripts/test-host",
    description="Try this checkout as an ordinary user on a stock Debian 13.",
)
parser.add_argument(
    "job",
    nargs="?",
    default="first-run",
    choices=["first-run", "test", "shell", "stop"],
    help="first-run follows the README on a bare host; test runs pytest with the arguments after --",
)
parser.add_argument("--as", dest="conditions", action="append", default=[], choices=list(CONDITIONS))
parser.add_argument("--pull", action="store_true", help="first-run: pull an image instead of building one")
parser.add_argument("--workspace", choices=["sync", "mount"], help="first-run: give this to `sbx run`")
parser.add_argument("--no-kvm", dest="kvm", action="store_false", help="give the host a CPU without KVM")
parser.add_argument("--container", action="store_true", help="boot it on this kernel: fast, but no AppArmor")
parser.add_argument("--keep", action="store_true", help="leave the host running, and use one that runs")


def main(words):
    end = words.index("--") if "--" in words else len(words)
    asked = parser.parse_args(words[:end])
    if asked.container:
        if "ubuntu" in asked.conditions or not asked.kvm:
            parser.error(
                "a container has this machine's kernel and CPU, so leave out --no-kvm and --as ubuntu"
            )
        asked.kvm = choose_accel("auto", native()) == "kvm"
    try:
        if asked.job == "first-run":
            machine.start("stock", asked.kvm, asked.container)
            first_run.work(first_run.prepare(asked.conditions, asked.pull), asked.kvm, asked.workspace)
        elif asked.job != "stop":
            if not (asked.keep and machine.is_running()):
                machine.start("ready", asked.kvm, asked.container)
            machine.copy_checkout()
            machine.impose(asked.conditions)
            if asked.job == "test":
                return machine.test(words[end + 1 :])
            return subprocess.run(machine.command("exec bash", terminal=True)).returncode
    finally:
        if asked.job == "stop" or not asked.keep:
            machine.stop()
    return 0


sys.exit(main(sys.argv[1:]))
