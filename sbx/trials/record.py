"""A trial is one task and the attempts at it: how it is asked for, stored and shown."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from sbx.base import files, paths
from sbx.base.errors import NotFoundError, UsageError
from sbx.base.text import one_line
from sbx.sandbox import store
from sbx.workspace.record import Repository

State = Literal["queued", "running", "checking", "finished"]
Ending = Literal["exited", "timeout", "interrupted", "cancelled"]
Verdict = Literal["passed", "failed", "timeout", "error"]
Log = Literal["agent", "check", "own_check"]

# The label of the prepared machine's snapshot.
PREPARED = "prepared"
_MAX_ATTEMPTS = 64


class Plan(msgspec.Struct, kw_only=True):
    task: str
    # By default the project's agent.
    agents: list[str] = []
    # Attempts for each agent.
    count: int = 1
    arguments: list[str] = []
    check: str | None = None
    check_network: bool = False
    # Whether the check runs before any attempt, to find a broken environment.
    baseline: bool = True
    # Paths as in a .gitignore, which add to the usual ones.
    protect: list[str] = []
    # In seconds.
    timeout: float = 1800
    check_timeout: float = 600
    jobs: int = 4


class ActionInfo(msgspec.Struct):
    digest: str
    summary: str
    state: Literal["proposed", "unknown", "done", "failed"]
    # What the server said, or a warning about one that is proposed.
    detail: str


class Result(msgspec.Struct, kw_only=True):
    """It never changes."""

    # What is accepted.
    commit: str
    # If `commit` leaves out the user's uncommitted edits, one of the same work with them.
    with_edits: str | None = None
    # Where those edits are. None if there were none, or if an earlier release put them in the agent's commit.
    edits: Literal["left-out", "own-commit"] | None = None
    # The snapshot that the attempt was forked from.
    snapshot: str
    policy_revision: int
    policy_digest: str
    # The number and hash of the last record in the attempt's audit trail.
    audit_record: int
    audit_hash: str
    files: int
    added: int
    removed: int
    # The changed paths that the check takes from the original.
    protected: list[str]

    @property
    def checked(self) -> str:
        """The commit of the files as the agent left them."""
        return self.with_edits or self.commit


class Attempt(msgspec.Struct, kw_only=True):
    number: int
    agent: str
    state: State = "queued"
    # Its sandbox's name, and its id once it is made.
    sandbox: str
    sandbox_id: str | None = None
    started: float | None = None
    ended: float | None = None
    ending: Ending | None = None
    # The agent's exit status.
    status: int | None = None
    denials: int = 0
    tokens: int | None = None
    result: Result | None = None
    check: Verdict | None = None
    # Of the result as it is, with its new and changed tests. None if it changed no protected file.
    own_check: Verdict | None = None
    # Why it waits, or why it has no result or no verdict.
    note: str = ""

    def has_succeeded(self, is_checked: bool) -> bool:
        if is_checked:
            return self.check == "passed" and self.own_check in (None, "passed")
        return bool(self.result and self.result.files)


class Trial(files.Document, kw_only=True):
    id: str
    project: str
    created: float
    task: str
    # For each agent, before the task's own.
    arguments: list[str] = []
    check: str | None = None
    check_network: bool = False
    baseline: Verdict | None = None
    protect: list[str] = []
    timeout: float
    check_timeout: float
    jobs: int
    # The prepared sandbox's name and id, and its snapshot's id, which is None until it is ready.
    base: str
    base_id: str | None = None
    snapshot: str | None = None
    # Its `sent` is the commit of the files that every attempt began with.
    repository: Repository | None = None
    attempts: list[Attempt] = []
    accepted: int | None = None
    branch: str | None = None

    @property
    def folder(self) -> Path:
        return top() / self.id

    @property
    def runner_lock(self) -> Path:
        """Held by the process that prepares or runs it."""
        return self.folder / "runner.lock"

    @property
    def subject(self) -> str:
        """For the commit of what an agent left uncommitted."""
        return one_line(self.task.strip().partition("\n")[0], 200)

    @property
    def is_over(self) -> bool:
        return all(each.state == "finished" for each in self.attempts)

    def log(self, number: int, of: Log) -> Path:
        return self.folder / f"{number}.{of}.log"

    def attempt(self, number: int) -> Attempt:
        for each in self.attempts:
            if each.number == number:
                return each
        raise NotFoundError(f"there is no attempt {number}", "`sbx try ls` lists them")

    def store(self) -> None:
        self.save(self.folder / "trial.json")


def in_turns(agents: list[str], count: int) -> list[str]:
    """The agent of each attempt. They take turns, so that each starts early."""
    if not agents:
        raise UsageError("no agent is named, and the project has no default agent", "pass --agent claude")
    if not 0 < len(agents) * count <= _MAX_ATTEMPTS:
        raise UsageError(f"a trial has from 1 to {_MAX_ATTEMPTS} attempts", "ask for another number")
    return agents * count


def base_name(project: str, trial_id: str) -> str:
    """That of the prepared sandbox. An attempt's adds its number."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(project).name).strip("-")[:30] or "project"
    return f"{stem}-try-{trial_id}"


def new_id() -> str:
    return os.urandom(3).hex()


def top() -> Path:
    return paths.data_dir() / "trials"


def by_id(trial_id: str) -> Trial:
    try:
        return Trial.load(top() / trial_id / "trial.json")
    except FileNotFoundError:
        raise NotFoundError(f"there is no trial {trial_id}", "`sbx try ls --all` lists them") from None


def everyone() -> list[Trial]:
    """The oldest first."""
    return sorted(Trial.load_each(top().glob("[!.]*/trial.json")), key=lambda each: each.created)


@contextlib.contextmanager
def editing(trial_id: str) -> Iterator[Trial]:
    with files.locked(by_id(trial_id).folder / "edit.lock"):
        trial = by_id(trial_id)
        yield trial
        trial.store()


def find(trial: str | None) -> Trial:
    """By default, this project's latest."""
    if trial is not None:
        if not trial.isalnum():
            raise NotFoundError(f"there is no trial {trial!r}", "`sbx try ls --all` lists them")
        return by_id(trial.lower())
    project = str(store.project_root())
    if own := [each for each in everyone() if each.project == project]:
        return own[-1]
    raise NotFoundError("this project has no trial", "start one with `sbx try TASK`")


class TrialInfo(msgspec.Struct, kw_only=True):
    id: str
    project: str
    created: float
    task: str
    check: str | None
    # The check's verdict on the files that the trial began with, if it ran on them.
    baseline: Verdict | None = None
    # "interrupted": nothing is running it, and `wait` goes on with it. "unprepared" can only be discarded.
    state: Literal["preparing", "unprepared", "running", "interrupted", "finished"]
    attempts: list[Attempt]
    accepted: int | None
    branch: str | None


def info_of(trial: Trial) -> TrialInfo:
    is_attended = files.is_locked(trial.runner_lock)
    trial = by_id(trial.id)  # its runner may have finished meanwhile
    shown = {key: getattr(trial, key) for key in TrialInfo.__struct_fields__ if key != "state"}
    if not trial.snapshot:
        return TrialInfo(state="preparing" if is_attended else "unprepared", **shown)
    if trial.is_over:
        return TrialInfo(state="finished", **shown)
    return TrialInfo(state="running" if is_attended else "interrupted", **shown)
