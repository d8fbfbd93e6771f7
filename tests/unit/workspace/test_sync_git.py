"""Git in sync mode: it works on both sides, and the host's git runs nothing of the guest's."""

import time
from unittest.mock import Mock

import pytest

from sbx.tree.git_values import Update, checkout_of
from sbx.workspace.sync import repositories
from sbx.workspace.writer import open_repository
from tests.support.inline import cli

STATE = "git status --porcelain -b; git for-each-ref refs/heads refs/tags; git fsck --no-dangling 2>&1"
SUBJECTS = "git for-each-ref --format='%(subject)' refs/heads"


@pytest.fixture
def pair(folders, start):
    folders.git("remote", "add", "origin", "https://me:made-up-token@git.example.test/shop")
    folders.git("config", "alias.st", "status")
    return start()


def test_commits_branches_and_the_index_cross(pair):
    for side, script in (
        (
            pair.guest,
            "git switch -qc fix/alternates; echo 1 > a; git add a; git commit -qm A; git tag -am v v1",
        ),
        (pair.host, "echo 2 > a; git stash -q; echo 3 > b; git add b"),
        (pair.guest, "git commit -qm B; git gc -q; git branch -m feature"),
        (pair.host, "git gc -q; git switch -q main; git merge -q feature"),
    ):
        expected = pair.run(side, f"{script}; {STATE}")
        pair()
        assert pair.on_host(STATE) == pair.in_guest(STATE) == expected
    assert not pair.conflicts and not pair.waiting


def test_commits_to_one_branch_on_both_sides_are_both_kept(pair):
    pair.on_host("git commit -q --allow-empty -m Mine")
    pair.in_guest("git commit -q --allow-empty -m Theirs")
    pair()
    for side in (pair.host, pair.guest):
        assert pair.run(side, "git for-each-ref --format='%(subject)' refs/heads") == "Mine\nTheirs"


@pytest.mark.parametrize("stager", ["host", "guest"])
def test_a_status_on_one_side_does_not_undo_what_the_other_staged(pair, stager):
    pair.in_guest("echo 1 > a")
    pair()
    pair.run(getattr(pair, stager), "git add a")
    pair.run(pair.host if stager == "guest" else pair.guest, "touch -d @9 README.md; git status")
    pair()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == "A  a"
    assert not pair.conflicts


@pytest.mark.parametrize(("one", "other"), [("host", "guest"), ("guest", "host")])
def test_a_git_that_writes_back_the_old_index_stages_no_revert(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(one, "echo 1 >new; echo 2 >README.md; git add .; git commit -qm New")
    pair.run(other, "cp .git/index ../index")
    pair()
    pair.run(other, "mv ../index .git/index")
    pair()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == ""


@pytest.mark.parametrize(("one", "other"), [("host", "guest"), ("guest", "host")])
def test_a_version_staged_just_before_a_later_one_is_committed_does_not_undo_that(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(one, "echo 1 >draft")
    pair()
    pair.run(other, "echo mine >mine; git add -A")
    pair.run(one, "echo 2 >draft; git add draft; git commit -qm Two")
    pair()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == "A  mine"


def test_a_ref_waits_for_gits_lock(pair):
    pair.on_host("touch .git/refs/heads/main.lock")
    pair.in_guest("git commit -q --allow-empty -m New")
    pair()
    assert pair.on_host("git log -1 --format=%s; rm .git/refs/heads/main.lock") == "Start"
    pair()
    assert pair.on_host("git log -1 --format=%s") == "New"


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git",
        "rm -rf .git; git init -q",
        "rm -rf .git/*; git init -q",
        "rm -rf .git; git init -q --object-format=sha256",
        "rm -rf .git/refs",
        "rm -rf .git/objects",
        "rm .git/index",
        "echo [junk | tee .git/HEAD .git/index .git/config",
        ": >.git/refs/heads/main",
    ],
)
def test_a_guest_repository_that_is_gone_or_damaged_is_seeded_again(pair, damage):
    expected = pair.on_host(f"git branch other; git tag v1; echo 1 >a; git add a; {STATE}")
    pair()
    pair.in_guest(damage)
    pair()
    assert pair.on_host(STATE) == pair.in_guest(STATE) == expected and not pair.waiting


def test_a_crash_of_the_guest_harms_no_branch_and_keeps_what_can_be_read(pair):
    pair.close()
    pair.in_guest("""git switch -qc work; git commit -q --allow-empty -m Whole; touch ../flushed
    echo 1 >a; git add a; git commit -qm Torn; touch .git/index.lock .git/refs/heads/main.lock
    blob=$(git rev-parse :a); file=.git/objects/${blob:0:2}/${blob:2}; rm -f $file; touch $file""")
    pair.on_host("git commit -q --allow-empty -m Mine; git gc -q")
    pair.connect(after_crash=True)
    assert pair.on_host(SUBJECTS) == "Mine\nWhole" and pair.on_host(STATE) == pair.in_guest(STATE)
    pair.in_guest("git add a; git commit -qm Again; git fsck")


def test_gc_on_one_side_and_a_deleted_branch_on_the_other_move_nothing(pair):
    pair.on_host("git branch old; git gc -q; git commit -q --allow-empty -m New; git branch new")
    pair()
    pair.in_guest("git gc -q")
    pair.on_host("git branch -qD old")
    pair()
    assert pair.on_host(SUBJECTS) == pair.in_guest(SUBJECTS) == "New\nNew"


def test_a_commit_that_the_user_took_back_does_not_return_under_the_guests(pair):
    pair.on_host("git commit -q --allow-empty -m Mistake")
    pair()
    pair.on_host("git reset -q HEAD~")
    pair.in_guest("git commit -q --allow-empty -m Theirs")
    pair()
    assert pair.on_host(SUBJECTS) == "Start\nTheirs"
    assert "could not take the sandbox's commits" in pair.state.lines(str(pair.host))[0]
    pair.on_host("git branch -D $(git branch --list 'main.*')")
    pair()
    assert pair.state.lines(str(pair.host)) == []


@pytest.mark.parametrize(("busy", "other"), [("host", "guest"), ("guest", "host")])
def test_head_and_the_index_wait_for_a_rebase(pair, busy, other):
    busy, other = getattr(pair, busy), getattr(pair, other)
    pair.run(busy, "git commit -q --allow-empty -m One")
    pair()
    pair.run(busy, "GIT_SEQUENCE_EDITOR='sed -i s/pick/edit/' git rebase -qi @~")
    pair.run(busy, "git commit -q --allow-empty --amend -m Rebased")
    pair.run(other, "git commit -q --allow-empty -m Meanwhile")
    pair()
    assert pair.run(other, "git status -sb; git log -1 --format=%s") == "## main\nMeanwhile"
    assert "a rebase is under way" in "".join(pair.waiting.values()) and not pair.conflicts
    pair.run(busy, "git rebase --continue")
    pair()
    assert set(pair.on_host(SUBJECTS).split()) == {"Rebased", "Meanwhile"}
    assert pair.on_host(STATE) == pair.in_guest(STATE) and not pair.waiting


@pytest.mark.parametrize("ending", ["", "; git switch -q main"])
def test_a_branch_that_another_worktree_has_checked_out_is_never_moved(pair, ending):
    pair.on_host("git worktree add -q ../other -b feat")
    pair()
    pair.in_guest(f"git switch -q feat; echo x >x; git add x; git commit -qm Agent{ending}")
    pair()
    assert pair.on_host("git -C ../other status -s; git status -s; git log --format=%s feat") == "Start"
    assert pair.on_host(SUBJECTS) == "Start\nAgent\nStart" and pair.on_host(STATE) == pair.in_guest(STATE)


def test_a_project_that_is_a_linked_worktree_syncs_like_any_other(folders, start):
    main = folders.project
    folders.do("git worktree add -q .worktrees/feat -b feat; echo wip >>README.md")
    folders.project = main / ".worktrees/feat"
    pair = start()
    pair.in_guest("echo x >x; git add x; git commit -qam Agent")
    pair()
    assert pair.run(main, f"{SUBJECTS}; git diff --name-only") == "Agent\nStart\nREADME.md"
    assert pair.on_host("git status -sb") == "## feat"


def test_the_guests_stashes_are_added_and_the_hosts_stay(pair):
    pair.on_host("echo KEY=hunter2 >.env; git stash -qu")
    pair.in_guest("echo 2 >README.md; git stash push -qm Theirs")
    pair()
    assert pair.on_host("git stash list --format=%gs").startswith("On main: Theirs\nWIP on main")
    assert "hunter2" not in pair.in_guest("git cat-file --batch-all-objects --batch | tr -cd [:alnum:]")
    pair.in_guest("git stash clear")
    pair()
    assert pair.on_host("git stash pop >/dev/null; git stash list; cat .env") == "KEY=hunter2"


@pytest.mark.parametrize(
    "script",
    [
        "tree=$(printf '100644 blob %040d\\tx\\n' 1 | git mktree --missing)",
        "tree=$(git ls-tree @ | sed s/README.md/.git/ | git mktree)",
    ],
)
def test_a_commit_that_fails_gits_checks_stays_in_the_guest_and_holds_up_no_other(pair, script):
    pair.in_guest(f"""{script}
    git branch bad $(git commit-tree -m Bad $tree); git commit -q --allow-empty -m Good""")
    pair()
    assert pair.on_host(f"{SUBJECTS}; git fsck --no-progress 2>&1; git gc -q") == "Good"
    assert pair.state.unsaved == ["refs/heads/bad"]


@pytest.mark.parametrize("how", ["--depth 1", "--filter=blob:none", "--sparse"])
def test_a_shallow_partial_or_sparse_clone_syncs(folders, start, how):
    folders.do("""mkdir far; echo 1 >far/f; git add far; git commit -qm Far
    echo 2 >README.md; git commit -qam Two; git config uploadpack.allowFilter true""")
    folders.do(f"git clone -q {how} file://$PWD ../copy")
    folders.project = folders.top / "copy"
    pair = start()
    pair.in_guest("echo 3 >README.md; git commit -qam Three")
    pair()
    assert pair.on_host("git status -s; git show --format=%s --name-only; git fsck").split() == [
        "Three",
        "README.md",
    ]
    assert pair.in_guest("git status -s; git rev-list --count @") == pair.on_host("git rev-list --count @")


def test_only_harmless_settings_go_and_only_a_new_branchs_own_upstream_comes_back(pair):
    assert pair.in_guest("git config remote.origin.url") == "https://git.example.test/shop"
    assert "alias" not in pair.in_guest("cat .git/config")
    pair.on_host("git config fetch.prune true; git update-ref refs/remotes/origin/main @")
    before = set(pair.on_host("git config --local -l").splitlines())
    pair.in_guest("""follow() {
        git branch $1; git config branch.$1.remote $2; git config branch.$1.merge refs/heads/$3
    }
    git remote add other https://other.test/x; follow new origin new; follow feat origin main
    follow b other b; git config push.default upstream; git config core.pager evil
    git update-ref refs/remotes/origin/new @; git remote set-url origin https://other.test/y""")
    pair()
    added = set(pair.on_host("git config --local -l").splitlines()) ^ before
    assert added == {"branch.new.remote=origin", "branch.new.merge=refs/heads/new"}
    keys = "for key in fetch.prune core.pager remote.origin.url; do git config $key; done"
    assert pair.in_guest(keys) == "true\nevil\nhttps://other.test/y"
    assert (pair.on_host("git branch -r"), len(pair.in_guest("git branch -r").split())) == ("origin/main", 2)


def test_a_submodule_that_the_guest_moves_works_on_the_host(folders, start):
    folders.do("""git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library lib
    git commit -qm Add""")
    pair = start()
    pair.in_guest("git -C lib commit -q --allow-empty -m Inner; git mv lib lib2; git commit -qam Move")
    pair()
    assert pair.on_host("git status -s; git -C lib2 log -1 --format=%s; ls") == "Inner\nREADME.md\nlib2"
    pair.in_guest("rm -rf lib2")
    pair()
    assert pair.on_host("git -C lib2 log -1 --format=%s") == "Inner" and not (pair.guest / "lib2").exists()


def test_a_submodule_and_a_nested_clone_work_on_the_host(pair):
    pair.in_guest("""git clone -q . ../library; git clone -q ../library nested
    git -c protocol.file.allow=always submodule -q add "$PWD/../library" vendor/lib; git commit -qm Add""")
    pair()
    state = (
        "git status -s; git -C nested log --format=%H; git -C vendor/lib status -s; git -C vendor/lib branch"
    )
    assert pair.on_host(state) == pair.in_guest(state)
    pair.in_guest("rm -rf nested")
    pair()
    assert not (pair.host / "nested").exists()


def test_a_linked_worktree_belongs_to_its_side(pair):
    pair.on_host("git worktree add -q ../mine")
    pair.in_guest("git worktree add -q inner; git -C inner commit -q --allow-empty -m Inner")
    pair()
    pair.in_guest("git worktree prune")
    pair.on_host("git worktree prune")
    pair()
    assert pair.on_host("git -C ../mine status -s; git log -1 --format=%s inner --") == "Inner"
    assert pair.in_guest("git -C inner branch --show-current") == "inner"
    pair.in_guest("echo draft >inner/draft")
    pair()
    assert pair.state.worktrees == [str(pair.guest / "inner")] and not (pair.host / "inner").exists()


EVIL = "printf '#!/bin/sh\\ntouch %s\\n' \"$MARK\" > evil; chmod +x evil; E=$PWD/../shop/evil"
BARE = "git init -q --bare x; git -C x config core.bare false; git -C x config core.worktree ..; "


@pytest.mark.parametrize(
    "plant",
    [
        "mkdir -p .git/hooks; cp evil .git/hooks/pre-commit",
        "git config core.fsmonitor $E",
        "git config core.hooksPath h; mkdir h; cp evil h/pre-commit",
        "echo '[core]fsmonitor='$E > inc; git config include.path ../inc",
        "git init -q x; git -C x config core.fsmonitor $E; git -C x commit -q --allow-empty -m x; git add x",
        BARE + "git -C x config core.fsmonitor $E",
        BARE + "git -C x config core.fsmonitor $E; mv x y; mkdir x; echo 'gitdir: ../y' > x/.git",
        BARE + "git -C x config core.fsmonitor $E; mv x y; mkdir x; ln -s ../y x/.git",
        BARE + "git -C x config core.fsmonitor $E; rm x/HEAD; ln -s refs/heads/main x/HEAD",
        "git init -q --bare y; git -C y config core.fsmonitor $E; rm y/HEAD; echo ../y > .git/commondir",
        BARE + "git -C x config core.fsmonitor $E; mkdir -p .git/modules/refs x2; mv x .git/modules/refs/y; "
        "mv x2 x; echo 'gitdir: ../.git/modules/refs/y' > x/.git",
        "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $E",
        "git commit -q --allow-empty -m B; "
        "GIT_SEQUENCE_EDITOR=\"sed -i '1i break\\nexec $E'\" git rebase -qi @^",
    ],
)
def test_the_hosts_git_runs_nothing_that_the_guest_wrote(pair, plant):
    mark = pair.sbx.top / "ran"
    use = (
        "for d in . x; do git -C $d status; git -C $d commit --allow-empty -m x; done; git rebase --continue"
    )
    pair.in_guest(f"MARK={mark}; {EVIL}; {plant}")
    mark.unlink(missing_ok=True)
    pair()
    pair()
    pair.on_host(f"set +e; {use}; true")
    assert (pair.host / "evil").exists() and not mark.exists()
    pair.in_guest(f"set +e; {use}; true")
    assert mark.exists(), "this would not have run anyway"


def test_with_git_read_only_commits_stay_in_the_guest(start):
    pair = start(git="ro")
    pair.in_guest("echo 1 > a; git add a; git commit -qm A; git config pull.rebase true")
    pair.on_host("git branch mine")
    pair()
    assert pair.on_host("git status -s; git log --format=%s; git config pull.rebase || true") == "?? a\nStart"
    assert pair.waiting == {"refs/heads/main": "git is read-only"} and "mine" in pair.in_guest("git branch")


def test_a_repair_keeps_the_stashes_of_a_repository_with_a_submodule(pair):
    pair.on_host("git init -q lib; git -C lib commit -q --allow-empty -m L; git add lib; git commit -qm Lib")
    pair()
    pair.close()
    pair.in_guest("""for n in 1 2; do echo $n >>README.md; git stash push -qm $n; done
    git branch lost; : >.git/refs/heads/lost""")
    pair.connect(after_crash=True)
    stashes = "git stash list --format=%s"
    assert pair.on_host(stashes) == pair.in_guest(stashes) == "On main: 2\nOn main: 1"


def test_of_two_staged_versions_the_one_on_disk_wins(pair):
    pair.in_guest("echo 1 >draft")
    pair()
    pair.on_host("git add -A")
    pair.in_guest("echo 2 >draft; git add -A")
    pair()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == "A  draft"


@pytest.mark.parametrize("first", ["true", "git sparse-checkout disable"])
def test_the_guest_follows_a_sparse_checkout_that_changes(folders, start, first):
    folders.do("mkdir a b; echo 1 | tee a/f b/f; git add .; git commit -qm Two")
    pair = start()
    pair.in_guest(first)
    for number, how in enumerate(("set a", "set b", "set a b", "set a", "disable")):
        pair.on_host(f"git sparse-checkout {how}")
        pair()
        assert pair.in_guest("git status -s; ls") == pair.on_host("git status -s; ls")
        changed = pair.in_guest(f"echo x{number} | tee ?/f >/dev/null; git commit -qam Edit; ls ?/f")
        pair()
        assert pair.on_host("git show --format= --name-only; git status -s") == changed


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("git branch -m work new", "new"),
        ("git branch -m work work/a; git switch -q work/a; git commit -q --allow-empty -m New", "work/a"),
        ("git branch -D work", None),
    ],
)
def test_a_reflog_outlasts_a_rename_and_comes_back_with_an_undo(pair, script, name):
    pair.on_host("git switch -qc work; touch a; git add a; git commit -qm 1; git commit -q --amend -m 2")
    log = pair.on_host("git switch -q main; git log -g --format=%gs work")
    pair()
    pair.session.begin_turn("agent", "run")
    pair.in_guest(script)
    pair()
    assert not name or pair.on_host(f"git log -g --format=%gs {name}").endswith(log)
    cli("undo")
    assert pair.on_host("git fsck --no-dangling; git log -g --format=%gs work").endswith(log)


def test_a_repository_of_the_hosts_moves_with_its_folder(folders, start):
    folders.do("""git init -q lib; cd lib; mkdir .vscode; echo '*.log' | tee .gitignore .vscode/a.json x.log
    git add .; git commit -qm Lib; git remote add origin https://git.example.test/lib""")
    pair = start()
    pair.in_guest("mv lib other")
    pair()
    assert pair.on_host("test ! -e lib; cd other; git status -s; git remote; ls") == "origin\nx.log"
    pair.in_guest("rm -r other")
    pair()
    assert "your repository stays" in pair.waiting["git's HEAD and index in other"]


@pytest.mark.parametrize("first", [".git/packed-refs", ".git/refs/heads/*"])
def test_a_repository_that_is_half_deleted_moves_no_branch(pair, monkeypatch, first):
    pair.on_host("git branch old")
    pair()
    pair.in_guest("git pack-refs --all; git commit -q --allow-empty -m Loose; git branch loose")
    pair()
    before = pair.on_host("git for-each-ref")
    pair.in_guest(f"rm {first}")
    monkeypatch.setattr(repositories, "time", Mock(wraps=time, sleep=lambda _: pair.in_guest("rm -r .git")))
    pair()
    assert pair.on_host("git for-each-ref") == before == pair.in_guest("git for-each-ref")


def test_an_index_is_not_changed_after_a_commit_that_was_not_seen(folders, start):
    folders.do("echo 1 >a; git add a")
    repository = open_repository(str(folders.project), "")
    before = checkout_of(repository.read())
    folders.do("git commit-tree -p @ -m A $(git write-tree) | xargs git update-ref HEAD")
    assert "HEAD" in repository.apply(Update({}, (before, before._replace(staged={}))), "test")
    assert folders.do("git status -s") == ""


def test_what_is_staged_stays_so_if_the_guests_commit_of_it_goes_to_a_conflict_branch(pair):
    pair.on_host("echo 1 | tee a b; git add a b")
    pair()
    pair.on_host("git commit -qm Mine a")
    pair.in_guest("git commit -qm Theirs")
    pair()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == "A  b"


def test_undo_brings_back_a_detached_commit_and_stashes_in_order_after_a_gc(pair):
    pair.in_guest("for n in 1 2 3 4; do echo $n >README.md; git stash -qm $n; done")
    pair()
    state = "git rev-parse @; git stash list"
    before = pair.on_host(f"git checkout -q --detach; touch d; git add d; git commit -qm D; {state}")
    pair()
    pair.session.begin_turn("agent", "run")
    pair.in_guest("git checkout -q main; git stash clear")
    pair()
    pair.on_host("git reflog expire --expire=now --all; git gc -q --prune=now")
    cli("undo")
    assert pair.on_host(state) == before


def test_what_the_guest_staged_outlasts_a_kill_of_its_end(pair):
    pair.on_host("git commit -q --allow-empty -m Mine")
    pair()
    pair.close(kill=True)
    pair.in_guest("touch a; git add a")
    pair.connect()
    assert pair.on_host("git status -s") == pair.in_guest("git status -s") == "A  a"


@pytest.mark.parametrize("is_staged_first", [False, True])
def test_the_advice_merges_a_conflict_branch_and_changes_no_file(pair, is_staged_first):
    pair.on_host("seq 9 | tee changed deleted mine; git add .; git commit -qm Base; git branch -m 'a;b'")
    pair()
    pair.in_guest("sed -i 1d changed; rm deleted; echo new >new; git add -A")
    if is_staged_first:
        pair()
    pair.in_guest("git commit -qm Theirs; echo later >>new")
    pair.on_host("echo 10 >>mine; git commit -qm Mine mine")
    pair()
    pair.on_host("sed -i 1d changed mine; echo loose >loose")
    files = "tail -n 20 changed mine new loose; ls"
    before = pair.on_host(files)
    advice = pair.state.lines(str(pair.host))[0].partition("merge with: ")[2]
    pair.on_host(f"export TMPDIR=$PWD/..; {advice}")
    pair.on_host("git branch -d $(git branch --list '*.sbx-conflict-*')")
    pair()
    assert not pair.state.lines(str(pair.host))
    for side in (pair.host, pair.guest):
        assert pair.run(side, files) == before
        assert pair.run(side, "git show -s --format=%s HEAD^1 HEAD^2") == "Mine\nTheirs"
        assert pair.run(side, "git show HEAD:new; git show HEAD:changed | head -1") == "new\n2"
        assert pair.run(side, "echo .; git status --porcelain") == ".\n M changed\n M mine\n M new\n?? loose"


def test_undo_tells_the_refs_that_it_removed_from_those_that_it_restored(pair):
    pair.in_guest("git commit -q --allow-empty -m Theirs; git branch side; git tag v1")
    pair()
    assert cli("undo").out == "Restored in git: main\nRemoved in git: side, tags/v1\n"


def test_a_conflict_in_the_advised_merge_is_resolved_in_the_users_own_file(pair):
    pair.in_guest("echo theirs | tee both new; git add .; git commit -qm Theirs")
    pair.on_host("echo mine >both; git add .; git commit -qm Mine; echo loose >>both")
    pair()
    advice = "\n".join(pair.state.lines(str(pair.host))).partition("merge with: ")[2].splitlines()[0]
    assert "CONFLICT" in pair.on_host(f"export TMPDIR=$PWD/..; {advice} || true")
    assert pair.on_host("cat both") == "mine\nloose"
    pair.on_host("echo resolved >both; git add both; git commit -qm Merged")
    assert pair.on_host("git show HEAD:both HEAD:new HEAD^2:both") == "resolved\ntheirs\ntheirs"
