"""`python -m sbx.verify.rehearsal` is the child process of `sbx doctor --full`: a sandbox's whole life."""

import contextlib
import os
import time
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

from sbx import events, process
from sbx.audit import reader
from sbx.config.options import Options
from sbx.config.settings import load_settings, settings_path
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError, explain
from sbx.provision import forking, power
from sbx.provision.reconcile import builder
from sbx.state import paths, store
from sbx.state.sandbox import SandboxRecord
from sbx.verify import installation, run
from sbx.verify.child import serve
from sbx.verify.testbed import canary
from sbx.vm import faults, kvm
from sbx.vm.calls import suspend_machine
from sbx.vm.status import state_of

NAME = "doctor"
# With these, each sandbox is a systemd unit, as the user's are.
_SESSION = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


class StepResult(NamedTuple):
    step: str
    status: Literal["ok", "failed", "skipped"]
    seconds: float
    detail: str
    # What sbx said meanwhile.
    notices: list[str]
    # QEMU's, if the step failed.
    logs: list[str]


class _Rehearsal:
    """Each step returns what it saw, or raises."""

    _sandbox: SandboxRecord  # once it is created

    def __init__(self, options: Options, owner: contextlib.ExitStack) -> None:
        self._options, self._owner = options, owner
        self._word = canary()

    def _new(self, name: str) -> SandboxRecord:
        return self._owner.enter_context(builder(self._options, name))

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
        if (state := state_of(self._sandbox)) != "suspended":
            raise SbxError(f"the sandbox is {state}")
        return "its memory was saved"

    def resume(self) -> str:
        power.start(self._sandbox)
        self._expect_memory(self._sandbox, "resume")
        return "its memory came back"

    def fork(self) -> str:
        for name, share_memory in (("copy", False), ("sharing", True)):
            ((copy, error),) = forking.fork(self._sandbox, [name], None, False, self._owner, share_memory)
            if error:
                raise error
            self._expect_memory(copy, "fork")
        return "two copies have its memory, one of them with --share-memory"

    def verify(self) -> str:
        self._owner.close()
        results = run.in_child([])
        if unmet := [
            f"{each.check}: {each.verdict}: {each.detail}" for each in results if each.verdict != "pass"
        ]:
            raise SbxError("; ".join(unmet))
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
    if not any(faults.kept_logs_dir().iterdir()):
        for sandbox in store.scan()[0]:
            faults.keep_log(sandbox.run_dir)
    logs = []
    for path in sorted(faults.kept_logs_dir().iterdir()):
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
    notices = [each.text for each in heard if each.kind != "progress" and each.text != kvm.TCG_NOTICE]
    return StepResult(
        name, "failed" if failed else "ok", seconds, detail, notices, _take_logs() if failed else []
    )


def rehearse() -> Generator[StepResult, None, None]:
    user = load_settings()
    options = Options(workspace="none", preset=["locked"], cpus=user.cpus, memory=user.memory)
    # In a cache of its own, a template has to be made.
    with (
        installation.temporary(NAME, shares_cache=False, variables=_SESSION),
        contextlib.ExitStack() as owner,
    ):
        os.chdir(paths.empty_dir())  # out of the user's project
        settings_path().write_text(installation.machine_settings(user))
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


if __name__ == "__main__":
    serve(rehearse)
