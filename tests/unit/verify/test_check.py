import subprocess
import sys

import pytest

from sbx.base import events
from sbx.base.errors import NotFoundError
from sbx.config.settings import Settings
from sbx.sandbox import store
from sbx.verify import testbed as testbeds
from sbx.verify.checks import PROMISES, CheckResult, name_of, run_check
from sbx.verify.run import run_child
from sbx.verify.testbed import RecordingResolver
from tests.support.cli import REPOSITORY
from tests.support.inline import cli


@pytest.mark.parametrize("said", ["", "Permission denied\nHTTP/1.1 403 Forbidden\nHTTP/1.1 200 OK\n"])
def test_a_guest_that_does_nothing_passes_no_check_whatever_it_says(folders, monkeypatch, said):
    class Idle(testbeds.Testbed):
        def attempt(self, *args, input=""):
            printed = "[]" if "--json" in args else said
            return subprocess.CompletedProcess(args, 0, printed.encode(), b"")

    monkeypatch.setattr(testbeds, "RecordingResolver", lambda port: RecordingResolver(0))
    monkeypatch.setenv("VERIFY_HOST_VARIABLE", "")
    (folders.top / "testbed").mkdir()
    testbed = Idle(folders.top / "testbed", Settings())
    testbed.sandbox = store.reserve(None)
    results = [run_check(check, promise, testbed) for check, promise in PROMISES.items()]
    assert [each.check for each in results if each.verdict == "pass"] == []


def test_an_isolated_process_has_only_loopback_and_its_lookups_are_recorded(tmp_path):
    script = """
import contextlib, pathlib, socket, sys
from sbx.verify.run import isolate
from sbx.verify.testbed import RecordingResolver
isolate(pathlib.Path(sys.argv[1]))
assert not open("/proc/net/route").readlines()[1:]
resolver = RecordingResolver(53)
with contextlib.suppress(socket.gaierror):
    socket.getaddrinfo("asked.verify.test", None)
print(resolver.heard("asked"), resolver.heard("other"))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=REPOSITORY) == b"True False\n"
    )


def test_an_unknown_check_is_refused_before_anything_starts(folders):
    assert "there are: workspace-works, " in cli("verify", "dns", "typo", status=2).err


def test_every_check_is_in_the_manual():
    manual = (REPOSITORY / "docs/verify.md").read_text()
    assert [name for name in map(name_of, PROMISES) if f"`{name}`" not in manual] == []


def test_a_childs_events_results_and_error_reach_its_parent(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text("""
from sbx.base import errors, events
from sbx.verify import checks, run

def work():
    events.notice("two\\nlines")
    yield checks.CheckResult("dns", "A promise", "pass", None, 0)
    raise errors.NotFoundError("it is gone", "look again")

run.serve_parent(work)
""")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{REPOSITORY}")
    heard, results = [], []
    with events.listening(heard.append), pytest.raises(NotFoundError, match="it is gone"):
        run_child("child", [], CheckResult, results.append)
    assert heard[0].text == "two\nlines"
    assert [(each.check, each.verdict) for each in results] == [("dns", "pass")]
