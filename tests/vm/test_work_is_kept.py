"""Ways in which a user could lose work, by the manual's own steps."""

import signal
import subprocess

import pytest

from tests.support.cli import wait_for
from tests.support.machines import listed, records


@pytest.fixture
def shop(sbx):
    sbx.init_repository()
    sbx("create", "--clone", "--preset", "locked")
    return sbx


def test_files_that_only_root_can_read_are_pulled(shop):
    shop.sh("sudo sh -c 'umask 077; mkdir out; echo x >out/r; echo y >locked; chmod 0 locked'")
    assert "2 uncommitted files" in shop("rm", "-y", check=False).stderr
    shop("pull")
    assert shop.git("show", "sbx/shop:out/r", "sbx/shop:locked") == "x\ny"
    assert shop.sh("sudo rm -r out locked; find .git ! -user agent") == ""


def test_an_interrupted_copy_leaves_no_file_and_is_recorded(shop):
    with (large := shop.top / "large").open("wb") as file:
        file.truncate(2 << 30)
    with shop.popen("cp", large, ":large", stderr=subprocess.DEVNULL) as copy:
        wait_for(lambda: ".sbx-" in shop.sh("ls -A"))
        assert shop.json("ps") == []
        copy.send_signal(signal.SIGINT)
    wait_for(lambda: shop.sh("ls -A").split() == [".git", "README.md"])
    assert [each["target"] for each in records(shop, "shop", "copy-start")] == [":large"]
    assert "copy_in" in [each["job"] for each in records(shop, "shop", "helper")]


def test_work_that_only_a_snapshot_holds_survives_apply_and_rm(shop):
    shop("snapshot", "good")
    commit = shop.sh("echo work >applied; git add .; git commit -qm Work; git rev-parse HEAD")
    shop("pull", "--apply")
    shop.sh("git commit -q --allow-empty -m Later")
    shop("resume", "good")
    assert "applied earlier in applied?" in shop("pull", "--apply", check=False).stderr
    assert (shop.project / "applied").read_text() == "work\n"
    assert "only in the snapshot before-resume-1" in shop("rm", "-y", check=False).stderr
    shop("rm", "--force")
    shop("rm", "--undo")
    shop("resume", "before-resume-1")
    assert shop.sh("git rev-parse HEAD^") == commit


def test_run_rm_uses_the_trash_unless_it_purges(sbx):
    sbx.init_repository()
    sbx("run", "--rm", "--purge", "--clone", "-n", "idle", "--", "true")
    sbx("run", "--rm", "--workspace", "none", "-n", "busy", "--", "touch", "result")
    assert [each["name"] for each in sbx.json("ls", "--trash")] == ["busy"]
    assert [each["purged"] for each in records(sbx, "idle", "lifecycle") if each["event"] == "remove"] == [
        True
    ]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_clone_that_was_cut_short_is_never_worked_in(sbx, number):
    sbx.init_repository()
    with sbx.popen("create", "--clone", "-n", "half", stderr=subprocess.PIPE, text=True) as create:
        next(line for line in create.stderr if line.startswith("Cloning"))
        wait_for(lambda: "seed" in [each["job"] for each in records(sbx, "half", "helper")], every=0)
        create.send_signal(number)
    if listed(sbx, "half"):
        sbx.sh("echo work >>README.md", "half")
        assert sbx("run", "-n", "half", "--", "cat", "README.md").stdout == "shop\nwork\n"
        assert "1 uncommitted file" in sbx("rm", "-y", "half", check=False).stderr
        sbx("rm", "--force", "--purge", "half")
    else:
        assert number == signal.SIGHUP
