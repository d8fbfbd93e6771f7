"""Checkpoints, `sbx undo` and `sbx diff --run`. The host's shell stands in for the agent."""

import os
import stat
import time

import pytest

from sbx.provision.checkpointing import before_run
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.workspace.checkpoints import MAX_AGE, Store
from tests.support.syncing import listing
from tests.support.workspace import shell

STATE = "git status --porcelain -b; git for-each-ref; git stash list; git fsck --no-dangling"


@pytest.fixture(params=["sync"])
def shop(folders, request):
    folders.init_repository()
    folders.do = lambda script: shell(script, folders.project, folders.env)
    folders.do("""mkdir -p src data empty; echo data >.gitignore; echo 1 >src/app; ln -s src/app link
    git add .; git commit -qm App; echo s >>src/app; git stash -q; echo staged >>README.md; git add README.md
    echo 2 >>src/app; echo mine >$'untracked\\xff'; chmod 750 src/app
    echo rows >data/table; echo KEY=hunter2 >.env""")
    record = SandboxRecord(
        id="0123456789ab", name="shop", project=str(folders.project), workspace=request.param
    )
    record.store()
    folders.begin = lambda: before_run(record)
    folders.begin()
    return folders


@pytest.mark.parametrize("shop", ["sync", "mount"], indirect=True)
@pytest.mark.parametrize(
    "damage",
    [
        "find . -mindepth 1 -maxdepth 1 ! -name data ! -name .env -exec rm -rf {} +",
        "git reset -q --hard; git clean -qfd -e .env; git stash clear",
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
    assert "`sbx undo --to 2` takes this back" in said.stderr
    shop("undo", "--to", "2")
    assert listing(shop.project) == damaged


def test_the_draft_that_a_killed_undo_left_in_git_goes_and_a_syncs_stays(shop):
    shop.do("cd .git/refs/heads; mv main .sbx-29fef9c0.tmp; echo newer >.sbx-01234567.tmp")
    shop("undo")
    assert sorted(os.listdir(shop.project / ".git/refs/heads")) == [".sbx-01234567.tmp", "main"]


def test_a_mounts_checkpoint_survives_writes_into_gits_objects(shop):
    before_run(record := SandboxRecord(id="ba9876543210", name="old", project=str(shop.project)))
    record.store()
    before_run(record)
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
    assert "added    .git/refs/heads/b" in shown and "earlier" not in shown and "data/new" not in shown
    shop("undo", "app", cwd=shop.project / "src")
    changed = {each["path"]: each["change"] for each in shop.json("diff", "--run")["files"]}
    assert changed == {"Makefile": "added", "README.md": "deleted"}
    assert "nothing has changed in src" in shop("undo", "src", check=False).stderr


def test_a_later_run_does_not_bury_the_checkpoint(shop):
    shop.do("rm -rf .git src")
    for _ in range(20):
        shop.begin()
    assert [each["number"] for each in shop.json("undo", "--list")] == [2, 1]
    shop("undo", "--to", "1")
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
    assert "cannot be saved: README.md" in shop("undo").stderr
    assert shop.do("cat big; stat -c%s README.md").split() == ["small", str(2 << 20)]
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
    assert "has no checkpoint" in shop("undo", check=False).stderr
