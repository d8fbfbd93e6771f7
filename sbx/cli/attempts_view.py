"""The table of a trial's attempts."""

import time

from sbx import api
from sbx.tasks.operations import Attempt, TrialInfo

HEADINGS = ("#", "AGENT", "STATE", "TIME", "LINES", "CHECK", "DENIED", "TOKENS", "COMMIT", "NOTE")
_ENDINGS = {"timeout": "timed out", "interrupted": "interrupted", "cancelled": "cancelled"}


def _state(trial: TrialInfo, attempt: Attempt) -> str:
    if trial.accepted == attempt.number:
        return "accepted"
    if attempt.state != "finished":
        return attempt.state
    if not attempt.result and attempt.ending != "cancelled":
        return "no result"
    return _ENDINGS.get(attempt.ending or "", f"exit {attempt.status}" if attempt.status else "done")


def _note(attempt: Attempt) -> str:
    result = attempt.result
    protected = result and result.protected and f"changed protected {api.some(result.protected, 2)}"
    return "; ".join(
        filter(None, [protected or "", "no changes" * bool(result and not result.files), attempt.note])
    )


def cells(trial: TrialInfo, attempt: Attempt) -> tuple[str, ...]:
    result = attempt.result
    return (
        *(str(attempt.number), attempt.agent, _state(trial, attempt)),
        api.show_duration(int((attempt.ended or time.time()) - attempt.started)) if attempt.started else "-",
        f"+{result.added} -{result.removed}" if result else "-",
        *(attempt.check or "-", str(attempt.denials), f"{attempt.tokens:,}" if attempt.tokens else "-"),
        *(result.commit[:10] if result else "-", _note(attempt)),
    )


def rows(trial: TrialInfo) -> list[tuple[str, ...]]:
    return [cells(trial, each) for each in trial.attempts]
