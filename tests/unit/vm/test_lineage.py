import json
import os
import stat
import subprocess

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.supervisor.history import snapshot_stopped
from sbx.vm import disks, lineage, snapshots
from sbx.vm.lineage import DamagedError
from sbx.vm.records import Hardware, Machine, disks_dir
from tests.support.inline import cli, stopped_sandbox


@pytest.fixture
def sandbox(folders):
    made = stopped_sandbox()
    base = paths.private(disks_dir(made)) / "base.qcow2"
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", base, "1G"], check=True)
    Machine(layers=lineage.build_on(made, [base.name], [base.parent], 1 << 30), disk=1 << 30).store(made)
    return made


def take(sandbox, label):
    machine = Machine.of(sandbox)
    snapshot = snapshot_stopped(sandbox, machine, label)
    machine.head = snapshot.id
    machine.store(sandbox)
    return snapshot


def go_back(sandbox, snapshot):
    machine = Machine.of(sandbox)
    lineage.point_at(sandbox, machine, snapshot)
    lineage.tidy(sandbox, machine)


def test_a_snapshot_is_private_and_its_layers_are_never_the_top_again(sandbox):
    one = take(sandbox, "one")
    folder = snapshots.folder_of(sandbox, one.id)
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in ("snapshot.json", one.layers[-1])} == {
        0o600
    }
    assert Machine.of(sandbox).layers[:-1] == one.layers
    go_back(sandbox, one)
    assert Machine.of(sandbox).layers[:-1] == one.layers


def test_digests_are_stored_under_the_key_that_earlier_versions_wrote(sandbox):
    one = take(sandbox, "one")
    for path in (snapshots.folder_of(sandbox, one.id) / "snapshot.json", sandbox.folder / "machine.json"):
        assert set(json.loads(path.read_bytes())["seals"]) == set(one.layers)


def test_a_layer_lives_for_as_long_as_something_uses_it(sandbox):
    one, two = take(sandbox, "one"), take(sandbox, "two")
    go_back(sandbox, one)
    assert not (disks_dir(sandbox) / two.layers[-1]).exists()
    lineage.remove(sandbox, Machine.of(sandbox), one)
    lineage.verify_digests(two, snapshots.folder_of(sandbox, two.id), memory_too=True)
    assert snapshots.find(sandbox, "two").parent is None
    assert Machine.of(sandbox).head is None


def test_a_disk_whose_record_has_gone_is_left_alone(sandbox):
    (sandbox.folder / "machine.json").unlink()
    assert "machine.json is missing" in cli("stop", status=1).err
    assert len(list(disks_dir(sandbox).iterdir())) == 2


def flip(path):
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")


def point_elsewhere(path):
    manifest = path.with_name("snapshot.json")
    manifest.write_text(manifest.read_text().replace("base.qcow2", "other.qcow2"))


@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 1000), point_elsewhere])
def test_a_harmed_snapshot_is_found_out(sandbox, harm):
    one = take(sandbox, "one")
    folder = snapshots.folder_of(sandbox, one.id)
    lineage.verify_digests(one, folder, memory_too=True)
    harm(folder / one.layers[-1])
    with pytest.raises(DamagedError):
        lineage.verify_digests(snapshots.find(sandbox, "one"), folder, memory_too=True)


def test_the_tree_is_drawn_with_its_branches(sandbox):
    one = take(sandbox, "one")
    take(sandbox, "two")
    take(sandbox, "three")
    go_back(sandbox, one)
    take(sandbox, "four")
    drawn = [line.split("  ")[0] for line in cli("snapshot", "ls").out.splitlines()[1:]]
    assert drawn == ["one", "├─two", "│ three", "four *"]
    listed = cli("snapshot", "-n", sandbox.name, "ls", "--json").json
    assert [(each["label"], each["parent"], each["scope"]) for each in listed][-1] == ("four", "one", "disk")


def test_a_snapshot_of_a_newer_sbx_is_reported_and_hides_no_other(sandbox):
    newer, _ = take(sandbox, "one"), take(sandbox, "two")
    manifest = snapshots.folder_of(sandbox, newer.id) / "snapshot.json"
    manifest.write_text('{"format": 99}')
    done = cli("snapshot", "ls", "--json")
    assert [each["label"] for each in done.json] == ["two"]
    assert "newer sbx" in done.err
    lineage.tidy(sandbox, Machine.of(sandbox))
    assert manifest.read_text() == '{"format": 99}'


@pytest.mark.parametrize("label", ["../x", "-x", "ls", "rm", "create", "a b", "a,b", ""])
def test_a_bad_label_is_refused(sandbox, label):
    assert "error:" in cli("snapshot", "create", "--", label, status=2).err


def test_a_label_is_given_only_once(sandbox):
    take(sandbox, "snap-1")
    assert snapshots.free_label(sandbox, None) == "snap-2"
    with pytest.raises(SbxError, match="already"):
        snapshots.free_label(sandbox, "snap-1")


@given(st.lists(st.integers(1, 10**9), min_size=2, max_size=40))
def test_a_merge_spares_the_image_and_leaves_a_short_chain(sizes):
    kept = disks.layers_to_keep(sizes, 1)
    if len(sizes) <= 1 + disks.LONGEST_CHAIN:
        assert kept == len(sizes)
    else:
        assert 1 <= kept <= 1 + disks.LONGEST_CHAIN // 2


def test_a_large_old_layer_is_not_copied_for_the_sake_of_small_new_ones():
    assert disks.layers_to_keep([10**9, 10**9, *[10**6] * 12], 1) == 2


def test_memory_fits_only_the_hardware_that_it_was_saved_on():
    def hardware(**changed):
        return Hardware(
            **{"accel": "kvm", "cpu": "a", "qemu": "10.0", "cpus": 2, "memory": 1, "share": True} | changed
        )

    assert hardware().incompatibility(hardware()) is None
    assert (
        hardware().incompatibility(hardware(qemu="10.1")) == "it was saved by QEMU 10.0 and this is QEMU 10.1"
    )
    assert "CPU has changed" in hardware().incompatibility(hardware(cpu="b"))
    assert "under kvm and this host now uses tcg" in hardware().incompatibility(hardware(accel="tcg"))
    assert "`nested` has changed" in hardware(nested=True).incompatibility(hardware())
    assert hardware(devices=2).incompatibility(hardware()) is None
    assert "other virtual devices" in hardware(devices=1).incompatibility(hardware())
    assert "QEMU 7.2 cannot save" in hardware(qemu="7.2").cannot_save()
    assert hardware(qemu="7.2", share=False).cannot_save() is hardware().cannot_save() is None


def test_the_hardware_of_a_released_snapshot_is_written_as_it_was_read():
    """Its checksum covers these very bytes."""
    stored = b'{"accel":"kvm","cpu":"a","cpus":2,"devices":2,"memory":1,"qemu":"10.0","share":true}'
    assert msgspec.json.encode(msgspec.json.decode(stored, type=Hardware), order="sorted") == stored
