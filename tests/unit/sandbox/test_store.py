import os
import threading
import time

import pytest

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.sandbox import store
from sbx.sandbox.record import Mount
from sbx.vm.records import Machine
from tests.support.inline import cli, stopped_sandbox


def test_two_projects_of_one_folder_name_do_not_collide(folders, monkeypatch):
    first = stopped_sandbox()
    other = folders.top / "elsewhere" / "shop"
    (other / "src").mkdir(parents=True)
    monkeypatch.chdir(other)
    second = stopped_sandbox()
    monkeypatch.chdir(other / "src")
    assert (first.name, second.name, store.require(None).id) == ("shop", "shop-2", second.id)


def test_a_repository_planted_in_a_mounted_project_is_not_a_project(folders, monkeypatch):
    sandbox = stopped_sandbox(workspace="mount")
    (folders.project / "sub" / ".git").mkdir(parents=True)
    monkeypatch.chdir(folders.project / "sub")
    assert store.require(None).id == sandbox.id


@pytest.fixture
def worktree(folders):
    """Makes one below the project."""
    folders.init_repository()

    def make():
        folders.git("worktree", "add", "-q", ".worktrees/feat", "-b", "feat")
        (folders.project / ".worktrees/feat/src").mkdir()
        return folders.project / ".worktrees/feat"

    return make


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("mode", ["sync", "clone", "none"])
def test_a_worktree_below_a_project_is_a_project_of_its_own(folders, worktree, monkeypatch, mode, relative):
    outer, feat = stopped_sandbox(workspace=mode), worktree()
    if relative:
        (feat / ".git").write_text("gitdir: ../../.git/worktrees/feat\r\n")
        (folders.project / ".git/worktrees/feat/gitdir").write_text("../../../.worktrees/feat/.git\n")
    monkeypatch.chdir(feat / "src")
    assert (store.project_root(), store.lookup(None)) == (feat, None)
    assert stopped_sandbox(workspace="sync").name == store.require(None).name == "feat"
    monkeypatch.chdir(feat.parent)
    assert store.require(None).id == outer.id


def test_a_worktree_that_is_older_than_a_mount_is_the_users(worktree, monkeypatch):
    feat = worktree()
    stopped_sandbox(workspace="mount", created=time.time() + 60)
    monkeypatch.chdir(feat)
    assert store.project_root() == feat


def test_a_whole_worktree_that_a_mounted_guest_may_have_made_changes_nothing(worktree, monkeypatch):
    sandbox = stopped_sandbox(workspace="mount")
    monkeypatch.chdir(worktree())
    assert store.require(None).id == sandbox.id


@pytest.mark.parametrize("how", ["workspace", "extra", "removed"])
def test_nor_does_a_run_in_such_a_worktree_act_on_a_synced_root(folders, worktree, monkeypatch, how):
    stopped_sandbox(workspace="sync")
    extra = {"mounts": [Mount(str(folders.project), "/data")]}
    stopped_sandbox("other", **extra if how == "extra" else {"workspace": "mount"})
    feat = worktree()
    if how == "removed":
        cli("rm", "--force", "other")
    monkeypatch.chdir(feat)
    assert 'may be the work of sandbox "other"' in cli("inspect", status=1).err


@pytest.mark.parametrize("kind", ["one-sided", "pipe", "link", "empty"])
def test_a_git_file_that_no_repository_names_is_no_worktree(folders, worktree, monkeypatch, kind):
    sandbox, feat, entry = stopped_sandbox(workspace="sync"), worktree(), folders.project / "sub/.git"
    entry.parent.mkdir()
    {
        "one-sided": lambda: entry.write_text((feat / ".git").read_text()),
        "pipe": lambda: os.mkfifo(entry),
        "link": lambda: entry.symlink_to(feat / ".git"),
        "empty": entry.touch,
    }[kind]()
    monkeypatch.chdir(entry.parent)
    assert store.require(None).id == sandbox.id


@pytest.mark.parametrize("name", ["../x", "-x", "a/b", "a,b", "a'b", "a\nb", ".", "x" * 64, ""])
def test_a_bad_name_is_refused(folders, name):
    assert "not a valid sandbox name" in cli("create", f"--name={name}", status=2).err
    assert "not a valid sandbox name" in cli("fork", "--", name, status=2).err
    assert store.scan() == ([], {})


@pytest.mark.parametrize("text", ['{"format": 99}', '{"format": 1, "id": 7', ""])
def test_a_newer_or_damaged_record_is_reported_and_hides_no_other(folders, text):
    _, bad = stopped_sandbox("good"), stopped_sandbox("bad")
    record = bad.folder / "sandbox.json"
    record.write_text(text)
    done = cli("ls", "--json")
    assert [each["name"] for each in done.json] == ["good"]
    assert str(record) in done.err
    cli("prune")
    assert record.read_text() == text
    cli("rm", "--force", bad.id)
    assert not bad.folder.exists()


def test_a_damaged_machine_is_listed_as_such(folders):
    (stopped_sandbox().folder / "machine.json").write_text("{")
    assert [each["state"] for each in cli("ls", "--json").json] == ["damaged"]


def test_after_a_host_restart_a_sandbox_is_told_to_be_stopped(folders):
    sandbox = stopped_sandbox()
    Machine(started=1.0).store(sandbox)
    # Its pid now belongs to some other process.
    (paths.private(sandbox.run_dir) / "jail.pid").write_text(str(os.getpid()))
    (listed,) = cli("ls", "--json").json
    assert listed["state"] == "stopped"
    assert "host restarted" in listed["reason"]


def test_a_folder_of_another_user_is_refused(folders, monkeypatch):
    stopped_sandbox()
    other = os.geteuid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: other)
        assert "belongs to another user" in cli("ls", status=1).err


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "record"
    files.write_atomic(path, b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="record"):
        files.write_atomic(path, b"new")
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("record", b"old")]


def test_edits_at_once_lose_nothing(tmp_path):
    def count():
        for _ in range(10):
            with Machine.edit(tmp_path / "machine.json") as machine:
                machine.generation += 1

    threads = [threading.Thread(target=count) for _ in range(5)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert Machine.load(tmp_path / "machine.json").generation == 50


def test_a_missing_sandbox_is_an_error_with_a_remedy(folders):
    with pytest.raises(SbxError, match="this project has no sandbox"):
        store.require(None)
    assert "sbx ls" in cli("exec", "-n", "nothing", "--", "true", status=125).err
