"""How a trial stands."""

from typing import Literal

import msgspec

from sbx.attempts import record
from sbx.attempts.record import Attempt, Trial
from sbx.state import files


class TrialInfo(msgspec.Struct, kw_only=True):
    id: str
    project: str
    created: float
    task: str
    check: str | None
    # "interrupted": nothing is running it, and `wait` goes on with it. "unprepared" can only be discarded.
    state: Literal["preparing", "unprepared", "running", "interrupted", "finished"]
    attempts: list[Attempt]
    accepted: int | None
    branch: str | None


def info_of(trial: Trial) -> TrialInfo:
    is_attended = files.is_locked(trial.runner_lock)
    trial = record.by_id(trial.id)  # its runner may have finished meanwhile
    shown = {key: getattr(trial, key) for key in TrialInfo.__struct_fields__ if key != "state"}
    if not trial.snapshot:
        return TrialInfo(state="preparing" if is_attended else "unprepared", **shown)
    return TrialInfo(
        state="finished" if trial.is_over else "running" if is_attended else "interrupted", **shown
    )
