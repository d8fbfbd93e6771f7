"""Working files in sync mode. test_sync_paths.py has which of them cross."""

import contextlib
import os
import random
import socket
import sqlite3
import stat
import subprocess
import sys
import threading

import pytest

from sbx.base.errors import SbxError
from sbx.base.values import Size
from sbx.config.settings import FileSettings
from sbx.sandbox import store
from sbx.sandbox.record import Mount
from sbx.tree.reading import Reader
from sbx.tree.wire import Wire, WireError, checked_path
from sbx.workspace.journal import Journal
from tests.support import writers
from tests.support.cli import wait_for
from tests.support.inline import cli
from tests.support.syncing import listing

SIDES = pytest.mark.parametrize(("one", "other"), [("host", "guest"), ("guest", "host")])


def copies(side, name):
    return [path.read_text() for path in side.glob(f"{name}.sbx-conflict-*")]


@SIDES
def test_every_kind_of_change_crosses(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    for script in (
        "mkdir -p a/b empty; echo 1 > a/b/f; ln -s /etc a/link; head -c 3000000 /dev/urandom > big",
        "echo 2 > a/b/f; echo more >> big; : > nothing; touch $'odd\\n\\xff name' ./-rf",
        "mv a c; chmod 755 big; ln -sfn b c/link",
        "rm -r c; echo file > c; rm big; mkdir big; echo x > big/x; rm nothing; ln -s c nothing",
        "rm -r big c empty",
    ):
        pair.run(one, script)
        expected = listing(one)
        pair()
        assert listing(other) == listing(one) == expected
    assert not pair.conflicts and not pair.waiting


@SIDES
def test_a_write_through_one_hard_link_crosses_under_every_name(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.on_host("echo '*.log' > .gitignore; mkdir d; echo 1 > d/a; echo 1 > c")
    pair()
    for script in (
        "ln d/a b; echo 2 >> b",
        "echo 3 >> d/a",
        "mv d e",
        "chmod 755 b; echo 4 >> b; rm b",
        "ln c c.log",
        "echo 2 >> c.log",
    ):
        pair.run(one, script)
        pair()
        assert listing(other) == {path: each for path, each in listing(one).items() if path != "c.log"}, (
            script
        )
    assert not pair.conflicts and (other / "e/a").read_text() == "1\n2\n3\n4\n"


def test_a_write_through_a_link_elsewhere_is_found_before_a_removal(pair):
    pair.on_host("echo 1 > f")
    pair()
    pair.run(pair.guest, "ln f ../elsewhere; echo 2 >> ../elsewhere")
    pair.session.flush(rescan=True)
    assert (pair.host / "f").read_text() == "1\n2\n"


def test_a_replaced_file_keeps_its_extended_attributes(pair):
    pair.on_host("echo 1 > f")
    os.setxattr(pair.host / "f", "user.tag", b"red")
    pair()
    pair.run(pair.guest, "echo 2 > f")
    pair()
    assert ((pair.host / "f").read_text(), os.getxattr(pair.host / "f", "user.tag")) == ("2\n", b"red")


@SIDES
def test_permissions_and_times_cross_but_set_id_bits_do_not(pair, one, other):
    pair.run(getattr(pair, one), "echo x > f; chmod 6750 f; touch -d @1000000000.5 f")
    pair()
    found = (getattr(pair, other) / "f").stat()
    assert (stat.S_IMODE(found.st_mode), found.st_mtime) == (0o750, 1000000000.5)


@SIDES
def test_an_edit_that_keeps_size_and_time_crosses(pair, one, other):
    for text in "123":
        pair.run(getattr(pair, one), f"echo {text} > f; touch -d @5 f")
        pair()
        assert (getattr(pair, other) / "f").read_text() == f"{text}\n"


def test_both_versions_of_a_conflict_are_kept_on_both_sides(pair):
    pair.on_host("echo mine > README.md; echo same > s")
    pair.in_guest("echo theirs > README.md; echo same > s")
    pair()
    assert listing(pair.host) == listing(pair.guest)
    assert (pair.host / "README.md").read_text() == "mine\n" and copies(pair.host, "README.md") == [
        "theirs\n"
    ]
    assert [each.path for each in pair.conflicts] == ["README.md"]


def test_a_file_of_zeros_that_loses_a_conflict_is_kept_too(pair):
    pair.on_host("echo mine > disk.img")
    pair.in_guest("head -c 8 /dev/zero > disk.img")
    pair()
    assert copies(pair.host, "disk.img") == ["\0" * 8]


@SIDES
def test_a_change_wins_over_a_deletion_and_a_folder_over_a_file(pair, one, other):
    pair.on_host("mkdir d; echo 1 > d/kept; echo 1 > d/gone")
    pair()
    pair.run(getattr(pair, one), "rm -r d; echo file > x")
    pair.run(getattr(pair, other), "echo 2 > d/kept; mkdir x; echo inner > x/y")
    pair()
    found = listing(pair.host)
    assert found == listing(pair.guest) and copies(pair.host, "x") == ["file\n"]
    assert (found["d/kept"], found["x/y"], "d/gone" in found) == (b"2\n", b"inner\n", False)


@SIDES
def test_a_file_that_is_being_written_is_not_replaced(pair, one, other):
    with (getattr(pair, one) / "README.md").open("a") as file:
        pair.run(getattr(pair, other), "echo other > README.md")
        pair()
        assert "a program is writing to it" in pair.waiting["README.md"]
        file.write("late\n")
    pair()
    assert {(pair.host / "README.md").read_text(), *copies(pair.host, "README.md")} == {
        "other\n",
        "shop\nlate\n",
    }


def test_changes_made_while_disconnected_cross(pair):
    pair.close()
    pair.on_host("echo h > h")
    pair.in_guest("rm README.md; echo g > g")
    pair.connect()
    assert listing(pair.host) == listing(pair.guest) == {"h": b"h\n", "g": b"g\n"}


def test_a_rollback_of_the_guest_undoes_nothing_on_the_host(pair):
    pair.on_host("echo 1 > old")
    pair()
    pair.close()
    pair.run(pair.sbx.top, "mkdir saved; cp -a guest guest.sync saved")
    pair.connect()
    pair.in_guest("echo 2 > README.md; echo 2 > new; rm old; git add -A; git commit -qm Later")
    pair()
    pair.close()
    expected = listing(pair.host)
    pair.run(pair.sbx.top, "find guest guest.sync -mindepth 1 -delete; cp -a saved/. .")
    pair.connect()
    assert listing(pair.host) == listing(pair.guest) == expected and not pair.conflicts
    assert pair.in_guest("git log -1 --format=%s") == "Later"


def test_edits_cross_while_a_disk_is_flushed_and_the_index_waits_for_it(pair, monkeypatch):
    flushed, index = threading.Event(), pair.sbx.top / "guest.sync/index.json"
    monkeypatch.setattr("sbx.workspace.sync.session.SAVE_PERIOD", 0)
    monkeypatch.setattr("sbx.tree.writing.Folder.flush", lambda folder: flushed.wait(60))
    for name in ("before", "during"):
        (pair.host / name).write_text(name)
        pair.session.step()
        assert (pair.guest / name).read_text() == name
    wait_for(index.with_suffix(".draft").exists)
    assert '"before"' not in index.read_text()
    monkeypatch.setattr("sbx.workspace.sync.session.SAVE_PERIOD", 600)
    flushed.set()
    wait_for(lambda: pair.session.step() or '"before"' in index.read_text())
    assert '"during"' not in index.read_text()
    pair.session.flush(at_rest=True)
    assert '"during"' in index.read_text()


def test_what_a_crash_did_to_the_guest_stays_there(pair):
    pair.on_host("echo whole > a; echo whole > b")
    pair()
    pair.close()
    pair.in_guest(": > a; echo wh > b; rm README.md")
    pair.connect(after_crash=True)
    assert pair.on_host("cat a b README.md") == pair.in_guest("cat a b README.md") == "whole\nwhole\nshop"
    assert copies(pair.host, "a") == [] and copies(pair.host, "b") == ["wh\n"]


def test_a_guest_that_lost_its_folder_deletes_nothing(pair):
    pair.close()
    pair.guest.rename(pair.sbx.top / "lost")
    pair.guest.mkdir()
    pair.connect()
    assert listing(pair.host) == listing(pair.guest) == {"README.md": b"shop\n"}


@pytest.mark.parametrize(
    "script",
    ["mv shop moved; mkdir shop", "mv shop old; git clone -q old shop", "rm -rf shop/.git; git init -q shop"],
)
def test_something_else_at_the_projects_path_is_not_synced_until_the_user_says_so(pair, script, monkeypatch):
    pair.run(pair.sbx.top, script)
    pair.in_guest("echo 1 >work; git add work; git commit -qm Work; echo theirs >both")
    pair.on_host("echo mine >both")
    before = listing(pair.host), listing(pair.guest)
    for attempt in (pair, pair.reconnect):
        with pytest.raises(SbxError, match="sbx relocate shop"):
            attempt()
    assert (listing(pair.host), listing(pair.guest)) == before
    monkeypatch.chdir(pair.host)
    cli("relocate", "shop")
    pair.reconnect()
    assert pair.on_host("cat README.md work both*") == "shop\n1\nmine\ntheirs"
    assert "Work" in pair.on_host("git log --all --format=%s")


def test_work_done_while_the_project_was_moved_makes_no_conflict(pair, monkeypatch):
    pair.close()
    pair.host = pair.host.rename(pair.sbx.top / "moved")
    pair.in_guest("echo 2 >README.md; git commit -qam Work")
    monkeypatch.chdir(pair.host)
    cli("relocate", "shop")
    pair.record = store.by_id(pair.record.id)
    pair.connect()
    assert pair.on_host("git status -s; git log -1 --format=%s; git branch") == "Work\n* main"


@SIDES
def test_a_move_crosses_as_a_move_and_takes_each_sides_own_files_along(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.on_host("mkdir -p web/src; echo 1 >web/src/a; echo 2 >single")
    pair()
    for side in (one, other):
        pair.run(side, f"mkdir web/node_modules; echo {side.name} | tee web/.env web/node_modules/m")
    pair()
    inodes = pair.run(other, "stat -c%i web/src/a single")
    pair.run(one, "mkdir apps; mv web apps/site; mv single renamed")
    pair.run(other, "echo more >>web/src/a")
    pair()
    assert pair.run(other, "stat -c%i apps/site/src/a renamed") == inodes and not (other / "web").exists()
    for side in (one, other):
        found = pair.run(side, "cd apps/site; cat .env node_modules/m src/a").split()
        assert found == [side.name, side.name, "1", "more"]
    assert not pair.waiting and not pair.conflicts


@SIDES
def test_an_append_reaches_a_reader_of_the_open_file(pair, one, other, monkeypatch):
    monkeypatch.setattr("sbx.tree.reading.LOG_AGE", 0)
    pair.on_host(": >log")
    pair()
    with (getattr(pair, other) / "log").open() as reader, (getattr(pair, one) / "log").open("a") as writer:
        for line in ("one\n", "two\n"):
            print(end=line, file=writer, flush=True)
            assert wait_for(lambda: pair() or reader.read()) == line


@SIDES
def test_a_half_written_file_does_not_appear(pair, one, other):
    with (getattr(pair, one) / "result").open("wb", buffering=0) as file:
        file.write(b"\0half")
        pair()
        assert not (getattr(pair, other) / "result").exists()
        assert pair.state.unsaved == (["result"] if one == "guest" else [])
        file.write(b" and half")
    pair()
    assert (getattr(pair, other) / "result").read_bytes() == b"\0half and half"


@SIDES
def test_folders_keep_their_mode_and_sparse_files_stay_sparse(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(one, "mkdir -m 700 keys; mkdir d; truncate -s 20M disk; echo x >>disk; truncate -s 40M disk")
    pair()
    pair.run(one, "chmod 750 d")
    pair()
    assert pair.run(other, "stat -c%a keys d").split() == ["700", "750"]
    assert (other / "disk").stat().st_blocks * 512 < 1 << 20 and listing(one) == listing(other)


@SIDES
def test_one_odd_file_stops_no_other(pair, one, other):
    one, other = getattr(pair, one), getattr(pair, other)
    pair.run(
        one, "echo 1 >late; touch -d 2400-01-01 late; echo 1 >early; touch -d 1910-01-01 early; mkfifo pipe"
    )
    pair.run(other, "echo 2 >pipe; echo 3 >z")
    pair()
    assert pair.run(other, "cat late early") == "1\n1" and (one / "z").exists()


def test_a_file_that_stays_open_in_the_guest_gets_one_conflict_copy(pair):
    pair.on_host("echo start >log")
    pair()
    with (pair.guest / "log").open("a") as writer:
        pair.on_host("echo mine >>log")
        for number in range(4):
            print(number, file=writer, flush=True)
            wait_for(lambda line=f"{number}\n": pair() or "".join(copies(pair.host, "log")).endswith(line))
    pair()
    assert copies(pair.host, "log") == ["start\n0\n1\n2\n3\n"] and listing(pair.host) == listing(pair.guest)
    assert len(pair.state.lines(str(pair.host))) == 1
    pair.on_host("rm log.sbx-conflict-*")
    assert pair.state.lines(str(pair.host)) == []


@SIDES
@pytest.mark.parametrize("inner", ["new", "node_modules"])
def test_a_folder_with_something_in_it_wins_over_a_file_that_replaced_it(pair, one, other, inner):
    pair.on_host("mkdir d; echo 1 >d/f")
    pair()
    pair.run(getattr(pair, one), "rm -r d; echo file >d")
    pair.run(getattr(pair, other), f"echo 2 >d/{inner}")
    pair()
    assert (pair.host / "d").is_dir() and (pair.guest / "d").is_dir() and not pair.waiting
    assert copies(pair.host, "d") == copies(pair.guest, "d") == ["file\n"]


def test_what_the_host_cannot_take_or_keep_is_unsaved_work(pair):
    pair.sbx.configure('[files]\ncheckpoint_size = "1M"')
    pair.on_host("head -c 2M /dev/urandom >big")
    pair()
    with (pair.host / "README.md").open("a"):
        pair.in_guest("echo work | tee README.md big")
        pair()
    assert pair.state.unsaved == ["README.md", "big"] and "no room to keep" in pair.waiting["big"]
    assert (pair.host / "big").stat().st_size == 2 << 20


def test_the_journal_has_what_the_sandbox_did_and_not_what_the_user_did(pair):
    pair.session.begin_turn("agent", "run")
    pair.in_guest("echo agent >>README.md; echo 1 >new; git add -A; git commit -qm Agent")
    pair.on_host("echo mine >notes; git branch mine")
    pair()
    pair.session.begin_turn("true")
    pair()
    assert [(each["program"], each["files"]) for each in cli("undo", "--list", "--json").json] == [
        ("agent", ["README.md", "new", ".git/refs/heads/main"])
    ]
    cli("undo")
    pair()
    state = "git status -s; git log --format=%s; git branch; cat README.md"
    assert pair.on_host(state) == pair.in_guest(state) == "?? notes\nStart\n* main\n  mine\nshop"


def test_nothing_is_written_through_a_link_or_into_a_read_only_mount(folders, start):
    (outside := folders.top / "outside").mkdir()
    (outside / "secret").write_text("secret")
    (folders.project / "docs").mkdir()
    pair = start(mounts=[Mount(str(folders.project / "docs"), "/docs", True)])
    pair.on_host(f"ln -s {outside} d")
    pair.in_guest("mkdir d; echo x > d/x; echo x > d/secret; echo x > docs/x")
    pair()
    assert listing(outside) == {"secret": b"secret"} and listing(pair.host / "docs") == {}
    assert pair.waiting == {"docs/x": "it is in a read-only mount"}


def test_the_guests_git_does_not_delete_a_tracked_file_that_could_not_be_sent(folders, start):
    folders.do("truncate -s 1M big; git add big; git commit -qm Big")
    pair = start(FileSettings(max_transfer=Size(100_000)))
    pair.in_guest("echo 2 >README.md; git commit -qam Work")
    pair()
    assert pair.on_host("git show --format= --name-only") == "README.md" and "big" in pair.waiting
    pair.on_host("echo small >big")
    pair()
    assert pair.in_guest("git status -s") == "M big"


def test_a_file_past_the_limit_stays_and_is_reported(start):
    pair = start(FileSettings(max_transfer=Size(100_000)))
    pair.in_guest("truncate -s 1T huge")
    pair()
    assert pair.waiting == {"huge": "in the sandbox, it is larger than files.max_transfer"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_containers_private_folder_stays_in_the_guest(pair):
    pair.in_guest("mkdir pg; echo 1 > pg/version")
    pair()
    pair.in_guest("chown -R 999 pg; chmod 700 pg; echo 2 > pg/version; echo 2 > pg/more")
    pair()
    assert listing(pair.host / "pg") == {"version": b"1\n"} and list(pair.waiting) == ["pg"]


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return {row for (row,) in database.execute("select * from t")}


@SIDES
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_crosses_only_at_rest(pair, one, other, journal):
    one, other = getattr(pair, one), getattr(pair, other)
    with contextlib.closing(sqlite3.connect(one / "db", isolation_level=None)) as database:
        database.executescript(f"pragma journal_mode={journal}; create table t(x); insert into t values(1)")
    pair()
    with contextlib.closing(sqlite3.connect(one / "db", isolation_level=None)) as database:
        database.execute("insert into t values(2)")
        pair()
        assert "the database is in use" in pair.waiting["db"]
        assert rows(other / "db") == {1} and [each.name for each in other.glob("db*")] == ["db"]
        pair()
        database.execute("insert into t values(3)")
    pair()
    assert rows(other / "db") == {1, 2, 3} and not pair.waiting and not pair.conflicts


@pytest.mark.parametrize("seed", range(2))
def test_writers_on_both_sides_and_kills_lose_no_write(pair, seed):
    chance = random.Random(seed)
    running = [
        subprocess.Popen(
            [sys.executable, writers.__file__, side, str(seed), "300"],
            cwd=getattr(pair, side),
            stdout=subprocess.PIPE,
            text=True,
        )
        for side in ("host", "guest")
    ]
    while any(each.poll() is None for each in running):
        threading.Timer(chance.uniform(0.05, 0.8), pair.server.kill).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                pair()
        pair.close(kill=True)
        pair.connect()
    written = {word for each in running for word in each.communicate()[0].split()}
    pair()
    assert len(written) == 600 and listing(pair.host) == listing(pair.guest) and not pair.waiting
    assert written - writers.words_in(pair.host) == set()


@pytest.mark.parametrize(
    "path", ["../out", "/etc/x", "a//b", "a/./b", "a\0b", "\ud800", "\udcc3\udca9", "", 5]
)
def test_a_guest_can_name_no_path_but_a_plain_one(path):
    with pytest.raises(WireError):
        checked_path(path)


@pytest.mark.parametrize(
    "messages",
    [
        [b"[" * 100_000],
        [b'["f", "4755:00", 0, 0, ""]'],
        [b'["f", "644:%s", 0, 1, ""]' % (b"0" * 32), b"x"],
        [b'["f", "644:%s", 0, 99999999999999, ""]' % (b"0" * 32)],
        [b'["f", "644:%s", 0, 1, ""]' % (b"0" * 32), b""],
    ],
)
def test_a_file_that_is_not_what_it_claims_is_refused(tmp_path, messages):
    near, far = (Wire(each.detach()) for each in socket.socketpair())
    for each in messages:
        far.connection.send_bytes(each)
    folder = Reader(str(tmp_path), "", 0, 1000)
    with contextlib.closing(folder), near.connection, far.connection, pytest.raises(WireError):
        next(near.receive_items(folder))


@pytest.mark.parametrize("maker", ["host", "guest"])
def test_a_crash_brings_back_nothing_that_the_user_has_removed(pair, maker):
    before = pair.on_host(state := "git for-each-ref; git status -s; ls")
    made = "mkdir m; echo 1 | tee m/a m/b; git add m; git commit -qm M; git branch old"
    pair.run(getattr(pair, maker), made)
    pair()
    pair.close(kill=True)
    pair.on_host("git reset -q --hard @~; git branch -qD old")
    pair.in_guest("truncate -s 0 m/b; echo 1 >unsent")
    pair.connect(after_crash=True)
    assert pair.on_host(f"rm unsent; {state}") == before


def test_a_turn_goes_on_after_a_kill_in_its_first_round(pair):
    pair.session.begin_turn("agent", "run")
    stored = pair.state
    pair.in_guest("touch a")
    pair()
    pair.close()
    stored.store(pair.record)
    pair.connect()
    pair.in_guest("touch b")
    pair()
    assert len(Journal(str(pair.host)).numbers()) == 1
