"""`sbx snapshot rm`, with a real supervisor and real disks, but no VM."""

import json

import pytest

from sbx.vm import lineage, snapshots
from sbx.vm.records import Machine
from tests.support.inline import cli, stopped_sandbox
from tests.unit.vm.test_lineage import go_back, sandbox, take  # noqa: F401 (a fixture)


@pytest.fixture
def box(request):
    return request.getfixturevalue("sandbox")


def tree():
    return [(each["label"], each["parent"], each["current"]) for each in cli("snapshot", "ls", "--json").json]


def removed():
    return [each["label"] for each in cli("snapshot", "ls", "--trash", "--json").json]


def with_weight(box, label):
    (snapshots.folder_of(box, take(box, label).id) / "weight").write_bytes(b"x" * (1 << 20))


@pytest.mark.parametrize("labels", ["a", "b", "c", "ab", "bc", "cb"])
def test_undo_puts_snapshots_back_in_their_place(box, labels):
    for label in "abc":
        take(box, label)
    before = tree()
    assert f"sbx snapshot rm --undo {labels[0]}" in cli("snapshot", "rm", *labels).err
    assert removed() == list(reversed(labels)) and len(tree()) == 3 - len(labels)
    assert cli("snapshot", "rm", "--undo", *reversed(labels)).out.split() == list(reversed(labels))
    assert (tree(), removed()) == (before, [])


def test_a_removed_snapshot_outlives_its_layers_and_its_sandboxs_stay_in_the_trash(box):
    one, two = take(box, "one"), take(box, "two")
    go_back(box, one)
    cli("snapshot", "rm", "one", "two")
    cli("rm", "--force")
    cli("rm", "--undo")
    cli("snapshot", "rm", "--undo", "two")
    lineage.verify_digests(snapshots.find(box, "two"), snapshots.folder_of(box, two.id), memory_too=True)
    go_back(box, two)


@pytest.mark.parametrize("started_since", [False, True])
def test_the_one_that_the_next_start_needs_is_kept_for_both(box, started_since):
    one, machine = take(box, "one"), Machine.of(box)
    machine.resume_from = one.id
    lineage.remove(box, machine, one)
    assert Machine.of(box).head is None and snapshots.scan(box)[0][0].label is None
    if started_since:
        machine.resume_from = None
        lineage.tidy(box, machine)
    assert lineage.undo_removal(box, machine, *snapshots.in_trash(box)) == "one"
    lineage.verify_digests(snapshots.find(box, "one"), snapshots.folder_of(box, one.id), memory_too=True)
    assert (tree(), removed()) == ([("one", None, True)], [])


def test_a_label_that_was_taken_meanwhile_gets_a_number(box):
    take(box, "one")
    cli("snapshot", "rm", "one")
    newer = take(box, "one")
    assert cli("snapshot", "rm", "--undo", "one").out == "one-1\n"
    assert snapshots.find(box, "one").id == Machine.of(box).head == newer.id


def test_purge_deletes_at_once_and_from_the_trash(box):
    take(box, "a"), take(box, "b")
    assert cli("snapshot", "rm", "--purge", "a").err == ""
    cli("snapshot", "rm", "b")
    cli("snapshot", "rm", "--purge", "b")
    assert list(box.folder.rglob("snapshot.json")) == []
    assert "holds no snapshot" in cli("snapshot", "rm", "--undo", "b", status=1).err
    assert "has no snapshot" in cli("snapshot", "rm", "--purge", "b", status=1).err
    cli("snapshot", "rm", "--purge", "--undo", "b", status=2)


def test_one_that_cannot_be_read_goes_there_too(box):
    one = take(box, "one")
    (manifest := snapshots.folder_of(box, one.id) / "snapshot.json").write_text("{")
    cli("snapshot", "rm", one.id)
    assert removed() == [one.id]
    cli("snapshot", "rm", "--undo", one.id)
    assert manifest.read_text() == "{"


def test_an_entry_has_a_format_and_one_of_a_newer_sbx_can_still_come_back(box):
    one = take(box, "one")
    cli("snapshot", "rm", "one")
    record = snapshots.in_trash(box)[0].folder / "removal.json"
    assert json.loads(record.read_text())["format"] == 1
    record.write_text('{"format": 99}')
    assert cli("snapshot", "rm", "--undo", one.id).out == "one\n"


def test_the_limits_df_and_prune_cover_snapshots_and_sandboxes_together(box, folders):
    folders.configure('[trash]\nmax_size = "2500K"\n')
    (stopped_sandbox("other").folder / "data").write_bytes(b"x" * (1 << 20))
    cli("rm", "--force", "other")
    for label in "ab":
        with_weight(box, label)
        cli("snapshot", "rm", label)
    assert (removed(), cli("ls", "--trash", "--json").json) == (["b", "a"], [])
    sizes = {each["name"]: each["size"] >> 20 for each in cli("df", "--json").json if each["kind"] == "trash"}
    assert sizes == {"shop/a": 1, "shop/b": 1}
    assert cli("prune", "--json").json == []
    assert [each["name"] for each in cli("prune", "--purge", "--json").json] == ["shop/b", "shop/a"]
    assert list(folders.data.rglob("weight")) == []
    folders.configure('[trash]\nkeep = "0s"\n')
    with_weight(box, "c")
    assert "--undo" not in cli("snapshot", "rm", "c").err and removed() == []
