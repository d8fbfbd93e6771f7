"""Sync mode, the default. tests/unit/workspace has its rules; this has what needs a real guest."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sbx.vm import status
from tests.support import writers
from tests.support.cli import wait_for
from tests.support.machines import supervisor_of
from tests.support.syncing import listing
from tests.support.workspace import shell

WATCHER = """
import ctypes, os, struct
libc = ctypes.CDLL(None)
libc.inotify_add_watch(events := libc.inotify_init(), b"src", 0x302)
print("watching")
while data := os.read(events, 32):
    kind = {2: "modified", 0x100: "created", 0x200: "deleted"}[data[4] | data[5] << 8]
    print(kind, data[16:].strip(b"\\0").decode())
"""
EVERYDAY_GIT = Path(writers.__file__).with_name("everyday_git.sh").read_text()
STATE = (
    "git for-each-ref refs/heads refs/tags refs/notes; git ls-files -s; git fsck --no-dangling --no-progress"
)


def host(sbx, script):
    return shell(script, sbx.project, sbx.env)


@pytest.fixture
def shop(sbx):
    sbx.init_repository()
    host(sbx, "echo KEY=hunter2 >.env; echo .env >.git/info/exclude")
    sbx("create")
    return sbx


def test_everyday_git_gives_the_same_results_as_on_the_host(shop):
    dates = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'; exec 2>&1\n"
    shutil.copytree(shop.project, alone := shop.top / "alone/shop")
    expected = shell(dates + EVERYDAY_GIT, alone, shop.env)
    assert len(EVERYDAY_GIT.splitlines()) > 50 and shop.sh(dates + EVERYDAY_GIT) == expected.strip()
    assert host(shop, STATE) == shell(STATE, alone, shop.env)
    assert shop.json("inspect")["sync"] == []
    host(shop, "git commit -q --allow-empty -m Mine; git -C vendor/self status; git switch -qc mine")
    assert (alone.parent / "hook-ran").exists() and not (shop.top / "hook-ran").exists()


def test_the_guests_secrets_file_is_its_own(shop):
    assert shop.attempt("grep -rqs hunter2 . /var/lib/sbx-local", user="root").returncode
    assert shop.sh("echo PORT=1 >.env; echo PORT=2 >>.env; cat .env") == "PORT=1\nPORT=2"
    assert (shop.project / ".env").read_text() == "KEY=hunter2\n"


def test_a_watcher_gets_the_right_kind_of_event(shop):
    host(shop, "mkdir -p src")
    watcher = shop.terminal("exec", "--", "python3", "-c", WATCHER)
    watcher.expect("watching")
    replica = shop.sh("pgrep -f 'sbx.tree.servin[g]'")
    for edit, seen in (("echo 1 >", "created"), ("echo 2 >", "modified"), ("rm", "deleted")):
        host(shop, f"{edit} src/app.js")
        watcher.expect_exact(f"{seen} app.js")
    watcher.sendintr()
    watcher.close()
    # A new connection would mend a broken one unseen, at the price of scanning the whole project.
    assert shop.sh("pgrep -f 'sbx.tree.servin[g]'") == replica


def test_another_user_can_have_a_folder_and_set_id_bits_stay_in_the_guest(shop):
    as_database = "setpriv --reuid 999 --regid 999 --clear-groups"
    shop.sh(
        f"mkdir -m 700 pg; chown 999:999 pg; {as_database} touch pg/data; cp /bin/true t; chmod 6755 t",
        user="root",
    )
    assert (shop.project / "t").stat().st_mode & 0o7777 == 0o755
    assert "pg (not synced" in shop("rm", "--yes", check=False).stderr
    shop.sh("rm -r pg t", user="root")


def test_writers_on_both_sides_lose_nothing_when_the_supervisor_is_killed(shop):
    (work := shop.project / "both").mkdir()
    shutil.copy(writers.__file__, shop.project)
    theirs = shop.popen(
        "exec", "--", "sh", "-c", "cd both; python3 ../writers.py guest 1 150", stdout=subprocess.PIPE
    )
    written = {theirs.stdout.readline()}
    ours = subprocess.Popen(
        [sys.executable, writers.__file__, "host", "1", "600"], cwd=work, stdout=subprocess.PIPE
    )
    written |= {theirs.stdout.readline() for _ in range(75)}
    supervisor_of(shop, "shop").end()
    written = {
        word.decode()
        for each in (ours, theirs)
        for word in each.communicate()[0].split() + [w.strip() for w in written]
    }
    shop.sh("while pgrep -f 'writer[s].py'; do sleep 0.2; done")
    assert len(written) > 670 and written - writers.words_in(work) == set()
    host(shop, "rm -r both writers.py")


def test_a_rollback_a_suspend_and_a_crash_undo_nothing_on_the_host(shop):
    host(shop, "touch note")
    shop("snapshot", "before")
    shop.sh("echo guest >later; rm note")
    shop("suspend")
    host(shop, "echo host >meanwhile")
    expected = listing(shop.project)
    shop("resume", "before")
    assert shop.sh("cat later meanwhile; test ! -e note") == "guest\nhost"
    host(shop, "seq 5000 >fresh")
    expected["fresh"] = (shop.project / "fresh").read_bytes()
    shop.sh("true")
    status.qemu_processes(shop.top / "run" / shop.json("inspect")["id"])[1].end()
    wait_for(lambda: shop.json("ls")[0]["state"] == "stopped")
    assert shop.sh("wc -l <fresh") == "5000" and listing(shop.project) == expected


def test_what_a_program_writes_as_it_is_stopped_arrives(shop):
    shop(
        "run", "-d", "--", "sh", "-c", "trap 'echo bye >last; exit' TERM HUP; touch ready; sleep 1000 & wait"
    )
    wait_for((shop.project / "ready").exists)
    shop("stop")
    assert (shop.project / "last").read_text() == "bye\n"


def test_deleting_the_whole_workspace_is_undone_by_one_command(shop):
    host(shop, EVERYDAY_GIT)
    shop.sh("echo guest >later")
    expected = listing(shop.project), host(shop, STATE)
    said = shop("run", "--", "sudo", "find", ".", "-mindepth", "1", "-delete", check=False).stderr
    assert not (shop.project / "README.md").exists() and "deleted; `sbx undo`" in said
    shop("undo")
    assert host(shop, STATE) == expected[1]
    # Git ignores a folder that holds only ignored files.
    not_ignored = {
        path: each for path, each in expected[0].items() if path != ".husky" and ".husky/_" not in path
    }
    assert not_ignored.items() <= listing(shop.project).items()
    assert shop.sh(f"{STATE}; cat later") == f"{expected[1].strip()}\nguest"


def test_an_env_file_has_placeholders(shop):
    host(shop, "printf 'PORT=80\\nKEY=hunter2\\n' >.env")
    assert (
        shop("run", "--env-file", ".env", "--", "cat", ".env").stdout == "PORT=80\nKEY=sbx-placeholder-key\n"
    )
    assert "hunter2" in (shop.project / ".env").read_text()
    host(shop, "printf 'DB_PASSWORD=hunter2\\nAUTH_REALM=shop\\n' >.env.db")
    both = ("--env-file", ".env", "--env-file", ".env.db", "-e", "AUTH_REALM=shop")
    assert (
        shop("run", *both, "--", "cat", ".env.db").stdout
        == "DB_PASSWORD=sbx-placeholder-key\nAUTH_REALM=shop\n"
    )
    assert "is not hidden" in shop("create", "--env-file", "README.md", check=False).stderr


def test_an_env_file_in_sbx_toml_reaches_an_existing_guest_that_has_none(shop):
    host(shop, "echo KEY=hunter2 >.env.late; echo 'env_file = \".env.late\"' >sbx.toml")
    shop("trust", "--yes")
    first = shop("run", "--", "sh", "-c", "cat .env.late; echo OWN=1 >.env.late")
    assert first.stdout == "KEY=sbx-placeholder-key\n"
    assert shop("run", "--", "cat", ".env.late").stdout == "OWN=1\n"


def test_the_host_signs_commits_and_nothing_else(shop):
    key = shop.home / "key"
    host(
        shop, f"ssh-keygen -qt ed25519 -N '' -f {key}; echo user@example.test $(cat {key}.pub) >{key}.allowed"
    )
    shop("sign", "grant", f"{key}.pub")
    shop.sh("git commit -qn --allow-empty -m Signed; git tag -sm Two v2")
    host(
        shop,
        f"git config gpg.ssh.allowedSignersFile {key}.allowed; git verify-commit HEAD; git verify-tag v2",
    )
    logged = shop("log", "--kind", "signature").stdout
    assert "object=commit" in logged and "subject=Signed" in logged and "object=tag" in logged
    other = "echo hello >/tmp/text; sbx-sign -Y sign -n file /tmp/text"
    assert "signs only commits and tags" in shop.attempt(other).stderr
    shop("sign", "revoke")
    assert "sbx sign grant" in shop.attempt(f"git commit -qn --allow-empty -m Plain; {other}").stderr
    assert shop.git("log", "-1", "--format=%s %G?") == "Plain N"


@pytest.mark.slow
def test_mounts_and_hidden_files_change_and_the_disk_is_kept(shop):
    host(shop, "mkdir ../rows; echo rows >../rows/table; touch later")
    shop("run", "-d", "--", "sh", "-c", "echo history >~/kept; sleep 1000")
    assert "running programs will end" in shop("mount", "add", "../rows:/data:ro", check=False).stderr
    shop("stop")
    shop("hide", "add", "later")
    shop("mount", "add", "../rows:/data:ro")
    assert shop.sh("cat /data/table ~/kept; test ! -e later") == "rows\nhistory"
    assert [each["guest"] for each in shop.json("mount", "ls")] == ["/data"]
    assert "Restarting" in shop("mount", "rm", "/data").stderr
    assert shop.sh("ls /data") == "" and (shop.project / "later").exists()
