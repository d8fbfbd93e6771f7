"""The trash, renaming, and damaged records. No VM is needed."""

import time

import pytest

import sbx
from sbx.audit import reader
from sbx.cli.terminal import Outcome
from sbx.config.options import Options
from sbx.lifecycle import reconcile
from sbx.sandbox import store
from sbx.secrets import grants
from tests.support.inline import change_of, cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")


def with_disk(name=None):
    sandbox = stopped_sandbox(name)
    (sandbox.folder / "data").write_bytes(b"x" * (1 << 20))
    return sandbox


def trashed():
    return [each["name"] for each in cli("ls", "--trash", "--json").json]


def events(sandbox):
    return [(each["event"], each.get("purged")) for each in reader.records(sandbox.id, ["lifecycle"])]


def test_undo_brings_back_the_data_and_the_denials_but_no_grant():
    sandbox = with_disk()
    cli("secret", "set", "key", "--host", "a.test", "--command", "echo made-up-value")
    cli("secret", "grant", "key")
    cli("policy", "allow", "a.test")
    cli("policy", "deny", "b.test")
    assert "sbx rm --undo shop" in cli("rm", "-y").err
    assert (cli("ls", "--json").json, trashed()) == ([], ["shop"])
    assert cli("rm", "--undo").out == "shop\n"
    assert (sandbox.folder / "data").stat().st_size == 1 << 20
    assert grants.granted(sandbox) == []
    rules = cli("policy", "ls").out
    assert "b.test" in rules and "a.test" not in rules
    assert (trashed(), events(sandbox)) == ([], [("remove", False), ("undo-remove", None)])


def test_undo_leaves_a_newer_sandbox_its_name_and_its_project():
    old = with_disk()
    cli("rm", "-y")
    new = stopped_sandbox()
    assert cli("rm", "--undo", "shop").out == "shop-2\n"
    assert (store.require(None).id, store.require("shop-2").id) == (new.id, old.id)


def test_purge_deletes_at_once_and_is_recorded(folders):
    first, second = with_disk("first"), with_disk("second")
    cli("rm", "-y", "--purge", "first")
    cli("rm", "-y", "second")
    cli("rm", "-y", "--purge", "second")
    assert list(folders.data.rglob("data")) == []
    assert (events(first), events(second)) == ([("remove", True)], [("remove", False), ("purge", None)])
    assert "the trash holds no" in cli("rm", "--undo", "first", status=1).err


def test_the_oldest_go_when_the_trash_is_too_large_but_never_the_newest(folders):
    folders.configure('[trash]\nmax_size = "2500K"\n')
    for name in "abc":
        with_disk(name)
        cli("rm", "-y", name)
    assert trashed() == ["c", "b"]
    folders.configure('[trash]\nmax_size = "1K"\n')
    cli("prune")
    assert trashed() == ["c"]


def test_the_limits_hold_for_a_program_that_only_makes_temporary_clones(folders):
    folders.configure('[trash]\nmax_size = "1K"\n')
    for name in "ab":
        sandbox = stopped_sandbox(name, workspace="clone", temporary=True)
        reconcile.remove_if_temporary(sandbox)
    assert trashed() == ["b"]


def test_prune_deletes_what_is_past_its_time_and_with_purge_the_rest():
    for name in "ab":
        with_disk(name)
        cli("rm", "-y", name)
    old = store.in_trash()[-1]
    old.folder.rename(old.folder.with_name(f"{time.time_ns() - 8 * 86400 * 10**9}-{old.id}"))
    cli("prune")
    assert trashed() == ["b"]
    assert "trash" in cli("df").out
    cli("prune", "--purge")
    assert trashed() == []


def test_prune_moves_a_folder_without_a_record_to_the_trash():
    sandbox = with_disk()
    (sandbox.folder / "sandbox.json").unlink()
    cli("prune")
    assert [(each.folder / "data").exists() for each in store.in_trash()] == [True]


def test_a_denial_for_a_damaged_record_fails_and_makes_no_second_record(folders):
    (stopped_sandbox().folder / "sandbox.json").write_text("{")
    assert "sandbox.json" in cli("policy", "deny", "-n", "shop", "a.test", status=1).err
    assert len(list(folders.data.glob("sandboxes/*"))) == 1


def test_a_renamed_sandbox_keeps_its_project_and_its_trail():
    sandbox, _ = stopped_sandbox(), stopped_sandbox("taken")
    assert "is taken" in cli("rename", "taken", status=1).err
    cli("rename", "shop", "store")
    assert (store.require(None).name, store.lookup("shop")) == ("store", None)
    cli("rm", "-y", "--purge")
    assert "rename" in cli("log", "store").out and events(sandbox)[0] == ("rename", None)


@pytest.fixture
def without_a_vm(monkeypatch):
    def reconciled(sandbox, spec):
        sandbox.created, sandbox.workspace = time.time(), spec.workspace or "sync"
        sandbox.store()
        return change_of(sandbox)

    monkeypatch.setattr(reconcile, "reconcile", reconciled)
    monkeypatch.setattr("sbx.cli.run.introduce", lambda _: None)
    monkeypatch.setattr("sbx.cli.run.run_attached", lambda *_: Outcome(0))
    monkeypatch.setattr("sbx.workspace.step.unsaved_work", lambda _: None)


@pytest.mark.parametrize("mode", ["sync", "mount", "clone", "none"])
def test_the_end_of_run_rm_uses_the_trash_unless_it_purges(without_a_vm, mode):
    assert "sbx rm --undo a" in cli("run", "--rm", "-n", "a", "--workspace", mode, "--", "true").err
    assert "trash" not in cli("run", "--rm", "--purge", "-n", "b", "--workspace", mode, "--", "true").err
    assert (trashed(), store.sandboxes()) == (["a"], [])
    assert "--purge needs --rm" in cli("run", "--purge", "--", "true", status=125).err


def test_so_does_the_end_of_a_python_block(without_a_vm):
    sbx.Client().create(name="a", remove=True).close()
    sbx.Client().create(name="b", remove=True, purge=True).close()
    assert (trashed(), store.sandboxes()) == (["a"], [])
    with pytest.raises(sbx.UsageError, match="needs remove=True"):
        sbx.Client().create(purge=True)


def test_a_builder_is_deleted_at_once_and_by_prune_if_its_command_died(without_a_vm):
    with reconcile.builder(Options(workspace="none"), "build") as builder:
        assert builder.skips_trash
    stopped_sandbox("left", temporary=True, skips_trash=True)
    cli("prune")
    assert (trashed(), store.sandboxes()) == ([], [])
