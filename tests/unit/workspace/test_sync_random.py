"""A sample of what scripts/test-sync runs."""

import subprocess
import sys

from tests.support.cli import REPOSITORY


def test_random_steps_and_faults_on_both_sides_break_no_promise():
    # Not in this process, since it forks and changes its environment.
    command = [sys.executable, "-m", "tests.random_sync", "6", "--jobs", "2"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
