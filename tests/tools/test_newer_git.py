"""What needs a newer git than CI's: reftables, and its laxer checks for missing objects."""

import contextlib
import os

import pytest

from sbx.base import process
from sbx.workspace.undo.inventory import before_run
from tests.support import conda_forge
from tests.support.inline import cli, stopped_sandbox
from tests.support.syncing import Pair
from tests.support.workspace import shell

STATE = "git status --porcelain -b; git for-each-ref refs/heads refs/tags; git fsck --no-dangling 2>&1"
WORK = "git switch -qc fix; echo 1 >a; git add a; git commit -qm A; git tag v1; git branch -qD main"


@pytest.fixture
def shop(folders, monkeypatch):
    programs = conda_forge.programs("git", "git>=2.46")
    folders.env["PATH"] = f"{programs}:{os.environ['PATH']}"
    monkeypatch.setattr(process, "SYSTEM_PATH", f"{programs}:{process.SYSTEM_PATH}")
    folders.init_repository()
    folders.git("refs", "migrate", "--ref-format=reftable")
    assert (folders.project / ".git/reftable").is_dir()
    return folders


def test_it_syncs_both_ways_and_a_turn_is_undone(shop):
    with contextlib.closing(Pair(shop)) as pair:
        expected = pair.on_host(f"git commit -q --allow-empty -m Mine; git gc -q; {STATE}")
        pair()
        assert pair.in_guest(STATE) == expected
        pair.session.begin_turn("agent", "run")
        changed = pair.in_guest(f"{WORK}; {STATE}")
        pair()
        assert pair.on_host(STATE) == changed != expected
        cli("undo")
        pair()
        assert pair.on_host(STATE) == pair.in_guest(STATE) == expected


def test_a_mounts_checkpoint_restores_its_refs(shop):
    expected = shell(STATE, shop.project, shop.env)
    before_run(stopped_sandbox("shop", project=str(shop.project), workspace="mount"), "agent")
    assert shell(f"{WORK}; git gc -q; {STATE}", shop.project, shop.env) != expected
    cli("undo")
    assert shell(STATE, shop.project, shop.env) == expected


def test_a_partial_clone_gets_the_guests_commit(shop):
    clone = "git config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD ../copy"
    shell(clone, shop.project, shop.env)
    shop.project = shop.top / "copy"
    with contextlib.closing(Pair(shop)) as pair:
        expected = pair.in_guest(f"{WORK}; {STATE}")
        pair()
        assert pair.on_host(STATE) == expected


def test_a_guest_whose_branch_names_a_lost_commit_is_repaired(shop):
    with contextlib.closing(Pair(shop)) as pair:
        expected = pair.on_host(f"git commit -q --allow-empty -m Mine; {STATE}")
        pair()
        pair.in_guest("rm .git/objects/$(git rev-parse @ | sed 's,..,&/,')")
        pair.reconnect(after_crash=True)
        assert pair.in_guest(STATE) == expected
