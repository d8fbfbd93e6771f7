"""Runs a range of seeds. A seed fixes the steps and the faults but not their timing, so use --repeat."""

import argparse
import collections
import contextlib
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.random_sync import project, running


def _options():
    parser = argparse.ArgumentParser(prog="scripts/test-sync", description=__doc__)
    add = parser.add_argument
    add("count", nargs="?", type=int, help="how many seeds (2,000, or 20 with --vm)")
    add("--first", type=int, default=0, metavar="SEED", help="the first seed (0)")
    add("--repeat", type=int, default=1, metavar="N", help="run each seed this often")
    add("--jobs", "-j", type=int, metavar="N", help="seeds at once (two for each core, or one with --vm)")
    add("--vm", action="store_true", help="use a real guest, and kill QEMU")
    add("--keep", action="store_true", help="keep the folders of a seed that fails")
    add("--brief", action="store_true", help="leave out the step logs")
    return parser.parse_args()


def _report(outcome, brief):
    print(f"seed {outcome.seed} FAILED" + f", kept in {outcome.kept}" * bool(outcome.kept))
    lines = [f"{check}: {what}" for check, what in outcome.failures] if brief else outcome.log
    print(*(f"  {line}" for line in lines or outcome.failures), sep="\n", flush=True)


def _run(options, top):
    driver = importlib.import_module(f"tests.random_sync.{'vm' if options.vm else 'local'}").Driver
    numbers = range(options.first, options.first + (options.count or (20 if options.vm else 2000)))
    seeds = [seed for seed in numbers for _ in range(options.repeat)]
    jobs = options.jobs or (1 if options.vm else 2 * len(os.sched_getaffinity(0)))
    outcomes = running.outcomes(seeds, jobs, driver, project.make_templates(top), options.keep)
    began, failed, caught = time.monotonic(), 0, collections.Counter()
    with contextlib.closing(outcomes):
        for done, outcome in enumerate(outcomes, 1):
            if outcome.failures:
                failed += 1
                caught.update({check for check, _ in outcome.failures})
                _report(outcome, options.brief)
            if done % 100 == 0:
                print(f"{done} of {len(seeds)} seeds, {failed} failed", flush=True)
    times = os.times()
    each = (times.children_user + times.children_system) / len(seeds)
    took = time.monotonic() - began
    print(f"{failed} of {len(seeds)} seeds failed, in {took:.0f} s ({each:.2f} s of CPU each)")
    for check, count in caught.most_common():
        print(f"{count:6} {check}")
    return int(bool(failed))


def main():
    options = _options()
    # Not /dev/shm: sbx shares nothing below /dev. TMPDIR can name another folder that is in memory.
    with tempfile.TemporaryDirectory(prefix="sbx-seeds-") as top:
        return _run(options, Path(top))


if __name__ == "__main__":
    sys.exit(main())
