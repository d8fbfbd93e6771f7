"""What a check is, and how it is judged.

A check never trusts the guest's output. It looks at what reached a recording server, what changed on the
host, and whether a canary leaked. Each also needs a control, which shows that the attempt was really made.
"""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from sbx.errors import SbxError, explain
from sbx.verify.testbed import Testbed

Check = Callable[[Testbed], None]


class CheckFailedError(Exception):
    """The promise does not hold."""


class CheckResult(NamedTuple):
    check: str
    promise: str
    verdict: Literal["pass", "fail", "inconclusive"]
    # Why it did not pass.
    detail: str | None
    seconds: float


def fail_if(found: object, what: str) -> None:
    if found:
        raise CheckFailedError(what)


def control(seen: object, what: str) -> None:
    if not seen:
        raise SbxError(f"its control failed: {what}")


def name_of(check: Check) -> str:
    return check.__name__.replace("_", "-")


def run_check(check: Check, promise: str, testbed: Testbed) -> CheckResult:
    began = time.monotonic()
    result = CheckResult(name_of(check), promise, "pass", None, 0)
    try:
        check(testbed)
    except CheckFailedError as error:
        result = result._replace(verdict="fail", detail=str(error))
    except (SbxError, OSError) as error:
        result = result._replace(verdict="inconclusive", detail=str(explain(error) or error))
    return result._replace(seconds=round(time.monotonic() - began, 1))
