"""What a check is, and how it is judged.

A check never believes the guest. It looks at what reached a witness, what changed on the host, and whether
a canary came out. Each also needs a control, which shows that its attempt was really made.
"""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from sbx.errors import SbxError, explain
from sbx.verify.trial import Trial

Check = Callable[[Trial], None]


class BrokenError(Exception):
    """The promise does not hold."""


class Result(NamedTuple):
    check: str
    promise: str
    verdict: Literal["pass", "fail", "inconclusive"]
    # Why it did not pass.
    detail: str | None
    seconds: float


def breach(found: object, what: str) -> None:
    if found:
        raise BrokenError(what)


def control(seen: object, what: str) -> None:
    if not seen:
        raise SbxError(f"its control failed: {what}")


def name_of(check: Check) -> str:
    return check.__name__.replace("_", "-")


def judge(check: Check, promise: str, trial: Trial) -> Result:
    began = time.monotonic()
    result = Result(name_of(check), promise, "pass", None, 0)
    try:
        check(trial)
    except BrokenError as error:
        result = result._replace(verdict="fail", detail=str(error))
    except (SbxError, OSError) as error:
        result = result._replace(verdict="inconclusive", detail=str(explain(error) or error))
    return result._replace(seconds=round(time.monotonic() - began, 1))
