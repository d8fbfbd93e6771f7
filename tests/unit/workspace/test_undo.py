"""`sbx undo` and `sbx diff --run` from the journal. The tests play the sandbox by calling the writer."""

import contextlib
import errno
import io
import os
import shutil
import time
from unittest.mock import Mock

import pytest

from sbx.tree import git_values, versions
from sbx.tree.git_values import Checkout, Update
from sbx.tree.versions import Item
from sbx.tree.writing import Folder
from sbx.workspace import writer
from sbx.workspace.checkpoints import MAX_AGE
from sbx.workspace.journal import Journal, Recorder, Running, Turn
from sbx.workspace.undo import delta
from sbx.workspace.writer import open_repository, open_writer
from tests.support.inline import cli, stopped_sandbox
from tests.support.remote import without_linux
from tests.support.workspace import files_in

STATE = "git status --porcelain -b; git for-each-ref; git stash list; git fsck --no-dangling; find * | sort"
LIST = "".join(f"{number}\n" for number in range(1, 21))


class Agent:
    def __init__(self, bench, writer):
        self.bench, self.writer, self.move = bench, writer, writer.move_folder

    def put(self, path, text):
        data = text.encode()
        item = Item(path, versions.of("644", [data]), io.BytesIO(data), time.time_ns())
        self.writer.write(item, self.writer.folder.version(path))

    def mkdir(self, path):
        self.writer.write(Item(path, "folder:755"), "")

    def remove(self, *paths):
        for path in paths:
            self.writer.write(Item(path, ""), self.writer.folder.version(path))

    def refs(self, refs, head=None, staged=None, place=""):
        repository = open_repository(str(self.bench.project), place)
        state = repository.read()
        after = state.refs | refs | ({"HEAD": f"ref: refs/heads/{head}"} if head else {})
        checkout = (
            git_values.checkout_of(state),
            Checkout(after["HEAD"], git_values.commit_of(after), staged or {}),
        )
        update = Update({name: (state.refs.get(name, ""), new) for name, new in refs.items()}, checkout)
        assert not self.writer.update(repository, update, after.values())

    def commit(self, branch="main"):
        made = self.bench.host(
            "export GIT_INDEX_FILE=$PWD/../index; rm -f ../index; git add -A; "
            "git commit-tree -p HEAD -m Agent $(git write-tree)"
        )
        self.refs({f"refs/heads/{branch}": made}, branch)
        return made


@pytest.fixture
def shop(bench):
    @contextlib.contextmanager
    def turn(**about):
        about = {"cause": "run", "program": "claude", "sandbox": "shop", "sandbox_id": "1" * 12} | about
        with open_writer(str(bench.project), Turn(**about)) as writer:
            yield Agent(bench, writer)

    bench.host("git branch -M main; mkdir src; echo a >src/a; echo b >src/b; git add .; git commit -qm Src")
    bench.turn, bench.journal = turn, Journal(str(bench.project))
    bench.state = lambda: (files_in(bench.project), bench.host(STATE))
    bench.read = lambda path: (bench.project / path).read_text()
    return bench


def busy_turn(shop):
    with shop.turn() as agent:
        agent.put("list", "new\n")
        agent.put("src/a", "\0binary")
        agent.move("src", "lib")
        agent.put("lib/a", "\0again")
        agent.mkdir("src")
        agent.put("src/b", "b\n")
        agent.remove("README")
        agent.mkdir("README")
        agent.put("README/x", "x")
        agent.commit("feature")


@pytest.mark.parametrize("careful", [True, False])
def test_a_turn_is_taken_back_and_so_is_the_undo(shop, monkeypatch, careful):
    if not careful:
        monkeypatch.setattr(writer, "exchange", Mock(side_effect=OSError(errno.EINVAL, "as on NFS")))
    shop.host("echo staged >>list; git add list; echo more >>list")
    before = shop.state()
    busy_turn(shop)
    after = shop.state()
    assert "`sbx undo --turn 2` takes this back" in cli("undo").err
    assert shop.state() == before and "Nothing to undo" in cli("undo").err
    cli("undo", "--turn", 2)
    assert shop.state() == after
    cli("undo")
    assert shop.state() == before


@pytest.mark.parametrize("step", range(1, 16))
def test_an_interrupted_undo_is_finished_by_the_next(shop, monkeypatch, step):
    before = shop.state()
    busy_turn(shop)
    after, add, calls = shop.state(), Recorder.add, []

    def dying(self, *entry):
        add(self, *entry)
        calls.append(entry)
        if len(calls) == step:
            raise SystemExit

    with monkeypatch.context() as patched, contextlib.suppress(SystemExit):
        patched.setattr(Recorder, "add", dying)
        patched.setattr(Recorder, "cancel", lambda *_: None)
        cli("undo", status=None)
    cli("undo")
    assert shop.state() == before
    cli("undo", "--turn", 2)
    assert shop.state() == after


def test_turns_are_chosen_and_listed(shop):
    for prompt in range(1, 5):
        with shop.turn(cause="prompt", prompt=prompt) as agent:
            agent.put(f"file{prompt}", "x")
    with shop.turn() as agent:
        agent.put("gone", "x")
        agent.remove("gone")
    cli("undo", "--turn", 2)
    assert shop.host("echo file*") == "file1 file3 file4"
    assert "undone already" in cli("undo", "--turn", 2, status=2).err
    cli("undo")
    assert shop.host("echo file*") == "file1 file3"
    listed = {
        each["number"]: (each["files"], each["undone"]) for each in cli("undo", "--list", "--json").json
    }
    assert 5 not in listed and listed[2] == (["file2"], True) and listed[3] == (["file3"], False)
    assert "claude, prompt 4 (undone)" in cli("undo", "--list").out
    cli("undo", "--to", 3)
    assert shop.host("echo file*") == "file1 file2"
    assert "there is no turn 99" in cli("undo", "--to", 99, status=1).err


def test_the_users_edits_are_merged_or_kept(shop):
    with shop.turn() as agent:
        agent.put("list", LIST.replace("2\n", "two\n", 1))
        shop.host("sed -i s/^10/ten/ list")
        agent.put("list", shop.read("list").replace("15", "fifteen"))
        agent.put("README", "agent\n")
        agent.put("new", "agent\n")
        agent.remove("src/a")
    shop.host("sed -i s/^20/twenty/ list; echo mine | tee README new src/a other; chmod +x list")
    said = cli("undo")
    assert shop.read("list") == LIST.replace("10", "ten").replace("20", "twenty")
    assert shop.host("test -x list; cat README new src/a other | uniq") == "mine"
    assert shop.host("cat README.sbx-conflict-* src/a.sbx-conflict-*") == "shop\na"
    assert "Merged with later edits: list" in said.out and "README stays as it is" in said.err


def test_an_edit_saved_during_the_undo_survives(shop, monkeypatch):
    with shop.turn() as agent:
        agent.put("list", f"agent\n{LIST}")
    write = Folder.write

    def racing(self, item, expected):
        monkeypatch.setattr(Folder, "write", write)
        shop.host("echo mine >>list")
        write(self, item, expected)

    monkeypatch.setattr(Folder, "write", racing)
    cli("undo")
    assert shop.read("list") == f"{LIST}mine\n"


def test_later_moves_are_followed_and_paths_narrow(shop):
    with shop.turn() as agent:
        agent.put("src/a", "changed")
        agent.remove("src/b")
    with shop.turn() as agent:
        agent.move("src", "lib")
    cli("undo", "--turn", 1, "lib/a")
    assert shop.host("ls lib; cat lib/a") == "a\na"
    assert "nothing has changed in list" in cli("undo", "list", status=2).err
    cli("undo", "--turn", 1)
    assert shop.host("cat lib/*; test ! -e src") == "a\nb"


def test_a_folder_that_was_moved_over_a_deleted_one(shop):
    shop.host("mkdir other; echo o >other/a")
    before = shop.state()
    with shop.turn() as agent:
        agent.remove("src/a", "src/b", "src")
        agent.move("other", "src")
        agent.mkdir("top")
        agent.move("src", "top/src")
    after = shop.state()
    cli("undo")
    assert shop.state() == before
    cli("undo", "--to", 2)
    assert shop.state() == after


def test_entries_that_never_happened_do_no_harm(shop):
    before = shop.state()
    with shop.turn() as agent:
        agent.put("src/a", "changed")
        now = agent.writer.folder.version
        recorder = agent.writer._recorder
        recorder.add("file", "src/a", "", now("src/a"), f"644:{'0' * 32}")
        recorder.add("file", "list", "", now("list"), "")
        recorder.add("ref", "", "refs/heads/main", shop.host("git rev-parse main"), "1" * 40)
        recorder.add("move", "", "", "src", "lib")
    assert "stays" not in cli("undo").err and shop.state() == before


def test_a_branch_with_later_commits_stays(shop):
    with shop.turn() as agent:
        agent.put("list", "agent\n")
        agent.commit("feature")
    tip = shop.host("echo mine >mine; git add mine; git commit -qm Mine; git rev-parse HEAD")
    assert "later commits build on it" in cli("undo").err
    assert shop.host("git rev-parse HEAD; git status -sb") == f"{tip}\n## feature\n M list"
    assert shop.read("list") == LIST


def test_another_worktrees_branch_stays_and_a_merge_is_waited_for(shop):
    with shop.turn() as agent:
        agent.put("new", "x")
        agent.refs({"refs/heads/made": shop.host("git rev-parse HEAD")})
    shop.host("git worktree add -q ../other made; git rev-parse HEAD >.git/MERGE_HEAD")
    assert "a merge is under way" in cli("undo", status=1).err and shop.read("new") == "x"
    shop.host("rm .git/MERGE_HEAD")
    assert "another worktree" in cli("undo").err
    shop.host("git rev-parse made; test ! -e new")


def test_what_gc_dropped_comes_back(shop):
    shop.host("git switch -qc old; git commit -q --allow-empty -m Old; git switch -q main")
    shop.host("echo s >>list; git stash -q; echo staged >README; git add README")
    before = shop.state()
    with shop.turn() as agent:
        agent.refs({"refs/heads/old": ""})
        repository = open_repository(str(shop.project), "")
        [(commit, message)] = repository.read().stashes.items()
        agent.writer.drop_stash(repository, commit, message, repository.read().refs.values())
    shop.host("git reflog expire --expire=all --all; git gc -q --prune=all")
    cli("undo")
    assert shop.state() == before


def test_a_new_repository_goes_unless_it_holds_later_work(shop):
    with shop.turn() as agent:
        agent.mkdir("inner")
        agent.writer.make_repository("inner", {})
    cli("undo")
    shop.host("test ! -e inner")
    cli("undo", "--turn", 2)
    shop.host("git -C inner commit -q --allow-empty -m Mine")
    assert "it holds later work" in cli("undo").err
    assert shop.host("git -C inner log --format=%s") == "Mine"


def test_diff_shows_only_what_the_sandbox_did_since_the_run_began(shop):
    with shop.turn() as agent:
        agent.put("earlier", "x\n")
    shop.journal.note_run()
    with shop.turn() as agent:
        agent.put("list", f"{LIST}first\n")
        shop.host("sed -i 1s/.*/mine/ list")
        agent.put("Makefile", "all:\n")
    with shop.turn() as agent:
        agent.put("list", f"{shop.read('list')}second\n")
        agent.move("src", "lib")
        agent.refs({"refs/tags/v1": shop.host("git rev-parse HEAD")})
    shown = cli("diff", "--run").out
    for part in ("+first", "+second", "Makefile  runs on build", "moved    src to lib", ".git/refs/tags/v1"):
        assert part in shown
    assert "+mine" not in shown and "earlier" not in shown
    assert cli("diff", "--turn", 1, "--stat").out == "added    earlier\n"
    found = delta.changes_since(str(shop.project), "1" * 12, shop.journal.last_run())
    assert [(each.path, each.change) for each in found.files] == [("Makefile", "added"), ("list", "modified")]
    assert [each.name for each in found.refs] == ["refs/tags/v1"] and found.flags[0].path == "Makefile"
    assert not delta.changes_since(str(shop.project), "2" * 12, 0).files


def test_a_running_programs_turns_are_never_removed(shop):
    sandbox = stopped_sandbox()
    Running(sessions=["s1"]).store(sandbox)
    for number, session in enumerate(("s1", "s2", "s3"), 1):
        with shop.turn(sandbox_id=sandbox.id, session=session) as agent:
            agent.put("list", session)
        os.utime(shop.journal.path(number), (0, time.time() - MAX_AGE - 1))
    shop.journal.expire()
    os.utime(shop.journal.checkpoints.folder, (0, time.time() - MAX_AGE - 1))
    assert "checkpoints" in cli("df").out and "checkpoints" not in cli("prune").out
    assert shop.journal.numbers() == [1, 3]
    Running().store(sandbox)
    assert "checkpoints" in cli("prune").out and not shop.journal.numbers()


def test_a_moved_project_keeps_its_turns(shop):
    stopped_sandbox()
    with shop.turn() as agent:
        agent.remove("list")
    (old := shop.project).rename(shop.top / "moved")
    shop.move_to("moved")
    cli("relocate", "shop")
    old.mkdir()  # for the fixtures to return to
    cli("undo")
    assert shop.read("list") == LIST


def test_it_works_without_the_calls_of_linux(shop, folders):
    before = shop.state()
    busy_turn(shop)
    without_linux(folders)
    folders("undo")
    assert shop.state() == before


def test_the_plain_way_checks_the_version_too(shop):
    folder = writer.PlainFolder(str(shop.project), str(shop.top), "0" * 8)
    expected = folder.version("list")
    shop.host("echo mine >list")
    for item in (Item("list", ""), Item("list", versions.of("644", [b"x"]), io.BytesIO(b"x"))):
        with pytest.raises(versions.HeldError):
            folder.write(item, expected)
    folder.close()
    assert shop.host("git status -s; cat list") == " M list\nmine"


@pytest.mark.parametrize("commits", [True, False])
def test_the_turns_change_leaves_what_the_user_has_staged_since(shop, commits):
    shop.host("seq 20 >list; git commit -qam List --allow-empty")
    with shop.turn() as agent:
        agent.put("list", LIST + "agent\n")
        agent.put("new", "agent\n")
        agent.remove("src/a")
        if commits:
            agent.commit()
    shop.host("sed -i 1s/.*/mine/ list; git add -A")
    cli("undo")
    assert shop.host("git status -s; git show :list") == f"M  list\nmine\n{LIST[2:-1]}"


def test_undo_says_if_the_turns_change_may_still_be_staged(shop):
    with shop.turn() as agent:
        agent.put("src/a", "agent\n")
    shop.host("echo agent and mine >src/a; git add -A")
    assert "for src/a stays as it is: what you staged may still hold" in cli("undo").err


def test_an_empty_path_takes_nothing_back(shop):
    busy_turn(shop)
    assert "is empty" in cli("undo", "", status=2).err


def test_a_changed_files_own_name_is_no_glob(shop):
    with shop.turn() as agent:
        agent.put("src/[id].tsx", "1")
        agent.put("src/d.tsx", "1")
    cli("undo", "src/[id].tsx")
    assert shop.host("git status -s") == "?? src/d.tsx"


def test_a_turn_is_not_taken_back_in_a_fresh_clone_at_its_path(shop, monkeypatch):
    with shop.turn() as agent:
        agent.remove("src/a")
    shop.project.rename(old := shop.project.with_name("old"))
    shutil.copytree(old, shop.project)
    monkeypatch.chdir(shop.project)
    assert "changed another folder" in cli("undo", status=1).err and not (shop.project / "src/a").exists()


@pytest.mark.parametrize("first", [(), ("made",)])
def test_going_back_to_a_turn_never_brings_back_a_later_one(shop, first):
    for text in (LIST, LIST.replace("\n2\n", "\nBAD\n")):
        with shop.turn() as agent:
            agent.put("made", text)
    shop.host("sed -i s/^10$/MINE/ made")
    cli("undo", *first)
    assert "made stays as it is" in cli("undo", "--to", 1).err
    assert shop.read("made") == LIST.replace("10", "MINE")


@pytest.mark.parametrize("whole", [(), ("--to", 1)])
@pytest.mark.parametrize("earlier_edit", ["", "s/^10$/ten/"])
def test_a_file_that_was_taken_back_by_itself_gets_no_conflict_copy(shop, whole, earlier_edit):
    with shop.turn() as agent:
        agent.put("list", LIST.replace("\n2\n", "\nagent\n"))
        agent.put("README", "agent\n")
    shop.host(f"sed -i '{earlier_edit}' list")
    cli("undo", "list")
    shop.host("sed -i s/^2$/mine/ list; echo mine >README")
    mine = shop.read("list")
    assert "list stays as it is" in cli("undo", *whole).err and shop.read("list") == mine
    assert [path.stem for path in shop.project.glob("*.sbx-conflict-*")] == ["README"]


@pytest.mark.parametrize("then", [("--turn", 2), ("--turn", 2, "list")])
def test_a_file_whose_own_undo_was_taken_back_gets_its_conflict_copy(shop, then):
    with shop.turn() as agent:
        agent.put("list", "agent\n")
    cli("undo", "list")
    cli("undo", *then)
    shop.host("echo mine >list")
    cli("undo")
    assert shop.host("cat list.sbx-conflict-*") == LIST.strip()


def test_a_file_whose_own_undo_was_taken_back_halfway_gets_its_conflict_copy(shop):
    with shop.turn() as agent:
        agent.put("list", "agent\n")
    cli("undo", "list")
    with shop.turn(cause="undo", undoes=[2]) as killed:
        killed.put("list", "agent\n")
    shop.host("echo mine >list")
    cli("undo")
    assert shop.host("cat list.sbx-conflict-*") == LIST.strip()


def test_an_earlier_file_at_the_path_of_one_that_was_taken_back_gets_its_conflict_copy(shop):
    shop.host("mkdir -p old/lib; echo only >old/lib/a")
    with shop.turn() as agent:
        agent.remove("old/lib/a", "old/lib")
        agent.move("src", "old/lib")
        agent.move("old", "new")
        agent.put("new/lib/a", "agent\n")
    cli("undo", "new/lib/a")
    shop.host("mkdir old src")
    cli("undo")
    assert shop.host("cat new/lib/a new/lib/a.sbx-conflict-*") == "a\nonly"


def test_a_file_that_was_taken_back_in_one_turn_of_two_gets_its_conflict_copy(shop):
    for text in ("first\n", "second\n"):
        with shop.turn() as agent:
            agent.put("list", text)
    cli("undo", "list")
    shop.host("echo mine >list")
    cli("undo", "--to", 1)
    assert shop.host("cat list list.sbx-conflict-*") == f"mine\n{LIST}".strip()


def test_undo_says_so_if_it_changes_a_file_and_leaves_some_of_the_turn(shop):
    with shop.turn() as agent:
        agent.put("plan", "agent\n")
        shop.host("echo mine >>plan")
        agent.remove("plan")
    assert "plan is taken back only in part" in cli("undo").err and shop.read("plan") == "agent\nmine\n"


def test_going_back_to_a_turn_takes_back_a_commit_that_an_earlier_undo_left(shop):
    before = shop.state()
    for name in "xyz":
        with shop.turn() as agent:
            agent.put(name, name)
            agent.commit()
    cli("undo", "--turn", 2)
    cli("undo", "--to", 1)
    assert shop.state()[0] == before[0] and shop.host("git status -s; git log -1 --format=%s") == "Src"
