"""Checking that this host can run sandboxes, and that they hold."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from sbx import events, process
from sbx.api.routing import forwarded
from sbx.errors import from_code
from sbx.verify.check import CheckResult
from sbx.verify.doctor import Diagnosis, diagnose


@forwarded
def doctor(*, quick: bool = False) -> list[Diagnosis]:
    """Unless it is `quick`, this also starts a temporary sandbox."""
    return diagnose(quick)


@forwarded
def verify(checks: Sequence[str] = ()) -> list[CheckResult]:
    """Try to cross the boundary, as root in a temporary sandbox. By default all checks run."""
    from sbx.verify.run import chosen

    total, results = len(chosen(checks)), []
    # A process of its own, since the checks give up their network. Only its parent gets Ctrl-C.
    command = [sys.executable, "-P", "-m", "sbx.verify", *checks]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as child,
    ):
        try:
            for kind, *values in map(json.loads, child.stdout or ()):
                if kind == "error":
                    raise from_code(*values)
                if kind == "event":
                    events.emit(events.Event(*values))
                else:
                    results.append(result := CheckResult(*values))
                    done = f"[{len(results)}/{total}] {result.check}: {result.verdict}"
                    events.emit(events.Event("progress", done))
        except BaseException:
            child.terminate()
            child.wait()
            raise
        finally:
            events.emit(events.Event("progress", ""))
        if child.wait() or len(results) != total:
            errors.seek(0)
            raise process.failure("running the checks", errors.read(), "`sbx doctor` checks this host")
    return results
