"""The test holds the runner's lock, and so stands in for it."""

import pytest

from sbx import api
from sbx.base import files, paths
from sbx.trials import record


@pytest.fixture
def trial(folders):
    limits = {"timeout": 1, "check_timeout": 1, "jobs": 1}
    made = record.Trial(
        id="a", project=str(folders.project), created=0, task="", base="b", snapshot="s", **limits
    )
    made.attempts = [record.Attempt(number=1, agent="shell", sandbox="b-1", state="running")]
    paths.private(made.folder)
    made.store()
    with files.locked(made.runner_lock):
        yield made


def finish(trial):
    with record.editing(trial.id) as stored:
        stored.attempts[0].state, stored.attempts[0].ended = "finished", 1.0


def test_watching_ends_with_the_finished_trial(trial):
    states = api.attempts.watch(trial.id)
    assert next(states).state == "running"
    finish(trial)
    assert [each.state for each in states] == ["finished"]


def test_following_gives_each_byte_once_and_ends_with_the_agent(trial):
    log = trial.log(1, "agent")
    log.write_bytes(b"one")
    assert list(api.attempts.output(trial.id, 1, "agent")) == [b"one"]
    pieces = api.attempts.output(trial.id, 1, "agent", follow=True)
    assert next(pieces) == b"one"
    log.write_bytes(b"one, two")
    finish(trial)
    assert list(pieces) == [b", two"]
