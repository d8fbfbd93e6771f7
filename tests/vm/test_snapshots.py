import json
import os
import stat
import time

import pytest

from sbx.vm.snapshots import Snapshot
from tests.support.machines import BASE_IMAGE, folder_of, listed, recall, records, start_keeper

COUNTING = (
    "docker run -d --network none --name counter base sh -c 'i=0; while :; do echo $((i+=1)); sleep 1; done'"
)


def with_keeper(sbx, mode):
    sbx("create", "-n", "shop", "--workspace", mode)
    start_keeper(sbx, "shop")
    return sbx


@pytest.fixture
def box(sbx):
    return with_keeper(sbx, "none")


def carries_on_after_a_suspend(sbx):
    def counted():
        return int(sbx.sh("until docker logs --tail 1 counter | grep .; do :; done", "shop"))

    sbx.sh(BASE_IMAGE + COUNTING, "shop")
    *_, asked = recall(sbx, "shop")
    before = counted()
    sbx("suspend", "-n", "shop")
    assert [listed(sbx, "shop")[key] for key in ("state", "memory_used")] == ["suspended", 0]
    time.sleep(4)
    sbx("resume", "-n", "shop")
    earliest, in_guest, latest = time.time(), float(sbx.sh("date +%s.%N", "shop")), time.time()
    assert earliest - 2 < in_guest < latest + 2
    assert recall(sbx, "shop") == ("first", "first", asked + 1)
    sbx.sh("sleep 1.5", "shop")
    assert counted() > before


def test_a_program_and_a_container_carry_on_after_a_suspend(box):
    assert [each["how"] for each in records(box, "shop", "admission")] == ["template"]
    carries_on_after_a_suspend(box)


@pytest.mark.slow
def test_so_they_do_with_the_project_mounted(sbx):
    carries_on_after_a_suspend(with_keeper(sbx, "mount"))
    assert "outside the snapshot" in sbx("snapshot", "-n", "shop").stderr


def test_an_older_label_takes_memory_and_disk_back_and_the_present_is_kept(box):
    *_, asked = recall(box, "shop", "old")
    box("snapshot", "-n", "shop", "then")
    recall(box, "shop", "new")
    assert 'kept as snapshot "before-resume-1"' in box("resume", "-n", "shop", "then").stderr
    assert recall(box, "shop") == ("old", "old", asked + 1)
    box("resume", "-n", "shop", "before-resume-1")
    assert recall(box, "shop")[:2] == ("new", "new")
    found = box.json("snapshot", "ls", "-n", "shop")
    assert [(each["label"], each["parent"], each["scope"], each["current"]) for each in found] == [
        ("then", None, "memory+disk", False),
        ("before-resume-1", "then", "memory+disk", True),
        ("before-resume-2", "then", "memory+disk", False),
    ]
    saved = list(folder_of(box, "shop").glob("snapshots/*/*"))
    assert saved and not any(stat.S_IMODE(path.stat().st_mode) & 0o177 for path in saved)


def folder_labelled(box, label):
    ident = next(each["id"] for each in box.json("snapshot", "ls", "-n", "shop") if each["label"] == label)
    return folder_of(box, "shop") / "snapshots" / ident


def flip_a_byte(path):
    with path.open("r+b") as file:
        middle = path.stat().st_size // 2
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)


def test_a_truncated_or_altered_snapshot_is_refused_before_it_runs(box):
    box("snapshot", "-n", "shop", "harmed")
    box("snapshot", "-n", "shop", "current")
    generation = box.json("inspect", "shop")["generation"]
    memory = folder_labelled(box, "harmed") / "memory"
    for harm in (flip_a_byte, lambda path: os.truncate(path, 1 << 20)):
        harm(memory)
        for command in (["resume", "harmed"], ["fork", "copy", "--from", "harmed"]):
            done = box(*command, "-n", "shop", check=False)
            assert (done.returncode, "saved state is refused" in done.stderr) == (1, True)
    assert box.json("inspect", "shop")["generation"] == generation
    assert listed(box, "copy") is None
    box("snapshot", "rm", "--purge", "-n", "shop", "harmed")
    assert not memory.exists()


def test_altered_memory_of_a_suspended_sandbox_is_refused_and_left_alone(box):
    box("suspend", "-n", "shop")
    asleep = json.loads((folder_of(box, "shop") / "machine.json").read_text())["resume_from"]
    memory = folder_of(box, "shop") / "snapshots" / asleep / "memory"
    flip_a_byte(memory)
    done = box("exec", "-n", "shop", "true", check=False)
    assert (done.returncode, "has been altered" in done.stderr, "sbx stop" in done.stderr) == (
        125,
        True,
        True,
    )
    flip_a_byte(memory)
    assert recall(box, "shop")[:2] == ("first", "first")


def test_a_long_chain_is_merged_and_older_snapshots_stay_whole(box):
    for number in range(12):
        box.sh(f"echo {number} >>~/numbers", "shop")
        box("snapshot", "-n", "shop", "step")
        box("snapshot", "rm", "--purge", "-n", "shop", "step")
    assert len(list((folder_of(box, "shop") / "disks").iterdir())) <= 13
    assert box.sh("sync; echo 3 >/proc/sys/vm/drop_caches; cat ~agent/numbers", "shop", "root").split() == [
        *map(str, range(12))
    ]


def test_the_disk_grows_while_it_runs(box):
    box("resize", "-n", "shop", "--disk", "48G")
    assert box.sh("df --output=size -BG / | tail -1", "shop") == "48G"


def test_three_forks_differ_see_nothing_of_each_other_and_outlive_their_parent(box):
    forks = ["a", "b", "c"]
    recall(box, "shop", "old")
    box("snapshot", "-n", "shop", "then")
    recall(box, "shop", "new")
    assert box("fork", "-n", "shop", *forks).stdout.split() == forks
    box("fork", "-n", "shop", "--from", "then", "older")
    script = "head -c 16 /dev/urandom | base64; cat /etc/machine-id; hostname"
    seen = [box.sh(script, name).split() for name in ("shop", *forks)]
    assert len({word for each in seen for word in each}) == 12
    assert [each[2] for each in seen] == ["shop", *forks]
    for name in forks:
        assert recall(box, name, name)[:2] == (name, name)
        assert [listed(box, name)[key] for key in ("state", "parent")] == ["running", "shop"]
        assert listed(box, name)["disk_used"] < 50 << 20
        assert [each["how"] for each in records(box, name, "admission")] == ["fork"]
    assert recall(box, "shop")[:2] == ("new", "new")
    box("rm", "--force", "shop")
    box("suspend", "-n", "a")
    for name in forks:
        box.sh("sync; echo 3 >/proc/sys/vm/drop_caches", name, "root")
        assert recall(box, name)[:2] == (name, name)
    assert recall(box, "older")[:2] == ("old", "old")


@pytest.mark.slow
def test_memory_that_no_longer_fits_gives_way_to_the_disk_alone(box):
    box("suspend", "-n", "shop")
    (folder,) = folder_of(box, "shop").glob("snapshots/*")
    saved = Snapshot.read(folder)
    saved.hardware = type(saved.hardware)(
        **{key: getattr(saved.hardware, key) for key in saved.hardware.__struct_fields__} | {"qemu": "9.0"}
    )
    saved.checksum = saved.expected_checksum()
    saved.write(folder)
    done = box("exec", "-n", "shop", "--", "sh", "-c", "cat ~/word; test ! -e /run/lock/ask")
    assert done.stdout == "first\n"
    assert "The saved memory cannot be used: it was saved by QEMU 9.0" in done.stderr
    assert "Booting from the saved disk alone" in done.stderr
