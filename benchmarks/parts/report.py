"""Printing figures as they are measured."""

import math
import os
import platform
import re
import statistics
import time
from pathlib import Path


def timed(action, *args, **how):
    began = time.perf_counter()
    action(*args, **how)
    return time.perf_counter() - began


def describe_machine(accel, checks):
    versions = {each["check"]: each["detail"] for each in checks}
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    accelerator = "KVM" if accel == "kvm" else "TCG (software emulation)"
    return (
        f"{accelerator}; {len(os.sched_getaffinity(0))} cores of {cpu}; QEMU {versions['qemu']}, "
        f"libvirt {versions['libvirt']}, Python {platform.python_version()}\n"
    )


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _spread(samples, unit):
    """The median, and the 95th percentile on the worse side."""
    ordered = sorted(samples, reverse=unit.endswith("/s"))
    median, p95 = statistics.median(ordered), ordered[math.ceil(0.95 * len(ordered)) - 1]
    if unit == "s" and median < 1:
        median, p95, unit = median * 1000, p95 * 1000, "ms"
    return f"{_number(median)} {unit}" + (f" ({_number(p95)})" if len(samples) > 1 else "")


def _verdict(value, target, at_least):
    if target is None:
        return ""
    met = value >= target if at_least else value <= target
    return f"{'≥' if at_least else '≤'} {target:g}: {'met' if met else '**missed**'}"


class Report:
    """A rate, whose unit ends in "/s", must reach its target. Anything else must stay within it."""

    def __init__(self):
        self._row("Measure", "Median (p95)", "Beside", "Median (p95)", "Ratio", "Target")
        self._row(*["---"] * 6)

    def _row(self, *cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    def compare(self, name, ours, beside, theirs, unit="s", target=None):
        ratio = statistics.median(ours) / statistics.median(theirs)
        verdict = _verdict(ratio, target, unit.endswith("/s"))
        self._row(name, _spread(ours, unit), beside, _spread(theirs, unit), f"{ratio:.2f}", verdict)

    def figure(self, name, value, unit, target=None):
        self._row(name, _spread([value], unit), "", "", "", _verdict(value, target, unit.endswith("/s")))
