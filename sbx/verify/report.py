"""The report of `sbx doctor --full`, which users attach to public bug reports.

`python -m sbx.verify.report` is that command's child process, which takes a sandbox through its whole life.
"""

import contextlib
import os
import platform
import pwd
import re
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sbx.audit import reader
from sbx.base import distro, events, paths, process
from sbx.base.arch import native
from sbx.base.errors import SbxError, explain
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.config.options import Options
from sbx.config.settings import guest_arch, load_settings, settings_path
from sbx.images import store as images
from sbx.lifecycle import machine, reconcile
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.verify import run, testbed
from sbx.version import __version__
from sbx.vm import host, status
from sbx.vm.calls import start_machine, suspend_machine

NAME = "doctor"
# With these, each sandbox is a systemd unit, as the user's are.
_SESSION = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
# What the other checks say can quote a setting, a mirror, a proxy or a sandbox of the user's.
_QUOTED = ("qemu", "libvirt", "acceleration", "namespaces", "mcp", "git", "space", "session")
# libvirt begins the log with QEMU's environment.
_VARIABLE = re.compile(r"^\w+=.* \\\n", re.MULTILINE)


class Diagnosis(msgspec.Struct):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    hint: str | None = None


class StepResult(NamedTuple):
    step: str
    status: Literal["ok", "failed", "skipped"]
    seconds: float
    detail: str
    # What sbx said meanwhile.
    notices: list[str]
    # QEMU's, if the step failed.
    logs: list[str]

    @property
    def outcome(self) -> str:
        return f"skipped: {self.detail}" if self.status == "skipped" else f"{self.detail} ({self.seconds} s)"


class _Rehearsal:
    """Each step returns what it saw, or raises."""

    _sandbox: SandboxRecord  # once it is created

    def __init__(self, options: Options, owner: contextlib.ExitStack) -> None:
        self._options, self._owner = options, owner
        self._word = testbed.canary()

    def _new(self, name: str) -> SandboxRecord:
        return self._owner.enter_context(reconcile.builder(self._options, name))

    def create(self) -> str:
        self._sandbox = made = self._new("first")
        _shell(made, f"docker info && echo {self._word} >/dev/shm/word")
        return f"it started and ran Docker, with {made.cpus} CPU(s) and {made.memory >> 20} MiB"

    def warm_start(self) -> str:
        _expect_start(made := self._new("second"), "template")
        _shell(made, "true")
        return "a second sandbox started from the template"

    def suspend(self) -> str:
        suspend_machine(self._sandbox)
        if (state := status.state_of(self._sandbox)) != "suspended":
            raise SbxError(f"the sandbox is {state}")
        return "its memory was saved"

    def resume(self) -> str:
        start_machine(self._sandbox)
        self._expect_memory(self._sandbox, "resume")
        return "its memory came back"

    def fork(self) -> str:
        for name, share_memory in (("copy", False), ("sharing", True)):
            ((copy, error),) = reconcile.fork(self._sandbox, [name], None, False, self._owner, share_memory)
            if error:
                raise error
            self._expect_memory(copy, "fork")
        return "two copies have its memory, one of them with --share-memory"

    def verify(self) -> str:
        self._owner.close()
        results = run.in_child([])
        if unmet := [each for each in results if each.verdict != "pass"]:
            raise SbxError("; ".join(f"{each.check}: {each.verdict}: {each.detail}" for each in unmet))
        return f"all {len(results)} checks passed"

    def _expect_memory(self, sandbox: SandboxRecord, how: str) -> None:
        _expect_start(sandbox, how)
        if _shell(sandbox, "cat /dev/shm/word").strip() != self._word.encode():
            raise SbxError("what was in the guest's memory has changed")


def _shell(sandbox: SandboxRecord, script: str) -> bytes:
    done = run_in_guest(sandbox, ["sh", "-c", script], cwd="/", timeout=300)
    if done.status:
        raise process.failure("a command in the guest", done.stderr, "")
    return done.stdout


def _expect_start(sandbox: SandboxRecord, how: str) -> None:
    *_, admission = reader.records(sandbox.id, ["admission"])
    if admission["how"] != how:
        raise SbxError(f'its start was a "{admission["how"]}", not a "{how}"')


def _take_logs() -> list[str]:
    """Those that faults have left since the last call, or else those of the machines that run."""
    if not any(status.kept_logs_dir().iterdir()):
        for sandbox in store.scan()[0]:
            status.keep_log(sandbox.run_dir)
    logs = []
    for path in sorted(status.kept_logs_dir().iterdir()):
        logs.append(path.read_text())
        path.unlink()
    return logs


def _perform(name: str, step: Callable[[], str]) -> StepResult:
    events.emit(events.Event("progress", f"Trying: {name}"))
    heard: list[events.Event] = []
    began = time.monotonic()
    try:
        with events.listening(heard.append):
            detail, failed = step(), False
    except Exception as error:  # a bug in sbx belongs in the report too
        detail, failed = str(explain(error) or f"unexpected {type(error).__name__}: {error}"), True
    seconds = round(time.monotonic() - began, 1)
    notices = [each.text for each in heard if each.kind != "progress" and each.text != host.TCG_NOTICE]
    logs = _take_logs() if failed else []
    return StepResult(name, "failed" if failed else "ok", seconds, detail, notices, logs)


def rehearse() -> Generator[StepResult, None, None]:
    user = load_settings()
    options = Options(workspace="none", preset=["locked"], cpus=user.cpus, memory=user.memory)
    # In a cache of its own, a template has to be made.
    with (
        testbed.temporary_installation(NAME, shares_cache=False, variables=_SESSION),
        contextlib.ExitStack() as owner,
    ):
        os.chdir(paths.empty_dir())  # out of the user's project
        settings_path().write_text(testbed.machine_settings(user))
        steps, passed = _Rehearsal(options, owner), set[str]()
        for name, step, needs in (
            ("create", steps.create, None),
            ("warm start", steps.warm_start, "create"),
            ("suspend", steps.suspend, "create"),
            ("resume", steps.resume, "suspend"),
            ("fork", steps.fork, "create"),
            ("verify", steps.verify, "create"),
        ):
            if needs and needs not in passed:
                yield StepResult(name, "skipped", 0, f"it needs {needs}", [], [])
                continue
            yield (result := _perform(name, step))
            if result.status == "ok":
                passed.add(name)


def _first_line(*command: str) -> str:
    return process.run(command).stdout.decode(errors="replace").partition("\n")[0]


_FACTS: dict[str, Callable[[], object]] = {
    "sbx": lambda: __version__,
    "python": platform.python_version,
    "system": lambda: (
        platform.freedesktop_os_release()["PRETTY_NAME"] + (" (WSL)" if distro.is_wsl() else "")
    ),
    "kernel": lambda: f"{os.uname().release} {os.uname().machine}",
    "qemu": lambda: _first_line(native().qemu, "--version"),
    "bubblewrap": lambda: _first_line("bwrap", "--version"),
    "cpu": lambda: f"{host.describe_cpu()}, {len(os.sched_getaffinity(0))} usable",
    "memory": lambda: show_size(machine.HOST_MEMORY),
    "accelerator": lambda: host.choose_accel(load_settings().accel, guest_arch()),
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
        lines.append(f"{step.status:<8} {step.step:<13} {hide(step.outcome)}")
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


if __name__ == "__main__":
    run.serve_parent(rehearse)
