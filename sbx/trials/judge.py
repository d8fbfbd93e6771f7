"""Forking a trial's prepared machine, and running the check in such a fork."""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from sbx.audit import reader
from sbx.base import events
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.lifecycle import inheritance, reconcile, removal
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.tasks import check
from sbx.trials import results
from sbx.trials.record import Trial, Verdict
from sbx.vm import host
from sbx.workspace.clone import seed
from sbx.workspace.guest_commands import scripts_in

_MAX_LOG = 8 << 20
_ANYWAY = "or pass --no-baseline to go on anyway"
# What Python, make, npm, Node and cargo say of a missing runner. A test's own failed import reads otherwise.
_NO_RUNNER = re.compile(
    r"(?m)^\S*python[\d.]*: (No module named |Error while finding module specification)"
    r"|^make\S*: \*\*\* .*Error 12[67]$|^npm \S+ Missing script: "
    r"|^Error: Cannot find module '[^']*/node_modules/|^error: no such (sub)?command: "
)


class Checked(NamedTuple):
    run: check.Verdict
    # The first host that it was denied, if it failed.
    wanted: str | None = None

    @property
    def verdict(self) -> Verdict:
        if self.run.exit and self.run.exit.reason == "timeout":
            return "timeout"
        return "failed" if self.run.failure else "passed"


def name_for(sandbox: str) -> str:
    return f"{sandbox}-check"


def append(file: IO[bytes], data: bytes) -> None:
    """The end matters most, so a log that is full starts again."""
    if file.tell() + len(data) > _MAX_LOG:
        file.seek(0)
        file.truncate()
    file.write(data)
    file.flush()


def fork(
    trial: Trial,
    name: str,
    restrict: Callable[[SandboxRecord], None],
    grant: bool,
    owner: contextlib.ExitStack | None = None,
) -> SandboxRecord:
    """With an `owner`, the child goes when that closes."""
    if left := store.lookup(name):  # by a runner that died
        removal.remove(left, purge=True)
    if not (base := store.lookup(trial.base_id or trial.base)):
        raise SbxError(f'the prepared sandbox "{trial.base}" is gone', "discard the trial, and try again")
    while not host.has_memory_for(base.memory // 4):
        events.emit(events.Event("progress", "Waiting for the host to have memory free"))
        time.sleep(1)
    events.emit(events.Event("progress", ""))
    # By its id, in case the user has taken another snapshot with that label.
    ((child, error),) = reconcile.fork(
        base, [name], trial.snapshot, grant, owner, share_memory=True, restrict=restrict
    )
    if error:
        raise error
    return child


def run(trial: Trial, sandbox: str, commit: str | None, log: Path) -> Checked:
    """On a commit of that sandbox, or with None on the files that the trial began with."""
    assert trial.check
    cut_off = functools.partial(inheritance.cut_off, network=trial.check_network)
    with remotes.using(remotes.LOCAL), contextlib.ExitStack() as owner:
        machine = fork(trial, name_for(sandbox), cut_off, trial.check_network, owner)
        owner.callback(removal.remove, machine, purge=True)
        if commit:
            with results.opened(trial) as source:
                seed.check_out(source, scripts_in(machine, timeout=trial.check_timeout), commit)
        began = time.time()
        with log.open("wb") as file:
            done = check.judge(machine.id, trial.check, trial.check_timeout, functools.partial(append, file))
    requests = reader.records(machine.id, ["egress"], since=began) if done.failure else ()
    denied = (each for each in requests if each.get("decision") == "deny" and each.get("rule") != "held")
    return Checked(done, next((one_line(str(each.get("host")), 260) for each in denied), None))


def fault(trial: Trial, checked: Checked) -> tuple[str, str] | None:
    """What shows a broken environment, and its remedy. A plain failure may be the very task."""
    done, ended = checked.run, checked.run.exit
    if not (done.failure and ended):
        return None
    if ended.reason == "out-of-memory":
        return done.failure, "raise --memory"
    if ended.status in (126, 127):
        what = "is not executable" if ended.status == 126 else "was not found"
        return f"has a command that {what}", "correct --check, or install it with `setup` in sbx.toml"
    if _NO_RUNNER.search(done.output):
        return "lacks its test runner", "correct --check, or install it with `setup` in sbx.toml"
    if checked.wanted:
        flag = f"--allow {checked.wanted}" if trial.check_network else "--check-network"
        return f"wanted {checked.wanted}", f"fetch what it needs with `setup` in sbx.toml, or pass {flag}"
    return (done.failure, "raise --check-timeout") if ended.reason == "timeout" else None


def baseline(trial: Trial) -> Verdict:
    """Of the files that the trial began with. Raises if no attempt could pass."""
    events.notice("Running the check before any attempt")
    try:
        checked = run(trial, trial.base, None, trial.folder / "baseline.log")
    except SbxError as error:
        error.message = f"the check could not be run, so no attempt was started: {error.message}"
        error.hint = f"{error.hint or 'try again'}; {_ANYWAY}"
        raise
    if found := fault(trial, checked):
        lines = checked.run.output.strip().splitlines()[-20:]
        for line in lines:
            events.notice(f"  | {line}")
        last = f": {one_line(lines[-1], 200)}" if lines else ""
        raise SbxError(f"no attempt was started, since the check {found[0]}{last}", f"{found[1]}; {_ANYWAY}")
    if checked.run.failure:
        events.notice(f"Before any attempt, the check {checked.run.failure}")
    else:
        events.warn("the check passes already, so a pass will not show that the task is done")
    return checked.verdict
