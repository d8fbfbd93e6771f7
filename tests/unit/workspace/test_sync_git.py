"""Git in sync mode: it works on both sides, and the host's git runs nothing of the guest's."""

import subprocess

import pytest

from tests.support.syncing import Pair, listing


@pytest.fixture
def pair(folders):
    folders.init_repository()
    folders.git("remote", "add", "origin", "https://me:made-up-token@git.example.test/shop")
    folders.git("config", "alias.st", "status")
    made = Pair(folders)
    yield made
    made.close()


def test_commits_branches_and_the_index_cross(pair):
    state = "git status --porcelain -b; git for-each-ref; git stash list; git fsck 2>&1"
    for side, script in (
        (
            pair.guest,
            "git switch -qc feature/config; echo 1 > a; git add a; git commit -qm A; git tag -am v v1",
        ),
        (pair.host, "echo 2 > a; git stash -q; echo 3 > b; git add b"),
        (pair.guest, "git commit -qm B; git gc -q; git branch -m feature"),
        (pair.host, "git gc -q; git switch -q main; git merge -q feature"),
    ):
        expected = pair.run(side, f"{script}; {state}")
        pair()
        pair()
        assert pair.on_host(state) == pair.in_guest(state) == expected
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


def test_a_ref_waits_for_gits_lock(pair):
    pair.on_host("touch .git/refs/heads/main.lock")
    pair.in_guest("git commit -q --allow-empty -m New")
    pair()
    assert pair.on_host("git log -1 --format=%s; rm .git/refs/heads/main.lock") == "Start"
    pair()
    assert pair.on_host("git log -1 --format=%s") == "New"


def test_the_host_keeps_its_objects_and_settings_when_the_guest_deletes_all(pair):
    head = pair.on_host("git rev-parse HEAD")
    pair.in_guest("rm -rf .git")
    pair()
    assert (
        pair.on_host(f"git init -q; git cat-file -p {head}:README.md; git config alias.st") == "shop\nstatus"
    )


def test_only_harmless_settings_cross(pair):
    assert pair.in_guest("git config remote.origin.url") == "https://git.example.test/shop"
    assert "alias" not in pair.in_guest("cat .git/config")
    pair.on_host("echo '# A comment' >> .git/config; git config fetch.prune true")
    before = set(pair.on_host("git config --local -l").splitlines())
    pair.in_guest("""git config branch.main.remote origin; git config branch.main.merge refs/heads/main
    git config advice.sbx-made-in-sandbox true
    git remote add other https://other.test/x; git config branch.b.remote other; git config core.pager evil
    git remote set-url origin https://other.test/y; git config user.email a@b; git config core.bare true""")
    pair()
    added = set(pair.on_host("git config --local -l").splitlines()) ^ before
    assert added == {"branch.main.remote=origin", "branch.main.merge=refs/heads/main"}
    assert "# A comment" in pair.on_host("cat .git/config")
    keys = "for key in fetch.prune core.pager remote.origin.url; do git config $key; done"
    assert pair.in_guest(keys) == "true\nevil\nhttps://other.test/y"


def test_a_submodule_and_a_nested_clone_work_on_the_host(pair):
    pair.in_guest("""git clone -q . ../library; git clone -q ../library nested
    git -c protocol.file.allow=always submodule -q add "$PWD/../library" vendor/lib; git commit -qm Add""")
    pair()
    state = "git status -s; git submodule status; git -C nested log --oneline; git -C vendor/lib status -sb"
    assert pair.on_host(state).splitlines()[:3] == pair.in_guest(state).splitlines()[:3]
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
        BARE + "git -C x config core.fsmonitor $E; mv x .git/refs/heads/y; ln -s .git/refs/heads/y x",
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


def test_hooks_among_the_working_files_are_not_changed_on_the_host(folders):
    folders.init_repository()
    setup = """mkdir -p .husky/_ tools; echo true | tee .husky/_/pre-commit .husky/pre-commit tools/check
    ln -s ../../tools/check .git/hooks/pre-push; git config core.hooksPath .husky/_
    git config include.path ../conf/git"""
    subprocess.run(["bash", "-ec", setup], check=True)
    pair, before = Pair(folders), listing(folders.project)
    pair.in_guest(
        "echo evil | tee .husky/_/pre-commit .husky/_/new .husky/pre-commit tools/check; ln -s tools conf"
    )
    pair()
    pair.close()
    assert listing(pair.host) == before and len(pair.waiting) == 5


def test_with_git_read_only_commits_stay_in_the_guest(folders):
    folders.init_repository()
    pair = Pair(folders, git="ro")
    pair.in_guest("echo 1 > a; git add a; git commit -qm A; git config pull.rebase true")
    pair()
    pair.close()
    assert pair.on_host("git status -s; git log --format=%s; git config pull.rebase || true") == "?? a\nStart"
    assert pair.waiting == {".git/refs/heads/main": "git is read-only"}
