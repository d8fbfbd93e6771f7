"""`python -m sbx.trials.runner TRIAL` takes its attempts from queued to finished.

Each step is stored when it is done, and the agents run detached in their machines. So a runner that dies
loses nothing, and the next one goes on from the record. The secrets that a client lends come on stdin.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from sbx.agents import profile, records
from sbx.agents.step import launch
from sbx.audit import reader
from sbx.base import files, paths
from sbx.base.errors import SbxError, explain
from sbx.base.process import Process
from sbx.base.text import one_line
from sbx.lifecycle import removal
from sbx.policy.store import set_rules
from sbx.programs import activity
from sbx.proxy.step import authority_path
from sbx.sandbox import sessions, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Container, GuestHooks
from sbx.secrets import bindings, grants
from sbx.trials import judge, record, results
from sbx.trials.record import Attempt, Log, Result, Trial, Verdict
from sbx.vm import host
from sbx.vm.calls import force_stop, user_programs
from sbx.vm.status import state_of
from sbx.workspace.record import Workspace

log = logging.getLogger("sbx.runner")

_LABEL = "attempt"
_PID = "runner.pid"
_RECONNECTS = 3
_URGENCY = ("running", "checking", "queued")
# Seconds past the time limit after which an attempt's machine is stopped, whatever it says.
_OVERTIME = 300


def _drop_agents(child: SandboxRecord, but: str | None) -> None:
    agents = records.prepared(child)
    kept = agents[but].key if but else None
    for name, prepared in agents.items():
        if name != but:
            set_rules(child, f"profile:{name}")
            if prepared.key != kept:
                grants.withdraw(child, prepared.key)
    with records.SandboxAgents.editing(child) as roster:
        roster.agents = {name: each for name, each in agents.items() if name == but}


def start(trial: Trial) -> None:
    """Does nothing if it is over, or has a runner. The runner outlives this process and its terminal."""
    if trial.is_over or not trial.snapshot or files.is_locked(trial.runner_lock):
        return
    with (trial.folder / "runner.log").open("ab") as errors:
        argv = [sys.executable, "-P", "-m", "sbx.trials.runner", trial.id]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": errors, "stderr": errors}
        child = subprocess.Popen(argv, cwd=paths.empty_dir(), start_new_session=True, **streams)
    lent = msgspec.json.encode(dict(bindings.held_loans()))
    threading.Thread(target=child.communicate, args=[lent], daemon=True).start()
    while child.poll() is None and not files.is_locked(trial.runner_lock):
        time.sleep(0.02)


@contextlib.contextmanager
def stopped(trial: Trial) -> Iterator[None]:
    """Ends its runner, and keeps another from starting meanwhile."""

    def end() -> None:
        if runner := Process.noted(trial.folder / _PID):
            runner.end()

    with files.locked(trial.runner_lock, end):
        yield


def run(trial_id: str) -> None:
    trial = record.by_id(trial_id)
    with files.locked(trial.runner_lock):
        Process.of(os.getpid()).note(trial.folder / _PID)
        workers: dict[int, threading.Thread] = {}
        while not (trial := record.by_id(trial_id)).is_over:
            workers = {number: each for number, each in workers.items() if each.is_alive()}
            waiting = [
                each for each in trial.attempts if each.state != "finished" and each.number not in workers
            ]
            attempt = min(waiting, key=lambda each: _URGENCY.index(each.state), default=None)
            if attempt and (attempt.state == "running" or _has_room(trial, attempt, len(workers))):
                workers[attempt.number] = threading.Thread(target=_Worker(trial, attempt).run)
                workers[attempt.number].start()
            time.sleep(0.3)


def _has_room(trial: Trial, attempt: Attempt, running: int) -> bool:
    """Guests take memory as they go, so each counts as needing a quarter of its size still."""
    if running >= trial.jobs:
        return False
    size = base.memory if (base := store.lookup(trial.base_id or trial.base)) else 0
    if not (fits := host.has_memory_for(size // 4 * (running + 1))) and not attempt.note:
        with record.editing(trial.id) as stored:
            stored.attempt(attempt.number).note = "it waits for the host to have memory free"
    return fits


class _Worker:
    def __init__(self, trial: Trial, attempt: Attempt) -> None:
        self._trial, self._attempt = trial, attempt

    def _update(self, **fields: Any) -> None:
        if any(getattr(self._attempt, key) != value for key, value in fields.items()):
            with record.editing(self._trial.id) as trial:
                self._attempt = trial.attempt(self._attempt.number)
                for key, value in fields.items():
                    setattr(self._attempt, key, value)

    def run(self) -> None:
        try:
            if self._attempt.state == "queued":
                sandbox = judge.fork(self._trial, self._attempt.sandbox, self._restrict, grant=True)
                self._update(state="running", sandbox_id=sandbox.id, started=time.time(), note="")
            if self._attempt.state == "running":
                self._work(store.require(self._attempt.sandbox_id))
            _stop(self._attempt)
            self._count()
            assert self._attempt.result
            self._update(note="")
            is_due = self._trial.check and self._attempt.result.files
            verdicts = self._verdicts(self._attempt.result) if is_due else {}
            self._update(state="finished", **verdicts)
        except Exception as error:
            problem = explain(error)
            log.error("attempt %d: %s", self._attempt.number, error, exc_info=not problem)
            said = (problem.message, problem.hint) if problem else (f"unexpected {error!r}",)
            why = "; ".join(filter(None, said))
            _stop(self._attempt)
            verdict = "error" if self._attempt.result else None
            self._update(
                state="finished", check=verdict, note=one_line(why), ended=self._attempt.ended or time.time()
            )

    def _count(self) -> None:
        """The supervisor stores its totals in batches, and for the last time when the machine stops."""
        sandbox = store.lookup(self._attempt.sandbox_id or "")
        # A machine of an earlier release has no totals, and the attempt then keeps those that it has.
        if sandbox and ((seen := activity.current(sandbox)).denials or seen.tokens):
            self._update(denials=seen.denials, tokens=seen.tokens or None)

    def _restrict(self, child: SandboxRecord) -> None:
        """It has the prepared machine's grants, and no other agent's key."""
        child.holds_writes = True
        _drop_agents(child, but=self._attempt.agent)
        child.agent = self._attempt.agent
        if key := records.prepared(child)[self._attempt.agent].key:
            grants.renew(child, key)
        # Whatever ran in the prepared machine may have loaded its CA for good.
        if not (GuestHooks.file(child).exists() or Container.of(child).source):
            authority_path(child).unlink(missing_ok=True)
        with Workspace.editing(child) as workspace:
            workspace.subject = self._trial.subject

    def _work(self, sandbox: SandboxRecord) -> None:
        if not self._attempt.ending:
            ended = self._await_agent(sandbox)
            ending = "interrupted" if not ended else "timeout" if ended.reason == "timeout" else "exited"
            self._update(ending=ending, status=ended.status if ended else None, ended=time.time())
        try:
            result = results.export(self._trial, sandbox)
        except SbxError as error:  # its machine may have been killed just now, and then boots again
            log.warning("attempt %d: %s", self._attempt.number, error.message)
            _stop(self._attempt)
            result = results.export(self._trial, sandbox)
        self._update(state="checking", result=result)

    def _start_agent(self, sandbox: SandboxRecord) -> None:
        trial, name = self._trial, self._attempt.agent
        # A space, or the agent would take such a task for a flag.
        task = f" {trial.task}" if trial.task.startswith("-") else trial.task
        own = [task if each == "{task}" else each for each in profile.load(name).task_args]
        # The user's arguments come after a subcommand, and before the flag that takes the task.
        at = int(not own[0].startswith("-") and len(own) > 1)
        argv, env = launch(sandbox, name, [*own[:at], *trial.arguments, *own[at:]], interactive=False)
        spec = sessions.ExecSpec(
            argv, sandbox.guest_root, env=env, timeout=trial.timeout, detach=True, label=_LABEL
        )
        spec.is_run, spec.inside, spec.counts_sleep = True, True, False
        sessions.exec_program(sandbox, spec)

    def _await_agent(self, sandbox: SandboxRecord) -> sessions.Exit | None:
        """None if its machine stopped first."""
        if not any(reader.records(sandbox.id, ["command"], where=lambda each: "run" in each)):
            self._start_agent(sandbox)
        for _ in range(_RECONNECTS):
            try:
                if (session := _session(sandbox)) is None:
                    return None
                self._follow(sandbox, session.id)
                return ended.exit if (ended := _session(sandbox)) else None
            except SbxError as error:
                log.warning("attempt %d: %s", self._attempt.number, error.message)
        return None

    def _follow(self, sandbox: SandboxRecord, session: str) -> None:
        start, limit = 0, time.monotonic() + self._trial.timeout + _OVERTIME
        with self._trial.log(self._attempt.number, "agent").open("wb") as file:
            while True:
                piece = sessions.read_output(sandbox, session, start, wait=True)
                judge.append(file, piece.data)
                if piece.ended:
                    return
                start = piece.end
                self._count()
                # The guest's word that it still runs is not enough.
                if time.monotonic() > limit:
                    force_stop(sandbox)
                    return
                time.sleep(1)

    def _verdicts(self, result: Result) -> dict[str, Verdict]:
        """Each run has a fork of its own, since the result's code could prepare the machine for the next."""
        with results.opened(self._trial) as source:
            protected = results.judged_commit(self._trial, source, result.checked)
            results.keep(self._trial, source, [protected], [result.checked])
        verdicts = {"check": self._verdict(protected, "check")}
        if protected != result.checked:
            verdicts["own_check"] = self._verdict(result.checked, "own_check")
        return verdicts

    def _verdict(self, commit: str, of: Log) -> Verdict:
        trial, attempt = self._trial, self._attempt
        checked = judge.run(trial, attempt.sandbox, commit, trial.log(attempt.number, of))
        if checked.wanted and not trial.check_network:
            self._update(note="the check wanted the network: see --check-network")
        return checked.verdict


def _session(sandbox: SandboxRecord) -> sessions.SessionInfo | None:
    return next((each for each in user_programs(sandbox) if each.label == _LABEL), None)


def _stop(attempt: Attempt) -> None:
    """Its disk stays, for a look and for its actions."""
    with contextlib.suppress(SbxError, OSError):
        if attempt.sandbox_id and state_of(sandbox := store.require(attempt.sandbox_id)) != "stopped":
            force_stop(sandbox, flush=True)


def cancel(trial: Trial) -> None:
    """End the attempts that have not finished. One that has a result keeps it."""
    with stopped(trial), record.editing(trial.id) as stored:
        for attempt in (each for each in stored.attempts if each.state != "finished"):
            _stop(attempt)
            if left := store.lookup(judge.name_for(attempt.sandbox)):
                removal.remove(left, purge=True)
            attempt.state, attempt.ending, attempt.note = "finished", attempt.ending or "cancelled", ""
            attempt.ended = attempt.ended or (time.time() if attempt.started else None)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    bindings.inherited_loans.update(
        msgspec.json.decode(sys.stdin.buffer.read(), type=dict[str, bindings.Loan])
    )
    run(sys.argv[1])
