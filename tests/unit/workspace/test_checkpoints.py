"""A mount's checkpoints, `sbx undo` and `sbx diff --run`. The host's shell stands in for the agent."""

import os
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from sbx.base import paths
from sbx.base.errors import ConfirmationNeededError
from sbx.lifecycle import operations as lifecycle
from sbx.programs import operations as programs
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.workspace.checkpoints import MAX_AGE, Store
from sbx.workspace.undo import inventory
from sbx.workspace.undo.inventory import before_run
from tests.support.inline import cli
from tests.support.workspace import files_in, shell

STATE = "git status --porcelain -b; git for-each-ref; git stash list; git fsck --no-dangling"


def listing(top):
    return files_in(top), shell("find . -name .git -prune -o -type d -print | sort", top)


@pytest.fixture
def shop(folders):
    folders.init_repository()
    folders.do = lambda script: shell(script, folders.project, folders.env)
    folders.do("""mkdir -p src data empty; echo data >.gitignore; echo 1 >src/app; ln -s src/app link
    git add .; git commit -qm App; echo s >>src/app; git stash -q; echo staged >>README.md; git add README.md
    echo 2 >>src/app; echo mine >$'untracked\\xff'; chmod 750 src/app
    echo rows >data/table; echo KEY=hunter2 >.env""")
    record = SandboxRecord(id="0123456789ab", name="shop", project=str(folders.project), workspace="mount")
    record.store()
    folders.record, folders.begin = record, lambda **how: before_run(record, **how)
    folders.begin()
    return folders


@pytest.mark.parametrize(
    "damage",
    [
        "find . -mindepth 1 -maxdepth 1 ! -name .env -exec rm -rf {} +",
        "git reset -q --hard; git clean -qfdx -e .env; git stash clear",
        "rm -rf .git; git init -q; git add src; git commit -qm Anew",
        "rm -rf .git/refs; echo planted >data/new",
        "rm -rf .git/objects/??",
        "echo junk >.git/HEAD; echo junk >.git/index",
        "echo junk >.git/refs/heads/main",
        "git switch -qc other; git commit -qam X; git branch -qD main; "
        "git reflog expire --expire=all --all; git gc -q --prune=all",
        "rm .gitignore link; rm -r src; ln -s .. src; mkdir link new; echo x >link/x; git init -q new/inner",
    ],
)
def test_it_is_all_undone(shop, damage):
    expected = listing(shop.project), shop.do(STATE)
    shop.do(damage)
    damaged = listing(shop.project)
    said = shop("undo")
    assert (listing(shop.project), shop.do(STATE)) == expected and not (shop.top / "app").exists()
    assert stat.S_IMODE((shop.project / "src/app").stat().st_mode) == 0o750
    assert "`sbx undo --turn 2` takes this back" in said.stderr
    shop("undo", "--turn", "2")
    assert listing(shop.project) == damaged


@pytest.mark.parametrize("damage", ["rm -rf .git", "rm -rf .git/objects/??"])
def test_a_repository_is_repaired_below_a_folder_whose_name_begins_like_gits(shop, damage):
    inner = "cd .github/action"
    shop.do(f"git init -q .github/action; {inner}; echo 1 >file; git add file; git commit -qm Inner")
    shop.begin()
    expected = shop.do(f"{inner}; {STATE}")
    shop.do(f"{inner}; {damage}")
    shop("undo")
    assert shop.do(f"{inner}; {STATE}") == expected


OLD_RUN = """
import sys
from sbx.provision.checkpointing import before_run
from sbx.state.sandbox import SandboxRecord
before_run(SandboxRecord(id="ba9876543210", name="old", project=sys.argv[1], workspace=sys.argv[2]))
"""


@pytest.mark.parametrize("workspace", ["sync", "mount"])
@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git src link empty untracked*",
        "git commit -qam X; git switch -qc other; git stash clear; git gc -q --prune=all; touch new",
    ],
)
def test_a_checkpoint_of_format_1_is_restored_whole(shop, workspace, damage):
    kept = Store(str(shop.project))
    shop.do(f"rm -r {kept.folder} {shop.record.folder}; mkdir ../old; echo '*.log' >>.gitignore")
    shell(f"git archive 3861bfb sbx profiles | tar -xC {shop.top}/old", paths.PACKAGE.parent)
    argv = [sys.executable, "-c", OLD_RUN, str(shop.project), workspace]
    subprocess.run(argv, cwd=shop.top / "old", env=shop.env, check=True)
    assert kept.load(1).format == 1
    if "rm -rf .git" not in damage:  # only git can tell what is ignored
        shop.do("echo ignored >later.log")
    expected = listing(shop.project), shop.do(STATE)
    shop.do(damage)
    assert [each["number"] for each in shop.json("undo", "--list")] == [1]
    shop("undo")
    assert (listing(shop.project), shop.do(STATE)) == expected


def test_other_worktrees_keep_their_branches_and_files(shop):
    shop.do("""git worktree add -q data/w -b first; cd data/w; git commit -q --allow-empty -m First
    git switch -qc second; echo mine >mine; cd ../..; git branch agents; rm link""")
    shop("undo")
    assert shop.do("git branch --format='%(refname:short)'").split() == ["first", "main", "second"]
    shop.do("test -L link; test -e data/w/mine")


def test_it_holds_what_the_guest_can_reach(shop):
    shop.record.hide = ["private"]
    shop.do("mkdir node_modules; touch node_modules/x private")
    shop.do("echo fund=false >.npmrc; ln -s real .env.prod; touch real")
    shop.begin()
    held = Store(str(shop.project)).load(2).versions().keys()
    assert held >= {".npmrc", "data/table"} and not held & {".env", "private", "node_modules/x", "real"}


def test_a_run_without_a_checkpoint_needs_agreement(shop):
    shop.configure('[files]\ncheckpoint_size = "1M"')
    shop.do("head -c 2M /dev/urandom >data/ignored")
    shop.begin()
    shop.do("mv data/ignored big")
    with pytest.raises(ConfirmationNeededError, match="no room"):
        shop.begin()
    shop.begin(confirmed=True)
    shop.configure("[files]\ncheckpoints = false")
    shop.begin()


def test_run_asks_unless_it_is_told_yes(shop, monkeypatch):
    shop.configure('[files]\ncheckpoint_size = "1M"')
    shop.do("head -c 2M /dev/urandom >big")
    monkeypatch.setattr(lifecycle, "ensure", lambda *_, **__: SimpleNamespace(id=shop.record.id, new=False))
    monkeypatch.setattr(programs, "exec_program", lambda *_: "started")
    monkeypatch.setattr(store, "require", lambda _: shop.record)
    assert "Run it anyway?" in cli("run", "-d", "--", "true", status=125).err
    assert cli("run", "-d", "--yes", "--", "true").out == "started\n"


def test_sync_takes_none(shop):
    shop.record.workspace = "sync"
    shop.do("touch new")
    shop.begin()
    assert Store(str(shop.project)).numbers() == [1]


def test_a_running_programs_checkpoint_stays(shop, monkeypatch):
    began = time.time()
    monkeypatch.setattr(inventory, "running_since", lambda _: [began])
    for number in range(17):
        shop.do(f"echo version {number} >src/app")
        shop.begin()
    assert Store(str(shop.project)).numbers()[:3] == [1, 2, 7]


def test_a_checkpoint_survives_writes_into_gits_objects(shop):
    expected = shop.do(STATE)
    shop.do("for file in .git/objects/??/*; do chmod u+w $file; echo junk >$file; done")
    shop("undo")
    assert shop.do(STATE) == expected


def test_diff_shows_the_last_run_and_undo_takes_paths(shop):
    shop.do("echo earlier >earlier")
    shop.begin()
    shop.do("echo 3 >>src/app; echo all: >Makefile; rm README.md; echo new >data/new; git branch b")
    shown = shop("diff", "--run").stdout
    assert "+3" in shown and "+all:" in shown and "-staged" in shown and "Makefile  runs on build" in shown
    assert "added    .git/refs/heads/b" in shown and "earlier" not in shown
    shop("undo", "app", cwd=shop.project / "src")
    changed = {each["path"]: each["change"] for each in shop.json("diff", "--run")["files"]}
    assert changed == {"Makefile": "added", "data/new": "added", "README.md": "deleted"}
    assert "nothing has changed in src" in shop("undo", "src", check=False).stderr


def test_a_later_run_does_not_bury_the_checkpoint(shop):
    shop.do("rm -rf .git src")
    for _ in range(20):
        shop.begin()
    assert Store(str(shop.project)).numbers() == [1, 2]
    shop("undo")
    assert "Nothing to undo" in shop("undo").stderr
    assert shop.git("log", "-1", "--format=%s") == "App"


def test_a_moved_project_keeps_its_checkpoints(shop):
    with store.editing(store.by_id("0123456789ab")) as record:
        record.created = time.time()
    shop.do("rm README.md")
    old, shop.project = shop.project, shop.project.rename(shop.top / "moved")
    shop("relocate", "shop")
    old.mkdir()  # for the fixtures to return to
    shop("undo")
    assert (shop.project / "README.md").read_text() == "shop\nstaged\n"


def test_what_is_left_out_is_named_once_and_never_touched(shop, capsys):
    shop.configure('[files]\ncheckpoint_file_size = "1M"')
    shop.do("truncate -s 2M big")
    shop.begin()
    shop.begin()
    assert capsys.readouterr().err.count("cannot bring back big (it is larger than") == 1
    shop.do("echo small >big; truncate -s 2M README.md")
    shop("undo")
    assert shop.do("cat big README.md").split() == ["small", "shop", "staged"]
    assert not any(b"hunter2" in each.read_bytes() for each in Store(str(shop.project)).contents.iterdir())


def test_a_damaged_copy_is_reported_and_the_rest_is_restored(shop):
    store = Store(str(shop.project))
    store.content(store.load(1).files[b"src/app"]).write_text("rot")
    shop.do("rm src/app README.md")
    assert "not restored: src/app (its copy is damaged)" in shop("undo", check=False).stderr
    assert (shop.project / "README.md").exists() and not (shop.project / "src/app").exists()


def test_old_checkpoints_and_their_content_go(shop):
    store = Store(str(shop.project))
    for number in range(17):
        shop.do(f"echo version {number} >src/app")
        shop.begin()
    kept = {each.read_bytes() for each in store.contents.iterdir()}
    assert store.numbers() == list(range(7, 19)) and b"version 5\n" in kept and b"version 4\n" not in kept
    assert "checkpoints" in shop("df").stdout and "checkpoints" not in shop("prune").stdout
    os.utime(store.folder, (0, time.time() - MAX_AGE - 1))
    shop("prune")
    assert "has no turn or checkpoint" in shop("undo", check=False).stderr


def test_a_run_asks_if_git_cannot_read_the_refs(shop):
    shop.do("git config core.repositoryFormatVersion 1; git config -f .git/config extensions.fromTheFuture 1")
    with pytest.raises(ConfirmationNeededError, match="git cannot read the repository"):
        shop.begin()
