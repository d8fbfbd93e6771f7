"""A SIGKILL or a full disk before each lasting step of snapshot, resume, fork and stop."""

import itertools

import pytest

from sbx.vm import lineage
from sbx.vm.snapshots import Snapshot
from tests.support.interrupting import arm, strike
from tests.support.machines import folder_of, listed, recall, start_keeper


@pytest.fixture(scope="module")
def box(module_sbx):
    arm(module_sbx)
    module_sbx("create", "--workspace", "none", "--preset", "locked")
    start_keeper(module_sbx, "shop")
    recall(module_sbx, "shop", "old")
    module_sbx("snapshot", "then")
    return module_sbx


def whole_snapshots(box):
    """Their labels, once each has been checked. Nothing else may be left."""
    labels = []
    for folder in folder_of(box, "shop").glob("snapshots/*"):
        snapshot = Snapshot.read(folder)
        lineage.verify_digests(snapshot, folder, memory_too=snapshot.label != "then")
        labels.append(snapshot.label)
    assert None not in labels
    return labels


def drop_new_snapshots(box):
    box("start")
    if extra := [label for label in whole_snapshots(box) if label != "then"]:
        box("snapshot", "rm", "--purge", *extra)


@pytest.mark.parametrize(
    "fault",
    [pytest.param("kill", marks=pytest.mark.slow), pytest.param("full", marks=pytest.mark.slow), "SIGKILL"],
)
def test_a_snapshot(box, fault):
    # The CLI only waits while its supervisor works, so one moment is as good as another.
    for step in [2] if fault == "SIGKILL" else itertools.count():
        word = f"{fault}{step}"
        recall(box, "shop", word)
        struck = strike(box, fault, step, "snapshot", "now")
        assert recall(box, "shop")[:2] == (word, word), struck
        assert struck or "now" in whole_snapshots(box)
        drop_new_snapshots(box)
        if not struck:
            assert step >= 5
            break


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_going_back(box, fault):
    """It suspends and resumes on the way. Its first steps are a snapshot's, and are left to that test."""
    for step in itertools.count(4):
        recall(box, "shop", "new")
        struck = strike(box, fault, step, "resume", "then")
        found = recall(box, "shop")[:2]
        assert found in ([("old", "old"), ("new", "new")] if struck else [("old", "old")]), struck
        box("start")
        assert found == ("new", "new") or "before-resume-1" in whole_snapshots(box), struck
        drop_new_snapshots(box)
        if not struck:
            assert step >= 9
            break


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_fork(box, fault):
    recall(box, "shop", "new")
    for step in itertools.count():
        struck = strike(box, fault, step, "fork", "copy", "--from", "then")
        if listed(box, "copy") or not struck:
            assert recall(box, "copy")[:2] == ("old", "old"), struck
            box("rm", "--force", "--purge", "copy")
        assert recall(box, "shop")[:2] == ("new", "new"), struck
        if not struck:
            assert step >= 8
            break
    assert whole_snapshots(box) == ["then"]


@pytest.mark.slow
def test_a_stop_that_was_cut_short_is_finished_by_the_next_command(box):
    """By its second step the guest has ended its programs and frozen its disk, and must not be adopted."""
    recall(box, "shop", "last")
    assert strike(box, "kill", 1, "stop")
    assert box.sh("cat ~/word; touch ~/writable", timeout=600) == "last"
    box("resume", "then")  # brings the keeper back
    drop_new_snapshots(box)


def test_a_supervisor_that_dies_while_qemu_switches_layers_spoils_no_later_snapshot(box):
    """The first step stores the new layer. QEMU is told of it within the next few milliseconds."""
    box.sh("echo last >~/word")
    for delay in (0.002, 0.01, 0.02, 0.04, 0.08):
        assert "machine.json" in strike(box, f"late:{delay}", 0, "snapshot", "now")
        box("snapshot", "later")
        drop_new_snapshots(box)
    box("suspend")
    assert box.sh("cat ~/word") == "last"
