"""Work that git's usual commands overlook, the host's own edits, chosen paths, and unfinished clones."""

import os

import pytest

from sbx.vm.records import Machine
from sbx.workspace import clone
from sbx.workspace.record import Workspace
from tests.support.inline import cli


@pytest.mark.parametrize(
    ("work", "where"),
    [
        ("git update-index --skip-worktree README; echo work >README", "sbx/shop:README"),
        ("git update-index --assume-unchanged README; echo work >README", "sbx/shop:README"),
        ("echo work >README; git add README; echo shop >README", "sbx/shop+staged-changes:README"),
        ("echo work >new; git add new; rm new", "sbx/shop+staged-changes:new"),
        ("git notes add -m work", "sbx/shop+notes-commits:$(git rev-parse HEAD)"),
        (
            "echo work >a; git add a; git commit -qm A; git update-ref refs/wip/a @; git reset -q --hard @^",
            "sbx/shop+wip-a:a",
        ),
    ],
)
def test_it_counts_as_unsaved_until_it_is_pulled(bench, work, where):
    bench.create()
    bench.guest(work)
    assert "not pulled" in bench.unsaved()
    cli("pull")
    assert bench.host(f"git show {where}") == "work"
    assert bench.unsaved() is None


def test_what_the_host_had_staged_and_what_a_sparse_checkout_lacks_are_no_work(bench):
    bench.host("mkdir a b; touch a/f b/f; git add .; git commit -qm More")
    bench.host("echo one >README; git add README; echo two >README")
    bench.create()
    bench.guest("git sparse-checkout set a; test ! -e b/f")
    assert bench.unsaved() is None


def test_the_hosts_uncommitted_edits_stay_out_of_a_pull(bench):
    bench.host("echo mine >>README; echo mine >untracked")
    bench.create()
    bench.guest("echo theirs >new")
    cli("pull")
    assert bench.host("git diff --name-only HEAD sbx/shop") == "new"
    assert bench.host("git merge -q sbx/shop; git status --porcelain") == " M README\n?? untracked"
    assert bench.unsaved() is None


def test_only_the_guests_lines_of_a_file_that_both_edited_are_pulled(bench):
    bench.host("sed -i 1d list")
    bench.create()
    bench.guest("echo 21 >>list")
    cli("pull")
    assert bench.host("git show sbx/shop:list").split() == [str(number) for number in range(1, 22)]


def test_diff_and_pull_say_when_the_guest_committed_the_hosts_edits(bench):
    bench.host("echo mine >>README")
    bench.create()
    bench.guest("echo theirs >new; git add .; git commit -qm All")
    for command in ("diff", "pull"):
        assert "include your own uncommitted edits to README" in cli(command).err
    bench.host("git commit -qam Mine")
    assert "your own" not in cli("pull").err


def test_apply_asks_before_a_rollback_undoes_what_it_applied(bench):
    sandbox = bench.create()
    bench.guest("echo a >a; echo more >>README")
    assert cli("pull", "--apply").out.endswith("\n  README, a\n")
    bench.guest("rm a; git checkout -q README")
    Machine(rollbacks=1).store(sandbox)
    assert "Undo what you applied earlier in README, a?" in cli("pull", "--apply", status=1).err
    assert bench.host("cat a README") == "a\nshop\nmore"
    cli("pull", "--apply", "--yes")
    assert bench.host("git status --porcelain") == ""


def test_an_answer_covers_only_the_files_that_were_named(bench, monkeypatch):
    sandbox, questions = bench.create(), []
    bench.guest("echo a >a; echo b >b")
    cli("pull", "--apply")
    bench.guest("rm a")
    Machine(rollbacks=1).store(sandbox)

    def agrees(question):
        questions.append(question.rpartition(" in ")[2])
        bench.guest("rm -f b")
        return len(questions) == 1

    monkeypatch.setattr("sbx.cli.output.can_prompt", lambda: True)
    monkeypatch.setattr("sbx.cli.output.agrees", agrees)
    cli("pull", "--apply", status=1)
    assert (questions, bench.host("cat a b")) == (["a?", "a, b?"], "a\nb")


def test_without_a_rollback_the_guest_may_take_its_own_work_back(bench):
    bench.create()
    bench.guest("echo a >a")
    cli("pull", "--apply")
    bench.guest("rm a")
    cli("pull", "--apply")
    assert bench.host("git status --porcelain") == ""


def test_diff_and_pull_take_paths(bench):
    bench.host("mkdir src")
    bench.create()
    bench.guest(
        "mkdir src; echo a >src/a.py; echo b >src/b.txt; git add .; git commit -qm A; echo c >Makefile"
    )
    shown = cli("diff", "shop", "--", "src").out
    assert "+a" in shown and "+b" in shown and "Makefile" not in shown
    assert "changed nothing in lib" in cli("pull", "--", "lib", status=2).err
    assert "outside the project" in cli("diff", "--", "../other", status=2).err
    bench.move_to("shop/src")
    cli("pull", "--apply", "--", "*.py")
    bench.move_to("shop")
    assert bench.host("git diff --name-only HEAD sbx/shop+paths; git ls-files -o").split() == ["src/a.py"] * 2
    assert bench.unsaved()
    cli("pull", "--apply", "--", "Makefile")
    assert bench.host("git ls-files -o").split() == ["Makefile", "src/a.py"]
    cli("pull", "--apply")
    assert bench.host("git ls-files -o").split() == ["Makefile", "src/a.py", "src/b.txt"]


@pytest.mark.parametrize("pristine", [True, False])
def test_an_unfinished_clone_is_made_again_and_what_may_be_work_is_kept(bench, pristine):
    sandbox = bench.create()
    bench.guest("touch .git/index.lock; rm list; echo work >README")
    with Workspace.editing(sandbox) as record:
        record.branch, record.pristine = None, pristine
    assert "is unfinished" in cli("ls").err
    assert (bench.unsaved() is None) == pristine
    clone.finish(sandbox)
    assert bench.guest("git status --porcelain") == ""
    assert bench.guest("cat ~/unfinished-clone-*/README || true") == ("" if pristine else "work")
    assert (bench.unsaved() is None) == pristine


def test_a_moved_project_takes_its_sandbox_along(bench):
    bench.create()
    bench.guest("echo work >new")
    bench.host("git clone -q . ../copy; git init -q ../other")
    bench.move_to("copy")
    assert "is still there" in cli("relocate", "shop", status=1).err
    bench.host("mv ../shop ../moved")
    assert "sbx relocate shop" in cli("ls").err
    bench.move_to("other")
    assert "is not the repository" in cli("relocate", "shop", status=1).err
    bench.move_to("moved")
    assert cli("relocate", "shop").err == f'The project of "shop" is now {os.getcwd()}.\n'
    bench.host("mkdir ../shop")  # for the fixtures to return to
    cli("pull")
    assert bench.host("git show sbx/shop:new") == "work"
