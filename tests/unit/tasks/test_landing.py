"""Landing without a machine: the task has only its worktree, and the check is a function."""

import itertools
import os
import shutil
import signal
import sys
import time
import traceback

import pytest

from sbx import api
from sbx.base import paths
from sbx.base.errors import ConflictError, SbxError
from sbx.project import trust
from sbx.tasks import landing, operations, record, worktrees
from sbx.tasks.check import Verdict
from tests.support.workspace import files_in, shell

AS_AGENT = "export GIT_AUTHOR_NAME=Agent GIT_AUTHOR_EMAIL=agent@example.test; "
SAVE = 'save() { git add -A; git commit -qm "$1"; }; '


class Shop:
    def __init__(self, project):
        self.project, self.checked = project, []
        self.user("git init -q; seq 30 >list; echo old >gone; echo '*.log' >.gitignore; save start")

    def user(self, script):
        return shell(SAVE + script, self.project)

    def task(self, script, name="login"):
        project = str(self.project)
        if not (task := record.lookup(project, name)):
            task = record.Task(
                name=name,
                project=project,
                created=time.time(),
                worktree=str(record.worktrees_of(project) / name),
                base=self.user(f"git branch sbx/{name}; git rev-parse HEAD"),
                target="main",
                prompt=f"Do {name}",
                sandbox=f"shop-{name}",
                sandbox_id="0" * 12,
                ready=True,
            )
            paths.private(task.folder)
            task.store()
            worktrees.add(project, task.worktree, task.base, task.branch)
        return shell(AS_AGENT + SAVE + script, task.worktree)

    def land(self, name="login", onto=None, failure=None, meanwhile=(), pr=False):
        scripts = iter(meanwhile)

        def check(task, commit):
            self.checked.append(commit)
            self.user(next(scripts, ":"))
            return Verdict("test", failure, "the output")

        return landing.land(str(self.project), name, onto, check, pr)

    def log(self, branch="main"):
        return self.user(f"git log --reverse --format=%s {branch}").split("\n")[1:]

    def state(self):
        return files_in(self.project), self.user("git for-each-ref; git ls-files -s")

    def refuses(self, why, **how):
        before = self.state()
        with pytest.raises(SbxError, match=why) as refusal:
            self.land(**how)
        assert self.state() == before
        return refusal.value


@pytest.fixture
def shop(folders):
    return Shop(folders.project)


def test_the_checked_commit_lands_beside_the_users_edits_and_undo_takes_it_back(shop):
    shop.task("sed -i s/^15$/task/ list; git rm -q gone; save one; mkdir ci; echo all: >ci/Makefile")
    shop.user("""echo a >theirs; save user; sed -i 1s/.*/staged/ list; git add list
        sed -i 30s/.*/edited/ list; echo x >note; echo x >a.log""")
    before = shop.state()
    done = shop.land()
    assert [done.commit] == shop.checked == [shop.user("git rev-parse main")]
    assert shop.log() == ["user", "one", "Do login"]
    assert shop.user("git log -1 --format='%an %cn' main^") == "Agent Test User"
    assert [each.path for each in done.flags] == ["ci/Makefile"]
    assert shop.user("git status -s") == "MM list\n?? note"
    words = "cat list <(git show :list main:list) | grep -v '[0-9]'"
    assert shop.user(words).split() == ["staged", "task", "edited", "staged", "task", "task"]
    assert api.tasks.info("login").state == "landed"
    assert shop.land().outcome == "unchanged" and len(shop.checked) == 1
    api.undo.undo(None)
    assert shop.state() == before and api.tasks.info("login").state != "landed"
    assert shop.land().outcome == "landed"
    assert api.tasks.remove("login") == []


def test_a_conflict_or_a_failed_check_changes_nothing(shop):
    shop.task("sed -i 1s/.*/task/ list; save one")
    assert shop.refuses("the check failed", failure="failed").result.check.output == "the output"
    shop.user("sed -i 1s/.*/user/ list; save user")
    refusal = shop.refuses("conflicts with main")
    assert isinstance(refusal, ConflictError) and refusal.result.conflicts == ["list"]
    assert api.tasks.remove("login") == ["sbx/login"]


@pytest.mark.parametrize(
    ("own", "why"),
    [
        ("sed -i 1s/.*/user/ list", "not committed.*list"),
        ("sed -i 1s/.*/user/ list; git add list; git show main:list >list", "not committed.*list"),
        ("echo mine >a.log", "not committed.*a.log"),
        ("mkdir new; echo x >new/x; git add new; rm -r new", "not committed.*new/x"),
        ("git bisect start", "bisect"),
        ("echo x >x; save x; GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD^", "rebase"),
    ],
)
@pytest.mark.slow
def test_the_users_work_in_the_way_is_found_before_the_check(shop, own, why):
    shop.task("sed -i 1s/.*/task/ list; echo x >new; echo x >a.log; git add -f a.log; save one")
    shop.user(own)
    shop.refuses(why)
    assert not shop.checked


def test_an_edit_made_during_the_check_is_kept(shop):
    shop.task("echo task >new; echo task >other")
    with pytest.raises(SbxError, match="not committed"):
        shop.land(meanwhile=["echo mine >new"])
    assert shop.user("git status -s; cat new") == "?? new\nmine"


@pytest.mark.slow
def test_a_target_that_moves_is_checked_again_a_few_times(shop):
    shop.task("echo x >new; save one")
    commits = [f"echo {at} >theirs; save user{at}" for at in range(4)]
    with pytest.raises(SbxError, match="moved during each"):
        shop.land(meanwhile=commits)
    assert shop.land(meanwhile=commits[3:]).commit == shop.checked[4]
    assert shop.log() == ["user0", "user1", "user2", "user3", "one"]


def test_files_are_put_back_if_the_branch_cannot_move(shop):
    shop.task("mkdir a; echo x >a/new; rm gone; echo x >>list")
    shop.user("touch .git/refs/heads/main.lock")
    shop.refuses("cannot advance main")


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("echo x >x; save x; GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD^", "rebase"),
        ("echo x >list.sbx-conflict-abc123", "conflict copies"),
        ("git init -q inner; git -C inner commit -q --allow-empty -m x", "no commit can hold"),
    ],
)
@pytest.mark.slow
def test_unfinished_work_is_refused(shop, script, why):
    shop.task(script)
    shop.refuses(why)


@pytest.mark.parametrize(
    ("more", "subjects", "files"),
    [
        ("echo 2 >a", ["Do login"], "2 1 1"),
        ("echo 2 >a; git add a; git commit -qm two; echo 2 >c; save three", ["two", "three"], "2 1 2"),
        ("save same", [], "1 1 1"),
        ("rm b", ["Do login"], "1 1"),
        ("rm a b", ["Take back changes that the task dropped"], "1"),
        ("git clean -qf; git rebase -q main; echo 2 >a; save two", ["two"], "2 1 1"),
        ("save same; git merge -q --no-edit main; echo 2 >a", ["Do login"], "2 1 1"),
        ("git clean -qf; git reset -q --hard HEAD^; echo 3 >d; save anew", ["anew"], "1 1 1 3"),
    ],
)
@pytest.mark.slow
def test_landing_again_lands_only_what_is_new(shop, more, subjects, files):
    shop.task("echo 1 >c; sed -i 1s/.*/task/ list; save one; echo 1 >a; echo 1 >b")
    shop.user("echo x >theirs; save user")
    shop.land()
    shop.task(more)
    shop.land()
    assert shop.log()[3:] == subjects
    assert shop.user("git status -s; cat [a-d]").split() == files.split()
    assert shop.land().outcome == "unchanged"


def test_the_diff_after_a_landing_is_what_would_land_next(shop):
    shop.task("echo 1 >a; save one; echo 1 >b")
    shop.user("echo x >theirs; save user")
    shop.land()
    shop.task("rm b; echo 1 >c")
    with operations.changes("login", shop.project) as (found, _):
        assert (found.commits, sorted(found.files)) == ([], ["b", "c"])
    shop.land()
    assert shop.user("git diff --name-only --no-renames HEAD^").split() == ["b", "c"]


def test_commits_on_a_branch_that_the_task_left_are_named(shop, monkeypatch):
    monkeypatch.setattr(landing.events, "notice", (said := []).append)
    shop.task("echo 1 >a; save one; git checkout -qb sbx/login+other main; echo 1 >b; save two")
    shop.land()
    assert shop.log() == ["two"]
    assert said == ["Only the branch that the task is on lands. It has other commits on sbx/login."]


def test_what_the_user_changed_after_a_landing_stays(shop):
    shop.task("echo 1 >a; save one; echo 1 >b")
    shop.user("echo x >theirs; save user")
    shop.land()
    shop.user("echo better >a; git rm -q b; save better")
    shop.task("echo 1 >c; save two")
    shop.land()
    assert shop.user("cat [a-c]") == "better\n1"


def test_renames_attributes_and_empty_commits_with_no_program_of_the_users(shop, tmp_path):
    ran = tmp_path / "ran"
    shop.user(
        "echo 'news merge=union' >.gitattributes; echo 'moved merge=own' >>.gitattributes; echo 0 >news"
    )
    shop.user("save attributes")
    shop.task("""git mv list moved; sed -i 1s/.*/task/ moved; echo task >>news; save one
        git rm -q gone; save copied; git commit -q --allow-empty -m marker""")
    shop.user("sed -i 30s/.*/user/ list; echo user >>news; git rm -q gone; save user")
    shop.user(f"""git config --global merge.own.driver 'touch {ran}'
        for each in post-merge post-checkout reference-transaction post-index-change; do
            printf '#!/bin/sh\\ntouch {ran}' >.git/hooks/$each; chmod +x .git/hooks/$each; done""")
    shop.land()
    assert not ran.exists()
    assert shop.log()[2:] == ["one", "marker"]
    assert shop.user("grep -v '[0-9]' moved; cat news").split() == ["task", "user", "0", "user", "task"]


def test_a_conflict_that_the_agent_resolved_in_a_merge_stays_resolved(shop):
    shop.task("echo a >a; save first; sed -i 1s/.*/task/ list; save second")
    shop.user("sed -i 1s/.*/user/ list; echo b >b; git add -A; git commit -qm user")
    shop.task("""echo c >c; git add c; git commit -qm third --author 'Other <other@example.test>'
        git merge -q main || { seq 30 | sed 1s/1/both/ >list; save merged; }; echo d >d; save last""")
    shop.user("sed -i 30s/.*/later/ list; save later")
    shop.land()
    assert shop.log() == ["user", "later", "first", "second", "last"]
    assert shop.user("git log -1 --format=%b main^") == "third\n\nCo-authored-by: Other <other@example.test>"
    assert shop.user("git status -s; grep -v '[0-9]' list; cat [a-d]").split() == ["both", "later", *"abcd"]


@pytest.mark.slow
def test_a_root_commit_lands(shop):
    shop.task("""git checkout -q --orphan lib; git rm -qrf .; echo x >lib; save root
        git checkout -q sbx/login
        git merge -q --allow-unrelated-histories --no-edit lib""")
    shop.land()
    assert shop.log() == ["root"] and shop.user("ls").split() == ["gone", "lib", "list"]


@pytest.mark.slow
def test_a_commit_that_the_user_amended_does_not_come_back(shop):
    shop.user("echo secret >key; echo x >x; save user")
    shop.task("echo x >new; save one")
    shop.user("git rm -q key; git commit -q --amend -m amended")
    shop.land()
    assert shop.log() == ["amended", "one"]


@pytest.mark.slow
def test_another_branch_and_the_worktree_that_has_it(shop):
    shop.user("git branch idle; git worktree add -q ../other -b other; echo x >theirs; save user")
    shop.task("echo x >new; save one")
    for branch in ("idle", "other"):
        shop.land(onto=branch)
        assert shop.log(branch) == ["one"]
    assert shop.log() == ["user"] and shop.user("cd ../other; git status -s; cat new") == "x"
    for bad in ("nowhere", "main^", "sbx/login", ""):
        shop.refuses("branch", onto=bad)


@pytest.mark.slow
def test_a_sparse_checkout_stays_sparse(shop):
    shop.task("echo x >>list; echo x >>gone")
    shop.user("git sparse-checkout set --no-cone /list")
    shop.land()
    assert shop.user("git status -s; ls; tail -1 list") == "list\nx"


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
@pytest.mark.slow
def test_the_commit_is_signed_before_its_check(shop):
    shop.task("echo x >new; save one")
    shop.user("git config commit.gpgsign true; git config gpg.format ssh; git config user.signingkey ~/key")
    shop.refuses("commit-tree")
    shop.user("ssh-keygen -q -t ed25519 -N '' -f ~/key")
    shop.land()
    assert shop.checked == [shop.user("git rev-parse main")]
    assert "gpgsig" in shop.user("git cat-file commit main")
    assert shop.land().outcome == "unchanged"


def test_only_a_trusted_check_counts(shop):
    shop.task("echo x >new")
    (shop.project / "sbx.toml").write_text(text := 'check = "make test"\n')
    with pytest.raises(SbxError, match="no command is named"):
        api.tasks.land("login")
    assert (
        "before a task lands: make test" in trust.effects(trust.Trusted(text=text).contents(shop.project))[0]
    )
    assert api.tasks.land("login", check=False).outcome == "landed"


GH = """#!/bin/sh
echo "$@" >>~/gh.log
case $2 in
list) cat ~/open 2>/dev/null || echo [] ;;
create) echo '[{"url": "https://example.test/1", "isCrossRepository": false}]' >~/open
    echo https://example.test/1 ;;
esac
"""


@pytest.mark.slow
def test_a_pull_request(shop, folders, monkeypatch):
    (gh := folders.home / "gh").write_text(GH)
    gh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folders.home}:{os.environ['PATH']}")
    shop.task("echo x >new; save '--one $(id)'")
    shop.refuses("no remote", pr=True)
    shop.user("""git init -q --bare ~/remote; git remote add origin ~/remote; git push -qu origin main
        echo x >theirs; save user""")
    shop.refuses("lacks 1 commit", pr=True)
    shop.user("git push -q; printf '#!/bin/sh\\ntouch ~/ran' >.git/hooks/pre-push; chmod +x .git/hooks/*")
    shop.refuses("the check failed", pr=True, failure="failed")
    assert shop.land(pr=True).url == "https://example.test/1"
    assert shop.land(pr=True).outcome == "unchanged"
    shop.task("git commit -q --amend -m better")
    assert shop.land(pr=True).commit == shop.checked[-1] == shop.user("git -C ~/remote rev-parse sbx/login")
    assert shop.log() == ["user"] and not (folders.home / "ran").exists()
    [created] = [line for line in (folders.home / "gh.log").read_text().splitlines() if "create" in line]
    assert "--title=--one $(id)" in created and "--head=sbx/login --base=main" in created
    shop.user("git -C ~/remote branch -f sbx/login main")
    shop.refuses("did not push", pr=True)


def killed_at(shop, is_due):
    """Land in a child that gets SIGKILL just before an audit event. False if that never came."""
    if not (child := os.fork()):

        def strike(event, args):
            if is_due(event, args):
                os.kill(os.getpid(), signal.SIGKILL)

        def check(task, commit):
            (shop.project.parent / "checked").write_text(commit)
            return Verdict("test", None)

        try:
            sys.addaudithook(strike)
            landing.land(str(shop.project), "login", None, check)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def test_a_kill_as_the_files_are_written(shop):
    shop.task("echo x >a; echo x >b; save one")
    shop.task("echo x >c", name="other")
    assert killed_at(shop, lambda event, args: event == "os.link" and args[1] == "b")
    assert shop.user("git status -s") == "?? a"
    shop.land("other")
    assert shop.log() == ["one", "Do other"] and len(shop.checked) == 1
    assert api.tasks.info("login").state == "landed"


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda shop: shop.user("git commit -q --allow-empty -m user"),
        lambda shop: shop.user("echo mine >b"),
        lambda shop: api.undo.undo(None),
    ],
)
@pytest.mark.slow
def test_a_killed_landing_that_cannot_go_on_is_taken_back(shop, meanwhile):
    shop.task("echo x >a; echo x >b; save one")
    assert killed_at(shop, lambda event, args: event == "os.link" and args[1] == "b")
    meanwhile(shop)
    with pytest.raises(SbxError, match=r"the check failed|not committed"):
        shop.land(failure="failed")
    assert "one" not in shop.log() and not (shop.project / "a").exists()


@pytest.mark.parametrize("last", [("os.remove", ".sbx-00000000.tmp"), ("os.rename", "index.lock")])
@pytest.mark.slow
def test_a_kill_leaves_no_temporary_file_or_lock_for_good(shop, last):
    shop.user("mkdir a; echo old >a/file; save user")
    shop.task("echo new >a/file")

    def is_due(event, args):
        is_written = event == last[0] and (shop.project / "a/file").read_text() == "new\n"
        return is_written and str(args[0]).endswith(last[1])

    assert killed_at(shop, is_due)
    assert shop.land().outcome == "landed" and not shop.checked
    assert shop.user("git status -s; find .git -name '*.lock'; cat a/file") == "new"


def at_step(number):
    steps = itertools.count()

    def is_due(event, args):
        if event == "subprocess.Popen":
            is_step = {"update-ref", "index-pack", "pack-objects"} & {*args[1]}
        elif event in ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir"):
            callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
            is_step = not (callers & {"rmtree", "private", "try_safe_writes"} or "scratch-" in str(args[0]))
        else:
            return False
        return is_step and next(steps) == number

    return is_due


@pytest.mark.slow
@pytest.mark.parametrize("user_commits", [False, True])
def test_a_kill_at_each_step(folders, monkeypatch, user_commits):
    for step in itertools.count():
        (project := folders.top / f"shop{step}").mkdir()
        monkeypatch.chdir(project)
        shop = Shop(project)
        shop.task("sed -i s/^15$/task/ list; git rm -q gone; save one; mkdir a; echo x >a/new")
        shop.user("echo a >theirs; save user; sed -i 1s/.*/staged/ list; git add list; echo edited >>list")
        before = shop.state()
        if not killed_at(shop, at_step(step)):
            break
        if user_commits and not (project / ".git/index.lock").exists():
            shop.user("echo b >theirs; git commit -qm later theirs")
        shop.land()
        assert [each for each in shop.log() if each != "later"] == ["user", "one", "Do login"], step
        landed = shop.user("git rev-parse ':/Do login'")
        assert landed in (shop.checked or [(folders.top / "checked").read_text()]), step
        assert shop.user("git status -s; grep -v '[0-9]' list") == "MM list\nstaged\ntask\nedited", step
        assert shop.user("git show :list | grep -v '[0-9]'; find .git -name '*.lock'") == "staged\ntask", step
        assert shop.land().outcome == "unchanged"
        if not user_commits:
            api.undo.undo(None)
            assert shop.state() == before, step
    assert step > 15
