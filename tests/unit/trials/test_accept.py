"""From an agent's commits to the user's branch. The agent works in the project, on a detached HEAD."""

import json

import pytest

from sbx.base import paths
from sbx.trials import edits, results
from sbx.trials.record import Attempt, Result, Trial
from sbx.workspace import trees
from sbx.workspace.record import Repository
from sbx.workspace.work import Work
from tests.support.inline import cli

EDITS = "echo mine >>notes; echo mine >new; rm gone"
ALL = "git add -A; git commit -qm"
AUDIT = {"snapshot": "s", "policy_revision": 0, "policy_digest": "", "audit_record": 1, "audit_hash": ""}


def sh(folders, script):
    return folders.git("-c", f"alias.do=!set -e; {script}", "do")


def trial_of(folders, script, **verdicts):
    folders.init_repository()
    start = sh(folders, f"echo 0 | tee app notes gone >/dev/null; {ALL} Start; git rev-parse HEAD")
    sent = sh(
        folders, f"{EDITS}; git add -A; git commit-tree -p HEAD -m Sent $(git write-tree); git reset -q"
    )
    tip = sh(folders, f"git checkout -q --detach; {script}; git rev-parse HEAD; git checkout -qf main")
    limits = {"timeout": 1, "check_timeout": 1, "jobs": 1, "check": "true", "snapshot": "s"}
    trial = Trial(id="a", project=str(folders.project), created=1, task="Task", base="b", **limits)
    trial.repository = Repository("", str(folders.project / ".git"), start=start, sent=sent)
    paths.private(trial.folder)
    with results.opened(trial) as source:
        work = Work(source, tip, trees.tree_of(source.scratch, tip), {}, [])
        commit, has_edits = edits.set_apart(work, tip, trial.subject, trial.created)
        results.keep(trial, source, [sent, tip, commit], [])
    result = Result(commit=commit, files=1, added=1, removed=0, protected=[], **AUDIT)
    result.edits, result.with_edits = ("own-commit", None) if has_edits else ("left-out", tip)
    verdicts = {"check": "passed"} | verdicts
    trial.attempts = [
        Attempt(number=1, agent="shell", sandbox="b-1", state="finished", result=result, **verdicts)
    ]
    trial.store()
    return trial, tip


def accepted(folders):
    """Each commit's subject and files, the oldest first."""
    cli("try", "accept", "1", "--branch", "won")
    log = folders.git("log", "--reverse", "--no-renames", "--name-only", "--format=>%s", "main..won")
    return [[line for line in each.splitlines() if line] for each in log.split(">")[1:]]


MINE = [edits.SUBJECT, "gone", "new", "notes"]


@pytest.mark.parametrize(
    ("script", "commits"),
    [
        (f"echo 1 >app; {ALL} Fix", [["Fix", "app"]]),
        (f"{ALL} Save; echo 1 >app; {ALL} Fix; {ALL} Mark --allow-empty", [["Fix", "app"], ["Mark"]]),
        (f"echo 1 >app; {ALL} Fix --amend", [["Task", "app"]]),
        (f"echo 1 >>notes; {ALL} Fix", [MINE, ["Fix", "notes"]]),
        (
            f"echo 1 >app; git commit -qm One app; echo 1 >>new; {ALL} Two",
            [MINE, ["One", "app"], ["Two", "new"]],
        ),
        (f"mkdir gone; echo 1 >gone/file; {ALL} Fix", [MINE, ["Fix", "gone/file"]]),
    ],
)
def test_the_users_edits_stay_out_of_the_agents_commits(folders, script, commits):
    _, tip = trial_of(folders, script)
    assert accepted(folders) == commits
    assert folders.git("diff", "--name-only", tip, "won").split() == ([] if MINE in commits else MINE[1:])
    assert "mine" not in cli("try", "diff", "1").out.replace("\n mine", "")


def test_a_commit_without_the_edits_keeps_its_id(folders):
    trial, tip = trial_of(folders, f"echo 1 >app; git commit -qm Fix app; {ALL} Rest")
    assert trial.attempts[0].result.commit == folders.git("rev-parse", f"{tip}^")


def prune(folders):
    sh(folders, f"echo 2 >notes; {ALL} Amended --amend; git reflog expire --expire=now --all")
    folders.git("gc", "-q", "--prune=now")


def test_accepting_works_after_the_start_was_amended_and_pruned(folders):
    trial, _ = trial_of(folders, f"echo 1 >app; {ALL} Fix")
    prune(folders)
    assert trial.repository.start not in folders.git("cat-file", "--batch-all-objects", "--batch-check")
    assert "+1" in cli("try", "diff", "1").out
    assert f"git rebase --onto HEAD {trial.repository.start[:12]} sbx-try/a" in cli("try", "accept", "1").err
    folders.git("fsck", "--no-dangling")
    assert folders.git("show", "sbx-try/a:app") == "1"


@pytest.mark.parametrize("own_check", ["failed", "timeout"])
def test_an_attempt_whose_own_tests_fail_has_not_succeeded(folders, own_check):
    trial_of(folders, f"echo 1 >app; {ALL} Fix", own_check=own_check)
    assert f"passed, own tests {own_check}" in cli("try", "wait", status=1).out
    assert "with its own tests" in cli("try", "accept", "1", status=None).err
    assert "sbx-try/a is at" in cli("try", "accept", "1", "--force").out


def test_a_trial_of_the_last_release_is_accepted_as_it_was_stored(folders):
    trial, tip = trial_of(folders, f"echo 1 >app; {ALL} Fix")
    stored = json.loads((path := trial.folder / "trial.json").read_text())
    (attempt,) = stored["attempts"]
    del stored["baseline"], attempt["own_check"], attempt["result"]["edits"], attempt["result"]["with_edits"]
    attempt["result"]["commit"] = tip
    path.write_text(json.dumps(stored))
    assert cli("try", "show", "1", "--json").json["files"] == ["app"]
    assert "It includes the edits" in cli("try", "accept", "1").err
    assert folders.git("rev-parse", "sbx-try/a") == tip
