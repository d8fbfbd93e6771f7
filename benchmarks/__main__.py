"""Each module here has `measure(report)`. The result is a Markdown table on stdout."""

import importlib
import sys
import time
from pathlib import Path

from benchmarks.parts.report import Report, describe_machine
from tests.support.cli import CACHE, Sbx

ALL = sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py"))


def main(names):
    if unknown := set(names) - set(ALL):
        sys.exit(f"error: there is no benchmark {min(unknown)}\nhint:  choose from {', '.join(ALL)}")
    sbx = Sbx(CACHE)
    try:
        # The image and both templates are made first, so that no benchmark times that.
        sbx("create", "-n", "mounted", "--workspace", "mount")
        sbx("create", "--workspace", "none")
        print(describe_machine(sbx.json("inspect")["accel"], sbx.json("doctor", check=False)))
    finally:
        sbx.destroy()
    report = Report()
    for name in names or ALL:
        began = time.monotonic()
        importlib.import_module(f"benchmarks.{name}").measure(report)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


main(sys.argv[1:])
