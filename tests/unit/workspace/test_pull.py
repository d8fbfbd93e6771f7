import json
import re
import shutil

import pytest

from sbx.sandbox import store
from sbx.workspace import checkpoints
from sbx.workspace.record import Workspace
from tests.support.inline import cli
from tests.support.workspace import files_in

UNTOUCHED = "git rev-parse HEAD; sha1sum .git/index; git --no-optional-locks status --porcelain"


def test_pull_brings_commits_and_uncommitted_work_to_a_branch_only(bench):
    bench.create()
    commit = bench.guest("echo a >a; git add a; git commit -qm A; echo b >b; rm list; git rev-parse HEAD")
    assert bench.unsaved() == "1 commit, 2 uncommitted files (not pulled)"
    before = bench.host(UNTOUCHED)
    assert cli("pull").out == "sbx/shop: 1 commit, and 2 uncommitted files in a last commit\n"
    assert bench.host(UNTOUCHED) == before
    listed = bench.host("git fsck --strict; git rev-parse sbx/shop^; git ls-tree --name-only sbx/shop")
    assert listed.split() == [commit, "README", "a", "b"]
    assert bench.guest("git status --porcelain") == " D list\n?? b"
    assert bench.unsaved() is None
    tip = bench.host("git rev-parse sbx/shop")
    cli("pull")
    assert bench.host("git rev-parse sbx/shop") == tip
    bench.guest("echo c >b")
    assert bench.unsaved() == "2 uncommitted files (not pulled)"
    assert tip[:10] in cli("pull").err
    assert bench.host("git rev-parse sbx/shop@{1}; git show sbx/shop:b") == f"{tip}\nc"


@pytest.mark.parametrize("applied_before", [False, True])
@pytest.mark.parametrize("tidy", ["git checkout -q -- .; git clean -qfd", "git stash -qu"])
def test_apply_keeps_the_users_edits_that_the_guest_has_tidied_away(bench, tidy, applied_before):
    bench.host("seq 9 | tee both gone; git add .; git commit -qm Base")
    bench.host("echo mine | tee -a README both >notes; rm gone")
    bench.create()
    if applied_before:
        bench.guest("echo first >first")
        cli("pull", "--apply")
    bench.guest(f"{tidy}; sed -i 1d both; echo new >new; git add .; git commit -qm Theirs")
    assert "dropped your uncommitted edits to README, both, gone" in cli("pull", "--apply").err
    assert bench.host(
        "tail -qn 1 README both notes; head -1 both; cat new; ls gone || echo deleted"
    ).split() == [*("mine", "mine", "mine", "2", "new", "deleted")]
    assert "mine" not in bench.host("git show sbx/shop:both sbx/shop:README")


@pytest.mark.parametrize("how", ["rebase", "rebase --apply", "merge"])
def test_a_stopped_rebase_or_merge_is_not_applied_and_its_autostash_is_pulled(bench, how):
    bench.create()
    bench.guest(
        f"""git checkout -qb side; echo side >>list; git commit -qam Side; git checkout -q -
        echo own >>list; git commit -qam Own; echo precious >README
        git {how} --autostash side >/dev/null 2>&1 || true"""
    )
    before = files_in(bench.project)
    assert "in the middle of a merge" in cli("diff").err
    assert "no file was changed" in cli("pull", "--apply", status=1).err
    assert files_in(bench.project) == before
    assert bench.host("git show $(git branch --list '*+autostash-*'):README") == "precious"


def test_other_branches_stashes_and_repositories_are_not_forgotten(bench):
    bench.create()
    bench.guest(
        """git checkout -qb feature/x; git commit -q --allow-empty -m Side; git checkout -q -
        echo stashed >README; git stash -q; git worktree add -q ../beside; touch ../beside/new
        git worktree add -q ../clean; git init -q inner; touch inner/file"""
    )
    assert re.fullmatch(r"3 commits, the work in \S+/inner, the work in \S+/beside .*", bench.unsaved())
    assert "beside is a repository or worktree" in cli("pull").err
    assert bench.host("git log -1 --format=%s sbx/shop+feature-x") == "Side"
    assert bench.host("git show $(git branch --list '*+stash-*'):README") == "stashed"
    bench.guest("rm -rf inner ../beside")
    assert bench.unsaved() is None


@pytest.mark.parametrize(
    "claim", ["git checkout -q sbx/shop", "git branch -f sbx/shop $(git commit-tree -m M HEAD:)"]
)
def test_a_branch_that_the_user_took_over_is_not_moved(bench, claim):
    bench.create()
    bench.guest("git commit -q --allow-empty -m One")
    cli("pull")
    theirs = bench.host(f"{claim}; git rev-parse sbx/shop")
    commit = bench.guest("git commit -q --allow-empty -m Two; git rev-parse HEAD")
    assert cli("pull").out.startswith("sbx/shop.2: ")
    assert bench.host("git rev-parse sbx/shop sbx/shop.2").split() == [theirs, commit]


def test_apply_merges_with_the_users_edits_again_and_again(bench):
    bench.host("echo carried >>README; mkdir d; touch d/f; chmod 600 list")
    bench.create()
    bench.guest(
        "echo 21 >>list; rm -r d README; echo file >d; mkdir README; ln -s ../list README/l; chmod +x d"
    )
    bench.host("sed -i 1d list")
    cli("pull", "--apply")
    merged = "".join(f"{number}\n" for number in range(2, 22)).encode()
    assert files_in(bench.project) == {"list": merged, "d": b"file\n", "README/l": "../list"}
    assert bench.host("stat -c %a list; test -x d; git diff --cached") == "600"
    bench.guest("sed -i s/21/22/ list; rm README/l")
    bench.host("echo mine >d")
    cli("pull", "--apply")
    assert files_in(bench.project) == {"list": merged.replace(b"21", b"22"), "d": b"mine\n"}


@pytest.mark.parametrize(
    ("host", "guest"),
    [
        ("echo host >README", "echo guest >README"),
        ("echo host >README", "rm README"),
        ("mkdir .git/info; echo .env >.git/info/exclude; echo secret >.env", "echo other >.env"),
        ("mkdir ../outside; ln -s ../outside out", "mkdir out; echo x >out/file"),
        ("mkdir new; touch new/mine", "echo x >new"),
    ],
    ids=["both-edit", "edit-and-delete", "ignored-file", "link-in-the-way", "folder-in-the-way"],
)
def test_a_conflict_loses_nothing(bench, host, guest):
    bench.create()
    bench.guest(f"echo 21 >>list; {guest}")
    bench.host(host)
    before = files_in(bench.project)
    assert "git merge sbx/shop" in cli("pull", "--apply", status=1).err
    assert files_in(bench.project) == before
    assert not list(bench.top.glob("outside/*"))
    assert bench.host("git show sbx/shop:list | tail -1") == "21"


def test_work_comes_back_after_the_host_rewrote_and_pruned_its_history(bench):
    bench.host("echo carried >>README")
    bench.create()
    bench.host("git commit -qa --amend -m Other; git reflog expire --expire=now --all; git gc -q --prune=now")
    commit = bench.guest("git commit -qam Work; git rev-parse HEAD")
    cli("pull")
    assert bench.host("git fsck --no-dangling; git rev-parse sbx/shop") == commit


def test_objects_are_checked_before_any_reaches_the_repository(bench):
    bench.create()
    bench.guest(
        r"""tree=$(printf '040000 tree %s\t.GIT\n' $(git rev-parse HEAD:) | git mktree)
        git branch bad $(git commit-tree -m Bad $tree)"""
    )
    before = bench.host("find .git -type f")
    assert "objects that git refuses" in cli("pull", status=1).err
    assert bench.host("find .git -type f") == before
    assert "cannot be checked" in bench.unsaved()


@pytest.mark.parametrize(
    "forge",
    [
        lambda honest: honest[:-30],
        lambda honest: b"",
        lambda honest: b"head --output=/tmp/x\n" + honest,
        lambda honest: b"other " + b"1" * 40 + b" ghost\n" + honest,
        lambda honest: re.sub(rb"files \w+\n", b"", honest),
    ],
)
def test_a_forged_answer_is_an_error(bench, forge):
    bench.create()
    bench.forge = lambda script, honest: forge(honest)
    assert "error: the sandbox sent" in cli("pull", status=1).err


def test_the_size_of_a_pull_is_bounded(bench, folders):
    folders.configure('[files]\nmax_transfer = "100K"')
    bench.create()
    bench.guest("head -c 200000 /dev/urandom >big")
    assert "max_transfer" in cli("pull", status=1).err
    bench.guest("head -c 200000 /dev/zero >big")
    assert "max_transfer" in cli("pull", "--apply", status=1).err
    assert not (bench.project / "big").exists()


def test_sign_makes_signed_copies_with_the_users_settings_and_builds_on_them(bench):
    bench.host("""ssh-keygen -qt ed25519 -N '' -f ../key; echo user@example.test $(cat ../key.pub) >../allowed
    git config gpg.format ssh; git config gpg.ssh.allowedSignersFile $PWD/../allowed""")
    bench.create()
    bench.guest("echo a >a; git add a; git commit -qm A")
    assert "pulled, unsigned" in cli("pull", "--sign", status=1).err
    bench.host("git config user.signingKey $PWD/../key")
    cli("pull", "--sign")
    first = bench.host("git rev-parse sbx/shop+signed")
    bench.guest("git commit -q --allow-empty -m B")
    cli("pull", "--sign")
    listed = bench.host("git diff sbx/shop sbx/shop+signed; git log --format='%s %G? %ce' sbx/shop+signed")
    assert listed.splitlines() == [
        "B G user@example.test",
        "A G user@example.test",
        "Start N user@example.test",
    ]
    assert bench.host("git rev-parse sbx/shop+signed^") == first and bench.unsaved() is None


def test_what_was_applied_can_be_undone(bench):
    bench.host("mkdir old; echo x >old/x; git add .; git commit -qm Old")
    bench.create()
    before = bench.host("find * | sort; cat list")
    bench.guest(
        "echo 21 >>list; rm -r README old; mkdir -p README/deep; echo x >README/deep/x; echo file >old"
    )
    cli("pull", "--apply")
    assert bench.host("cat old README/deep/x") == "file\nx"
    assert cli("undo", "--list", "--json").json[0]["before"] == "pull"
    cli("undo")
    assert bench.host("find * | sort; cat list") == before


def test_an_ignored_file_that_a_merge_would_overwrite_is_named(bench):
    bench.create()
    bench.guest("echo other >.env; echo new >new; git add -f .env new; git commit -qm Env")
    assert "git ignores here" not in cli("pull").err
    bench.host("echo secret >.env")
    assert "move .env out of the project" in cli("pull", "--apply", status=1).err
    bench.host("mkdir -p .git/info; echo .env >.git/info/exclude")
    assert "has .env, which git ignores here" in cli("pull").err
    assert "move .env out of the project" in cli("pull", "--apply", status=1).err


def applied_twice(bench):
    """Turn 1 and turn 2 each change two files."""
    bench.create()
    for word in ("one", "two"):
        bench.guest(f"echo {word} >a; sed -i 1s/.*/{word}/ list")
        cli("pull", "--apply")


@pytest.mark.parametrize(
    ("undos", "later"),
    [
        ([""], ":"),
        (["a", ""], "sed -i 10d list"),
        (["--to 1"], ":"),
        (["", "--turn 3"], "echo three >a; sed -i 1s/.*/three/ list"),
    ],
)
def test_what_was_undone_is_applied_again(bench, undos, later):
    applied_twice(bench)
    bench.host("echo mine >>list")
    for words in undos:
        cli("undo", *words.split())
    expected = bench.guest(f"{later}; cat a list")
    cli("pull", "--apply")
    assert bench.host("cat a list") == f"{expected}\nmine"


def test_an_undone_turn_comes_back_beside_a_later_one_and_a_change_by_hand_stays(bench):
    applied_twice(bench)
    bench.guest("sed -i 10s/.*/ten/ list; echo debug >>list")
    cli("pull", "--apply")
    bench.host("sed -i /debug/d list")
    cli("undo", "--turn", "2")
    cli("pull", "--apply", "--", "a")
    assert bench.host("cat a; head -1 list") == "two\none"
    cli("pull", "--apply")
    assert bench.host("cat list") == bench.guest("grep -v debug list")


def test_an_undo_counts_after_the_journal_is_gone(bench):
    applied_twice(bench)
    cli("undo")
    shutil.rmtree(checkpoints.top())
    cli("pull", "--apply")
    assert bench.host("cat a") == "two"


def test_an_undo_is_not_passed_over_with_the_record_of_an_earlier_release(bench):
    bench.create()
    for line in (1, 10):
        bench.guest(f"sed -i {line}s/.*/new/ list")
        cli("pull", "--apply")
    file = Workspace.file(store.require(None))
    stored = json.loads(file.read_text())
    stored["repositories"][0].pop("turns", None)
    cli("undo")
    file.write_text(json.dumps(stored))
    cli("pull", "--apply")
    assert bench.host("cat list") == bench.guest("cat list")
