"""The report of `sbx doctor --full`, which users attach to public bug reports."""

import contextlib
import os
import platform
import pwd
import re
import sys
from collections.abc import Callable
from pathlib import Path

from sbx import distro, process
from sbx.arch import native
from sbx.config.settings import guest_arch, load_settings
from sbx.config.units import show_size
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.state import paths
from sbx.text import one_line
from sbx.verify import child
from sbx.verify.doctor import Diagnosis, diagnose
from sbx.verify.rehearsal import StepResult
from sbx.version import __version__
from sbx.vm import kvm

# What the other checks say can quote a setting, a mirror, a proxy or a sandbox of the user's.
_QUOTED = ("qemu", "libvirt", "acceleration", "namespaces", "mcp", "git", "space", "session")
# libvirt begins the log with QEMU's environment.
_VARIABLE = re.compile(r"^\w+=.* \\\n", re.MULTILINE)


def examine() -> tuple[list[Diagnosis], str]:
    """Returns the results of the host's checks and of each step, and the report's text."""
    found, steps = diagnose(quick=True), list[StepResult]()
    if all(each.status != "failed" for each in found):
        try:
            child.run("sbx.verify.rehearsal", [], lambda values: steps.append(StepResult(*values)))
        except SbxError as error:
            # Building the image can fail with the address of a mirror, so the report does not quote this.
            found.append(Diagnosis("sandbox", "failed", error.message, error.hint))
    text = write_up(found, steps)
    for each in steps:
        status = "warning" if each.status == "skipped" else each.status
        found.append(Diagnosis(each.step, status, _outcome(each)))
    return found, text


def _outcome(step: StepResult) -> str:
    return f"skipped: {step.detail}" if step.status == "skipped" else f"{step.detail} ({step.seconds} s)"


def _first_line(*command: str) -> str:
    return process.run(command).stdout.decode(errors="replace").partition("\n")[0]


_FACTS: dict[str, Callable[[], object]] = {
    "sbx": lambda: __version__,
    "python": platform.python_version,
    "system": lambda: platform.freedesktop_os_release()["PRETTY_NAME"] + " (WSL)" * distro.is_wsl(),
    "kernel": lambda: f"{os.uname().release} {os.uname().machine}",
    "qemu": lambda: _first_line(native().qemu, "--version"),
    "bubblewrap": lambda: _first_line("bwrap", "--version"),
    "cpu": lambda: f"{kvm.describe_cpu()}, {len(os.sched_getaffinity(0))} usable",
    "memory": lambda: show_size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")),
    "accelerator": lambda: kvm.choose_accel(load_settings().accel, guest_arch()),
    "guest": lambda: f"{guest_arch().name}, image {images.default_image().digest}",
}


def _fact(find: Callable[[], object]) -> str:
    with contextlib.suppress(SbxError, OSError):
        return str(find())
    return "unknown"


def write_up(found: list[Diagnosis], steps: list[StepResult]) -> str:
    hide = _anonymiser()
    lines = ["sbx doctor --full", "", *(f"{name:<12} {_fact(find)}" for name, find in _FACTS.items()), ""]
    # An error in the settings fails every check that reads them.
    private = {check.detail for check in found if check.check not in _QUOTED}
    for check in found:
        detail = "" if check.detail in private else hide(check.detail)
        lines.append(f"{check.status:<8} {check.check:<13} {detail}")
    for step in steps:
        lines.append(f"{step.status:<8} {step.step:<13} {hide(_outcome(step))}")
        lines += [f"{'':<22} said: {hide(notice)}" for notice in step.notices]
    for step in steps:
        for log in step.logs:
            lines += ["", f"QEMU's log, after {step.step}:", *hide(_VARIABLE.sub("", log)).splitlines()]
    return "".join(f"{one_line(line, 9000).rstrip()}\n" for line in lines)


def _anonymiser() -> Callable[[str], str]:
    """Replaces the names of this user and machine, and each folder whose path could hold any name."""
    folders: dict[str, Callable[[], Path]] = {
        "<home>": Path.home,
        "<python>": lambda: Path(sys.prefix),
        "<sbx>": lambda: paths.PACKAGE.parent,
    }
    folders |= {"<config>": paths.config_dir, "<data>": paths.data_dir, "<cache>": paths.cache_dir}
    folders |= {"<state>": paths.log_dir, "<run>": paths.runtime_dir, "<here>": Path.cwd}
    names = {os.uname().nodename: "<host>", os.uname().nodename.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError):
        names[pwd.getpwuid(os.geteuid()).pw_name] = "<user>"
    for entry in filter(os.path.isabs, os.environ.get("PATH", "").split(os.pathsep)):
        if entry not in process.SYSTEM_PATH.split(os.pathsep):
            names[entry] = "<path>"
    for label, find in folders.items():
        with contextlib.suppress(SbxError, OSError, RuntimeError):
            names |= {str(find()): label, str(find().resolve()): label}
    # QEMU's options double a comma, and its command line is quoted for a shell.
    names |= {name.replace(",", ",,").replace("'", "'\\''"): label for name, label in names.items()}
    names |= {name.replace("'", "'\\''"): label for name, label in names.items()}
    longest_first = sorted(names.keys() - {"", "/"}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, longest_first))})(?![^\W_])")

    def hide(text: str) -> str:
        text = re.sub(r"(?<=://)[^/\s]*@", "", re.sub(r"(?<=hostname: )\S+", "<host>", text))
        return pattern.sub(lambda match: names[match[0]], text)

    return hide
