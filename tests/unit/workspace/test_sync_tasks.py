"""A task's sync changes only the task's own branches, and no other sync changes those."""

import json

import pytest

from sbx.sandbox.record import TaskRef
from sbx.tasks import record, worktrees
from tests.support.inline import cli

COMMIT = "echo {0} >{0}; git add .; git commit -qm {0}".format


def add_task(sbx, name):
    folder = record.worktrees_of(str(sbx.project)) / name
    sbx.git("branch", f"sbx/{name}")
    worktrees.add(str(sbx.project), str(folder), sbx.git("rev-parse", "HEAD"), f"sbx/{name}")
    return folder


def refs(sbx, folder=None):
    listed = sbx.git("for-each-ref", "--format=%(refname) %(subject)", cwd=folder)
    return dict(line.removeprefix("refs/heads/").split(" ", 1) for line in listed.splitlines())


def own(sbx, folder=None):
    return {name: subject for name, subject in refs(sbx, folder).items() if name.startswith("sbx/login")}


def users(sbx, folder=None):
    """All that a task must leave alone."""
    listed = sbx.git("for-each-ref", cwd=folder).splitlines()
    asked = (("stash", "list"), ("config", "--local", "-l"), ("status", "-sb"), ("rev-parse", "HEAD"))
    found = [line for line in listed if "refs/heads/sbx/login" not in line]
    return found + [sbx.git(*each, cwd=folder) for each in asked]


@pytest.fixture
def begin(start, folders):
    def begin(is_check=False):
        task = TaskRef("login", str(folders.project), is_check)
        return start(host=add_task(folders, "login"), task=task, primary=False)

    folders.do("git branch old; git tag v1; git branch sbx/billing+x; git remote add origin /nowhere")
    folders.do("echo edit >README.md; git stash -q")
    return begin


def test_a_task_changes_nothing_of_the_users_whatever_it_claims(begin, folders):
    pair, before = begin(), users(folders)
    pair.in_guest(f"""{COMMIT("one")}
        git branch -f main; git branch -D old; git tag -f v1; git tag v2; git notes add -m note
        git branch -f sbx/billing+x; git branch sbx/loginx; git config branch.sbx/loginx.remote origin
        git config branch.sbx/loginx.merge refs/heads/sbx/loginx; echo x >one; git stash -q""")
    pair()
    assert users(folders) == before and own(folders)["sbx/login"] == "one"
    assert {refs(folders, pair.guest)[name] for name in ("main", "old", "refs/tags/v1")} == {"Start"}
    assert pair.state.unsaved == ["refs/stash"] and pair.in_guest("git tag") == "v1\nv2"

    repositories = pair.session._engine.repositories
    claims = {"stashes": {folders.git("rev-parse", "stash"): True}, "made": ["refs/heads/old"]}
    repositories.stored[""] = json.dumps(json.loads(repositories.stored[""]) | claims)
    pair.in_guest("git config branch.old.remote origin; git config branch.old.merge refs/heads/old")
    pair.in_guest("git branch -f old; git checkout -q --detach; git branch -D sbx/login")
    pair()
    assert users(folders) == before and own(folders)["sbx/login"] == "one"


def test_an_agents_own_branch_keeps_its_name_in_the_guest(begin, folders):
    pair = begin()
    for script in ("git checkout -qb feat/x", COMMIT("one"), "git commit -q --amend -m two"):
        pair.in_guest(script)
        pair()
    assert own(folders) == {"sbx/login": "Start", "sbx/login+feat-x": "two"}
    assert pair.on_host("git status -sb") == "## sbx/login+feat-x"
    pair.on_host(COMMIT("three"))
    pair()
    assert pair.in_guest("git status -sb; git log -1 --format=%s") == "## feat/x\nthree"
    pair.in_guest("git checkout -q sbx/login; git merge -q feat/x; git branch -d feat/x")
    pair()
    assert own(folders) == {"sbx/login": "three"} and not pair.conflicts and not pair.waiting


@pytest.mark.parametrize("first", ["git checkout -q main", f"git checkout -q main; {COMMIT('zero')}"])
def test_work_on_the_users_branch_goes_to_one_branch_and_can_be_rebased(begin, folders, first):
    pair = begin()
    for script in (first, COMMIT("one"), f"git checkout -qB main; {COMMIT('two')}"):
        pair.in_guest(script)
        pair()
        assert pair.on_host("git status -sb") == pair.in_guest("git status -sb") == "## sbx/login+main"
    assert refs(folders)["main"] == "Start"
    folders.do(COMMIT("theirs"))
    pair()
    pair.in_guest("git rebase -q main")
    pair()
    assert own(folders) == {"sbx/login": "Start", "sbx/login+main": "two"}
    assert "theirs" in pair.on_host("git log --format=%s") and not pair.conflicts and not pair.waiting


def test_a_commit_and_a_detached_head_cross_together(begin, folders):
    pair = begin()
    pair.in_guest(f"{COMMIT('one')}; git checkout -q --detach; {COMMIT('two')}")
    pair()
    assert own(folders) == {"sbx/login": "one"} and not pair.waiting
    assert pair.on_host("git log -1 --format=%s; git status -s") == "two"


def test_a_branch_that_the_user_checks_out_in_the_worktree_stays_theirs(begin, folders):
    pair = begin()
    pair.on_host("git checkout -q old")
    pair()
    pair.in_guest(COMMIT("one"))
    pair()
    assert refs(folders)["old"] == "Start" and own(folders)["sbx/login+old"] == "one"
    assert pair.on_host("git status -sb") == "## sbx/login+old"


def test_a_submodules_repository_is_confined_too(begin, folders):
    folders.do(f"""git init -q ../lib; (cd ../lib; {COMMIT("lib")})
        git -c protocol.file.allow=always submodule -q add "$PWD/../lib"; git commit -qm Lib
        cd lib; git branch old; git config advice.sbx-made-in-sandbox true""")
    pair, lib = begin(), folders.project / "lib"
    before = users(folders, lib)
    pair.in_guest(f"cd lib; git branch -D old; git checkout -q main; {COMMIT('one')}; git tag v1")
    pair()
    assert users(folders, lib) == before and own(folders, lib) == {"sbx/login+main": "one"}


def test_a_check_moves_no_branch(begin, folders):
    pair, before = begin(is_check=True), refs(folders)
    pair.in_guest(f"{COMMIT('one')}; git branch -f old; git branch new")
    pair()
    assert refs(folders) == before


def test_undo_takes_back_only_the_tasks_changes(begin, folders, monkeypatch):
    pair = begin()
    pair.session.begin_turn("claude", "run")
    folders.do(f"{COMMIT('theirs')}; git branch new")
    pair.in_guest(f"{COMMIT('one')}; git checkout -qb feature; {COMMIT('two')}")
    pair()
    before = users(folders)
    monkeypatch.chdir(pair.host)
    cli("undo", "-n", "shop")
    pair()
    assert users(folders) == before and own(folders) == {"sbx/login": "Start"}
    assert pair.on_host("git status -sb") == pair.in_guest("git status -sb") == "## sbx/login"


def test_the_users_own_sandbox_follows_tasks_and_cannot_move_them(start, folders):
    pair, task = start(), add_task(folders, "login")
    pair.run(task, "git checkout -qb sbx/login+x; echo '*.py' >.gitignore; git add .; git commit -qm Ignore")
    pair.run(task, "git branch sbx/login+y")
    pair()
    pair.run(task, "git commit -q --amend -m Amended")
    pair.on_host(COMMIT("mine"))
    pair()
    before = own(folders)
    assert own(folders, pair.guest) == before and not pair.conflicts
    pair.in_guest("echo >new.py; git branch -D sbx/login+y; git branch -f sbx/login; git branch sbx/login+z")
    pair()
    assert own(folders, pair.guest) == own(folders) == before and (pair.host / "new.py").exists()
    assert {each.copy.partition(".")[0] for each in pair.conflicts} == {
        "refs/heads/sbx-login",
        "refs/heads/sbx-login+z",
    }
