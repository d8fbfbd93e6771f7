"""What a user does beside their tasks, between two landings or during one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from sbx import api
from sbx.base.errors import ConflictError, SbxError, SetupError
from sbx.environment.step import HookStep
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import GuestHooks
from sbx.tasks import landing, record
from sbx.tasks.check import Verdict
from tests.unit.tasks.test_landing import Shop

# As `git pull --rebase` does, when the remote has a new commit.
PULL = """git checkout -q -b theirs $(git rev-list --max-parents=0 main); echo x >pulled; save pulled
    git rebase -q theirs main; """


@pytest.fixture
def shop(folders):
    return Shop(folders.project)


@pytest.mark.parametrize(
    ("own", "then"),
    [
        ("git rm -q b; git commit -q --amend --no-edit", ":"),
        pytest.param(PULL + "git rm -q b; save drop", ":", marks=pytest.mark.slow),
        pytest.param(
            PULL + "git rm -q b; save drop", "git clean -qf; git reset -q --hard main", marks=pytest.mark.slow
        ),
    ],
)
def test_a_landing_that_the_user_rewrote_does_not_land_twice(shop, own, then):
    shop.task("echo 1 >a; save one; echo 1 >b; echo 1 >c")
    shop.land()
    shop.user(own)
    assert api.tasks.info("login", count=False).state == "landed"
    shop.task(f"{then}; echo 2 >c")
    shop.land()
    assert shop.user("cat [a-c]") == "1\n2"


@pytest.mark.slow
def test_an_undone_landing_is_not_taken_for_an_earlier_one_that_was_rebased(shop):
    for name in "ab":
        shop.task(f"echo {name} >{name}")
        shop.land()
    api.undo.undo(None)
    shop.user(PULL)
    shop.land()
    assert shop.user("cat a b") == "a\nb"


@pytest.mark.slow
def test_an_undone_landing_is_not_taken_for_the_one_that_replaced_it(shop):
    first = shop.task("echo 1 >a; save one; git rev-parse HEAD")
    shop.land()
    api.undo.undo(None)
    shop.task("echo 2 >a; git commit -qa --amend --no-edit")
    shop.land()
    shop.task(f"git reset -q --hard {first}")
    shop.refuses("conflicts with main")


@pytest.mark.parametrize("how", ["rebase -q", pytest.param("merge -q --no-edit", marks=pytest.mark.slow)])
def test_a_commit_that_the_task_took_in_and_the_user_amended_does_not_come_back(shop, how):
    shop.task("echo x >new; save one")
    shop.user("echo secret >key; echo x >x; save user")
    shop.task(f"git {how} main")
    shop.user("git rm -q key; git commit -q --amend -m amended")
    shop.land()
    assert shop.log() == ["amended", "one"] and not (shop.project / "key").exists()


@pytest.mark.slow
def test_an_undone_landing_does_not_come_back_with_another_task(shop):
    shop.task("echo x >new; save one")
    shop.task("echo x >bad; save bad", name="other")
    shop.land("other")
    shop.task("git rebase -q main")
    api.undo.undo(None)
    shop.land()
    assert shop.log() == ["one"]


@pytest.mark.slow
def test_work_that_the_user_merged_by_hand_and_dropped_still_lands(shop):
    shop.task("echo x >new; save one")
    shop.user("git merge -q sbx/login; echo x >x; save user")
    shop.task("git merge -q main")
    shop.user("git reset -q --hard HEAD~2")
    shop.land()
    assert "one" in shop.log()


@pytest.mark.parametrize(
    "meanwhile",
    [
        "git stash -q",
        "git checkout -q -b side",
        "git checkout -q --detach",
        "git commit -qa --amend -m amended",
        "git worktree prune; git gc -q",
    ],
)
@pytest.mark.slow
def test_git_commands_during_the_check(shop, meanwhile):
    shop.user("echo x >x; save user")
    shop.task("sed -i 1s/.*/task/ list; save one; echo x >new")
    shop.user("echo mine >>list")
    shop.land(meanwhile=[meanwhile])
    assert shop.user("git rev-parse main") == shop.checked[-1] and shop.log()[1:] == ["one", "Do login"]
    assert shop.user("git stash pop >/dev/null || :; tail -1 list; git diff --cached") == "mine"


@pytest.mark.slow
def test_odd_names_and_line_ends(shop):
    shop.user("echo '*.bat text eol=crlf' >.gitattributes; seq 9 | sed 's/$/\\r/' >a.bat; save user")
    shop.task(r"""sed -i 1s/1/task/ a.bat; for each in -n ':(top)*' 'a b' $'a\nb' $'\xff' é '"'; do
        echo x >"./$each"; done""")
    shop.user("sed -i 9s/9/user/ a.bat; echo x >x; git add x; git commit -qm later")
    shop.land()
    assert shop.user("git status -s; grep -c $'\\r' a.bat; grep -c '[a-z]' a.bat") == " M a.bat\n9\n2"
    assert len(os.listdir(shop.project)) == 14 and api.tasks.remove("login") == []


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
@pytest.mark.slow
def test_large_files(shop):
    shop.user("git lfs install; git lfs track '*.bin'; echo old >a.bin; save user")
    shop.task("cat a.bin >b.bin; echo new >a.bin")
    shop.land()
    assert shop.user("git status -s; rm *.bin; git checkout -q .; cat a.bin b.bin") == "new\nold"


def test_a_task_outlives_the_linked_worktree_that_it_was_started_from(shop, monkeypatch):
    shop.user("git worktree add -q ../linked")
    main, shop.project = shop.project, shop.project.with_name("linked")
    shop.task("echo x >new")
    monkeypatch.chdir(record.require(shop.project, "login").worktree)
    shop.project = main
    shop.user("git worktree remove ../linked")
    with pytest.raises(SbxError, match="linked, is gone"):
        api.tasks.land("login", check=False)
    assert api.tasks.remove("login") == ["sbx/login"]
    assert shop.user("git show sbx/login:new; git worktree list | wc -l") == "x\n1"


@pytest.mark.parametrize("kind", [SetupError, SbxError])
def test_only_a_failure_of_the_projects_set_up_is_a_failed_check(shop, monkeypatch, kind):
    def fail(*args, **how):
        raise kind("set-up failed: `make` ended with status 2")

    monkeypatch.setattr("sbx.lifecycle.operations.temporary", fail)
    shop.task("echo x >Makefile")
    with pytest.raises(SbxError, match="`make` ended") as refusal:
        api.tasks.land("login", check="true")
    assert isinstance(refusal.value, ConflictError) == (kind is SetupError)
    assert shop.log() == [] and shop.user("git worktree list | wc -l") == "2"


@pytest.mark.slow
def test_a_submodule_at_a_commit_that_is_on_no_branch(shop):
    shop.user("""git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib
        git -C lib checkout -q --detach; git -C lib commit -q --allow-empty -m pinned; save user""")
    shop.task("echo x >new")
    assert shop.land().outcome == "landed" and api.tasks.remove("login") == []


@pytest.mark.parametrize(
    ("asked", "kind"), [({"setup": ["make"]}, SetupError), ({"packages": ["jq"]}, SbxError)]
)
def test_only_the_steps_that_read_the_project_raise_a_set_up_error(folders, monkeypatch, asked, kind):
    monkeypatch.setattr("sbx.workspace.guest_commands.run_in_guest", lambda *args, **how: Mock(status=2))
    (sandbox := SandboxRecord(id=store.new_id(), name="shop", project=str(folders.project))).store()
    GuestHooks(**asked).store(sandbox)
    with pytest.raises(SbxError, match="set-up failed") as failure:
        HookStep().started(Mock(sandbox=sandbox, is_warm=False))
    assert failure.type is kind


@pytest.mark.slow
def test_another_landing_and_a_removal_wait_for_the_check(shop):
    shop.task("echo x >new; save one")
    shop.task("echo x >more; save two", name="other")
    with ThreadPoolExecutor() as pool:
        later = []

        def check(task, commit):
            later.extend([pool.submit(shop.land, "other"), pool.submit(api.tasks.remove, "login")])
            return Verdict("test", None)

        landing.land(str(shop.project), "login", None, check)
    assert (later[0].result().outcome, later[1].result(), shop.log()) == ("landed", [], ["one", "two"])


@pytest.mark.slow
def test_a_task_on_another_tasks_branch_lands_after_that_is_gone(shop):
    shop.task("sed -i 1s/.*/one/ list; save one", name="first")
    shop.user("git checkout -q --detach sbx/first")
    shop.task("echo x >new; save two")
    replace(record.require(shop.project, "login"), target="sbx/first").store()
    shop.user("git checkout -q main; echo x >x; save user")
    shop.task("sed -i 1s/.*/better/ list; save better", name="first")
    shop.task("git rebase -q sbx/first")
    shop.land("first")
    assert api.tasks.remove("first") == []
    shop.refuses("no branch")
    shop.land(onto="main")
    assert shop.log() == ["user", "one", "better", "two"]
