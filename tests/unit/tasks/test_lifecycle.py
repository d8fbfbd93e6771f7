"""Making, reviewing and removing tasks, with real git. A record stands in for each machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sbx import api
from sbx.base.errors import AlreadyExistsError, NoKeyError, SbxError, UnsavedWorkError, UsageError
from sbx.config.options import Options
from sbx.ports import pages
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.tasks import record


@pytest.fixture
def project(folders, monkeypatch):
    prompts = folders.top / "prompts"
    prompts.touch()

    def create(name, options, *, project, task):
        made = SandboxRecord(id=store.new_id(), name=name, project=str(project), workspace="none", task=task)
        made.store()
        made.created = time.time()
        made.store()
        return made

    def prompt(name, agent, text, arguments=()):
        prompts.write_text(f"{prompts.read_text()}{text}\n")

    def programs(name):
        return [SimpleNamespace(label="shell")] if prompts.read_text() else []

    monkeypatch.setattr("sbx.lifecycle.operations.create", create)
    monkeypatch.setattr("sbx.programs.operations.prompt", prompt)
    monkeypatch.setattr("sbx.programs.operations.list_all", programs)
    folders.init_repository()
    folders.prompts = prompts
    return folders


def new(name="login", prompt="Add a login page", **how):
    return api.tasks.new(name, prompt, Options(agent="shell"), **how)


def work(project, task, script):
    subprocess.run(["sh", "-ec", script], cwd=task.worktree, check=True)


def state_of(project):
    return [
        project.git(*each.split()) for each in ("status --porcelain", "rev-parse HEAD", "diff", "stash list")
    ]


def test_a_task_starts_from_the_last_commit_and_leaves_the_checkout_alone(project):
    (project.project / "README.md").write_text("mine\n")
    (project.project / "notes").write_text("mine\n")
    before, task = state_of(project), new()
    assert (task.branch, task.target, task.sandbox) == ("sbx/login", "main", "shop-login")
    assert project.git("status", "--porcelain", "--branch", cwd=task.worktree) == "## sbx/login"
    assert sorted(os.listdir(task.worktree)) == [".git", "README.md"]
    assert Path(task.worktree, "README.md").read_text() == "shop\n"
    assert state_of(project) == before


def test_no_hook_or_filter_runs_for_a_tasks_files(project):
    ran = project.top / "ran"
    (project.project / ".gitattributes").write_text("README.md filter=own\n")
    project.git("add", ".")
    project.git("commit", "-qm", "Filter")
    project.git("config", "filter.own.smudge", f"touch {ran}; cat")
    (hook := project.project / ".git/hooks/post-checkout").write_text(f"#!/bin/sh\ntouch {ran}\n")
    hook.chmod(0o755)
    assert Path(new().worktree, "README.md").exists()
    assert not ran.exists()


@pytest.mark.parametrize(("base", "target"), [("release", "release"), ("v1", "main"), ("HEAD~1", "main")])
def test_a_branch_as_the_base_is_also_the_target(project, base, target):
    project.git("branch", "release")
    project.git("tag", "-am", "One", "v1")
    project.git("commit", "-qm", "Later", "--allow-empty")
    task = new(base=base)
    assert task.target == target
    assert project.git("rev-parse", "sbx/login") == project.git("rev-parse", "main~1")


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"name": "Login Page"}, "not a valid task name"),
        ({"name": "../x"}, "not a valid task name"),
        ({"prompt": " \n"}, "the prompt must be"),
        ({"prompt": "caf\udce9"}, "the prompt must be"),
        ({"base": "--all"}, "no branch or commit"),
        ({"base": "nope"}, "no branch or commit"),
    ],
)
def test_bad_input_makes_nothing(project, how, said):
    with pytest.raises(UsageError, match=said):
        new(**how)
    assert (api.tasks.names(), project.git("branch", "--format=%(refname:short)")) == ([], "main")


@pytest.mark.parametrize(
    "branch", ["sbx", "sbx/login", "sbx/login/old", "sbx/login+old", "sbx/login+fix/old"]
)
def test_a_branch_of_the_users_is_never_taken_over(project, branch):
    project.git("branch", branch)
    with pytest.raises(AlreadyExistsError, match="exists already"):
        new()
    assert project.git("rev-parse", branch) == project.git("rev-parse", "main")


def test_a_task_whose_machine_cannot_be_made_leaves_nothing(project, monkeypatch):
    def refuse(*args, **how):
        raise NoKeyError("no key")

    monkeypatch.setattr("sbx.lifecycle.operations.create", refuse)
    with pytest.raises(NoKeyError):
        new()
    assert api.tasks.names() == [] and "login" not in project.git("worktree", "list") + project.git("branch")


def killed_at(step, action):
    """Whether the action was still going on at that rename or start of a program, where it is killed."""
    if not (child := os.fork()):
        steps = iter(range(step))

        def count(event, _):
            if event in ("os.rename", "subprocess.Popen", "shutil.rmtree") and next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        try:
            action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.slow
def test_a_kill_at_any_step_of_new_is_completed_by_repeating_it(project):
    step = 0
    while killed_at(step, new):
        if not any(each.ready for each in record.everyone()):
            assert [each.state for each in api.tasks.list_all()] in ([], ["interrupted"])
            new()
        (task,) = api.tasks.list_all()
        assert project.git("status", "--porcelain", "--branch", cwd=task.worktree) == "## sbx/login"
        assert [each.name for each in store.scan()[0]] == ["shop-login"]
        assert project.prompts.read_text() == "Add a login page\n"
        assert api.tasks.remove("login") == []
        project.prompts.write_text("")
        step += 1
    assert step > 15


def test_a_kill_at_any_step_of_rm_loses_no_work(project):
    for step in range(0, 200, 4):
        task = new(f"t{step}")
        work(project, task, "echo a >a && git add a && git commit -qm A && echo b >b")
        was_killed = killed_at(step, lambda name=task.name: api.tasks.remove(name))
        if task.name in api.tasks.names():
            api.tasks.remove(task.name)
        assert project.git("ls-tree", "--name-only", task.branch).split() == ["README.md", "a", "b"]
        assert project.git("rev-list", "--count", task.branch) == "3" and not os.path.exists(task.worktree)
        if not was_killed:
            break
    assert step > 15 and not was_killed


def test_the_diff_is_the_tasks_own_work_even_after_it_took_in_the_target(project):
    task = new()
    (project.project / "theirs").write_text("1\n")
    project.git("add", ".")
    project.git("commit", "-qm", "Theirs")
    work(project, task, "echo a >a && git add a && git commit -qm A && git rebase -q main && echo b >b")
    with api.tasks.changes("login") as (found, patch):
        assert (found.files, found.uncommitted, len(found.commits)) == (["a", "b"], ["b"], 1)
        assert b"+b\n" in list(patch)
    assert (lambda now: (now.commits, now.added, now.removed))(api.tasks.info("login")) == (1, 2, 0)


def test_rm_deletes_a_branch_only_if_the_target_has_its_work(project):
    merged, idle = new("merged"), new("idle")
    work(project, merged, "echo a >a && git add a && git commit -qm A")
    project.git("merge", "-q", "sbx/merged")
    assert [api.tasks.remove(each.name) for each in (merged, idle)] == [[], []]
    assert project.git("branch", "--format=%(refname:short)") == "main"
    assert len(project.git("worktree", "list").splitlines()) == 1


def test_rm_keeps_only_those_of_the_agents_own_branches_that_have_work(project):
    task = new()
    work(project, task, "git branch sbx/login+empty && git checkout -qb sbx/login+fix/dates")
    work(project, task, "git commit -qm Fix --allow-empty && git checkout -q sbx/login")
    assert api.tasks.remove("login") == ["sbx/login+fix/dates"]


def test_rm_keeps_commits_that_left_the_branch(project):
    task = new()
    work(project, task, "git commit -qm On --allow-empty && git checkout -q --detach main")
    work(project, task, "echo a >a && git add a && git commit -qm Off")
    api.tasks.remove("login")
    assert {"On", "Off"} <= set(project.git("log", "--branches", "--format=%s").split())


@pytest.mark.parametrize(
    "script", ["echo KEY=1 >.env", "echo dump >.gitignore && echo 1 >dump", "git init -q own && echo >own/a"]
)
def test_rm_refuses_files_that_no_branch_can_hold(project, script):
    task = new()
    work(project, task, script)
    with pytest.raises(UnsavedWorkError, match="its branch cannot hold"):
        api.tasks.remove("login")
    assert store.lookup("shop-login") and os.path.isdir(task.worktree)
    api.tasks.remove("login", force=True)
    assert not os.path.exists(task.worktree)


def test_a_submodule_comes_along_and_its_work_is_not_removed_unasked(project):
    project.git("clone", "-q", ".", str(library := project.top / "library"))
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library), "lib")
    project.git("commit", "-qm", "Library")
    before, task = state_of(project), new()
    assert Path(task.worktree, "lib/README.md").exists()
    assert project.git("status", "--porcelain", cwd=task.worktree) == ""
    work(project, task, "cd lib && git commit -qm Inner --allow-empty")
    with pytest.raises(UnsavedWorkError, match="has lib"):
        api.tasks.remove("login")
    api.tasks.remove("login", force=True)
    assert state_of(project) == before
    assert len(project.git("worktree", "list", cwd=project.project / "lib").splitlines()) == 1


def test_commands_in_a_tasks_worktree_mean_its_project_and_its_sandbox(project, monkeypatch):
    monkeypatch.chdir(new().worktree)
    assert (api.tasks.names(), store.require(None).name) == (["login"], "shop-login")


def test_a_task_without_its_sandbox_says_how_to_go_on(project):
    task = new()
    work(project, task, "echo a >a")
    api.lifecycle.remove("shop-login", force=True)
    assert (api.tasks.info("login").machine, api.tasks.info("login").added) == ("gone", 1)
    with pytest.raises(SbxError, match="was removed"):
        api.tasks.find("login")
    assert api.tasks.remove("login") == ["sbx/login"]


def test_edits_made_after_a_failed_set_up_are_not_removed_unasked(project, monkeypatch):
    create = api.lifecycle.create

    def fail(*args, **how):
        create(*args, **how)
        raise SbxError("set-up failed")

    monkeypatch.setattr("sbx.lifecycle.operations.create", fail)
    for _ in range(2):
        with pytest.raises(SbxError, match="set-up failed"):
            new()
    work(project, task := api.tasks.info("login"), "echo fix >>README.md")
    for action in (new, lambda: api.tasks.remove("login")):
        with pytest.raises(UnsavedWorkError, match=r"README\.md"):
            action()
    assert api.tasks.remove("login", force=True) == [] and not os.path.exists(task.worktree)


def test_a_hidden_file_stays_off_the_branch_once_the_sandbox_is_gone(project):
    work(project, new(), "echo a >a && echo private >notes")
    with store.editing(store.require("shop-login")) as sandbox:
        sandbox.hide = ["notes"]
    api.tasks.remove("login", force=True)
    assert project.git("ls-tree", "--name-only", "sbx/login").split() == ["README.md", "a"]


def test_a_new_task_does_not_share_its_worktree_with_the_sandbox_of_an_old_one(project):
    old = new()
    api.tasks.remove("login")
    SandboxRecord(id=store.new_id(), name="restored", project=old.worktree, created=1).store()
    with pytest.raises(AlreadyExistsError, match="restored"):
        new()


def test_a_renamed_sandbox_is_listed_by_its_new_name(project):
    new()
    with store.editing(store.require("shop-login")) as sandbox:
        sandbox.name = "other"
    assert api.tasks.info("login").sandbox == "other"


def test_the_first_line_of_a_prompt_names_the_uncommitted_work(project):
    work(project, new(prompt="\r\nFix it\r\n\r\n- one\r\n"), "echo a >a")
    api.tasks.remove("login")
    assert project.git("log", "-1", "--format=%B", "sbx/login") == "Fix it"


def test_the_address_of_its_pages_is_known_before_it_has_any(project):
    sandbox = store.require(new().sandbox)
    pages.Pages(site=pages.Site("login", 20001)).store(sandbox)
    assert api.tasks.info("login").page_url == "http://PORT.login.localhost:20001"
