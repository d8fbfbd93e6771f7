"""Checking that this host can run sandboxes, and that they hold."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from sbx.base import files, paths
from sbx.sandbox.routing import forwarded
from sbx.verify.checks import CheckResult
from sbx.verify.doctor import Diagnosis, diagnose


class Report(msgspec.Struct):
    # For the user. These can name folders and servers.
    checks: list[Diagnosis]
    # For a bug report. It holds no secret, and no name of a user, machine or project.
    text: str

    @property
    def ok(self) -> bool:
        return all(each.status != "failed" for each in self.checks)


@forwarded("verify.doctor", machine_only="Checking the host")
def doctor(*, quick: bool = False) -> list[Diagnosis]:
    """Unless it is `quick`, this also starts a temporary sandbox."""
    return diagnose(quick)


@forwarded("verify.full_report", machine_only="Checking the host")
def full_report() -> Report:
    """Check the host, then create, warm start, suspend, resume, fork and verify temporary sandboxes."""
    from sbx.verify.report import examine

    return Report(*examine())


def save_report(report: Report) -> Path:
    """On this machine, whichever one it is about. It replaces the last one."""
    files.write_atomic(path := paths.log_dir() / "doctor-report.txt", report.text.encode())
    return path


@forwarded("verify.verify", machine_only="Checking the host")
def verify(checks: Sequence[str] = ()) -> list[CheckResult]:
    """Try to cross the boundary, as root in a temporary sandbox. By default all checks run."""
    from sbx.verify.run import in_child

    return in_child(checks)
