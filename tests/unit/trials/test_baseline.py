"""What the check's first run makes of its outcome. The command runs on this host, in place of a fork."""

import subprocess
import sys

import pytest

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.sandbox.sessions import Exit
from sbx.tasks.check import Verdict
from sbx.trials import judge
from sbx.trials.record import Trial


@pytest.fixture
def baseline(folders, monkeypatch):
    def baseline(command, reason="exit", wanted=None):
        done = subprocess.run(["sh", "-c", command], cwd=folders.project, capture_output=True, text=True)
        failure = f"failed with status {done.returncode}" if done.returncode else None
        verdict = Verdict(command, failure, done.stdout + done.stderr, Exit(done.returncode, reason))
        monkeypatch.setattr(judge, "run", lambda *_: judge.Checked(verdict, wanted))
        limits = {"timeout": 1, "check_timeout": 1, "jobs": 1}
        with events.listening(baseline.said.append):
            return judge.baseline(Trial(id="a", project="", created=0, task="", base="b", **limits))

    baseline.said = []
    return baseline


@pytest.mark.parametrize("code", ["assert False", "import not_written_yet"])
def test_a_plain_failure_goes_on(baseline, code):
    assert baseline(f"{sys.executable} -c '{code}'") == "failed"


def test_a_check_that_passes_already_is_pointed_out(baseline):
    assert baseline("echo 'python: No module named x'") == "passed"
    assert baseline.said[-1].kind == "warning" and "passes already" in baseline.said[-1].text


@pytest.mark.parametrize(
    ("command", "how", "remedy"),
    [
        ("no-such-runner", {}, "setup"),
        ("touch runner; ./runner", {}, "setup"),
        (f"{sys.executable} -m no_such_runner", {}, "setup"),
        ("echo 'make: *** [Makefile:2: test] Error 127'; exit 2", {}, "setup"),
        ("echo slow; exit 124", {"reason": "timeout"}, "--check-timeout"),
        ("echo large; exit 137", {"reason": "out-of-memory"}, "--memory"),
        ("echo fetching; exit 1", {"wanted": "example.test"}, "--check-network"),
    ],
)
def test_a_broken_environment_stops_it_with_the_output_and_a_remedy(baseline, command, how, remedy):
    with pytest.raises(SbxError, match="no attempt was started") as raised:
        baseline(command, **how)
    assert remedy in raised.value.hint and "--no-baseline" in raised.value.hint
    assert baseline.said[-1].text.startswith("  | ")
