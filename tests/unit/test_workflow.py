"""The GitHub workflow, as far as it can be checked without a runner."""

import shutil
import subprocess

import pytest

from tests.support import conda_forge
from tests.support.cli import REPOSITORY

GITHUB = REPOSITORY / ".github"
# Everything works, except the command that FAILS names.
SBX = """#!/bin/sh
[ "$1" != doctor ] || install -D /dev/null ~/.local/state/sbx/doctor-report.txt
[ "$1" != "$FAILS" ] || exit 1
case $1 in
inspect) echo "\\"accel\\": \\"$ACCEL\\"" ;;
exec) shift 2; "$@" ;;
run | secret) cat >/dev/null ;;
esac
"""


def test_actionlint_and_shellcheck_accept_it():
    programs = conda_forge.programs("actionlint", "actionlint=1.7", "shellcheck")
    lint = [programs / "actionlint", "-config-file", GITHUB / "actionlint.yaml"]
    for argv in (
        [*lint, "-shellcheck", programs / "shellcheck", GITHUB / "workflows/kvm.yml"],
        [programs / "shellcheck", GITHUB / "first-run", GITHUB / "require-kvm"],
    ):
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("accel", "fails", "passes"),
    [("kvm", "", True), ("tcg", "", False), ("kvm", "run", False), ("kvm", "doctor", False)],
)
def test_a_first_run_fails_under_emulation_or_at_any_error_and_leaves_its_report(
    tmp_path, accel, fails, passes
):
    shutil.copytree(GITHUB, tmp_path / ".github")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/sbx").write_text(SBX)
    (tmp_path / "scripts/sbx").chmod(0o700)
    done = subprocess.run(
        [tmp_path / ".github/first-run", tmp_path / "reports"],
        env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "ACCEL": accel, "FAILS": fails},
        input=b"",
        capture_output=True,
    )
    assert (done.returncode == 0) == passes, done.stderr
    assert (tmp_path / "reports/doctor-report.txt").exists()
