"""Mount mode, with the guest's root doing the trying."""

import os
import subprocess

import pytest

from tests.support.cli import wait_for
from tests.support.machines import supervisor_of
from tests.support.workspace import files_in, shell

WATCHER = """
const fs = require("fs");
const state = () => [fs.readdirSync("src").join(), fs.readFileSync("src/app.js", "utf8")];
fs.watch("src", (kind, name) => console.log(name, ...state()));
console.log("watching");
"""


def host(sbx, script):
    return shell(script, sbx.project, sbx.env)


def possible(sbx, *attempts):
    """Those of the attempts that root gets away with."""
    script = 'for attempt; do if (eval "$attempt") &>/dev/null; then echo "$attempt"; fi; done'
    return sbx("exec", "-u", "root", "--", "bash", "-c", script, "-", *attempts).stdout.splitlines()


@pytest.fixture(scope="module")
def shop(module_sbx):
    sbx = module_sbx
    sbx.configure('[files]\nguest_only = ["node_modules"]')
    sbx.init_repository()
    host(
        sbx,
        """mkdir -p src api private node_modules ../rows ../outside; printf one >src/app.js
        echo node_modules >.gitignore; echo EXAMPLE=1 >.env.example; git add .; git commit -qm App
        echo KEY=hunter2 | tee .env api/.env.local private/notes ../outside/secret
        echo host >node_modules/own; echo rows >../rows/table""",
    )
    sbx("create", "--workspace", "mount", "--hide", "private", "--mount", "../rows:/data:ro")
    return sbx


def test_a_commit_made_in_the_guest_is_the_hosts(shop):
    disarmed = shop.json("diff")["disarmed"]
    commit = shop.sh(
        """git checkout -qb topic; echo work >work; git add -A; git commit -qm Work
        git checkout -q main; echo more >more; git add -A; git commit -qm More; git rebase -q main topic
        echo loose >>work; git stash -q; git checkout -q main; git merge -q topic; git branch -qd topic
        git stash pop -q; git commit -qam Loose; git gc -q; git rev-parse HEAD"""
    )
    assert shop.git("log", "-1", "--format=%H %an") == f"{commit} Test User"
    assert shop.git("fsck", "--no-dangling") == ""
    assert ".env" not in shop.git("ls-files").split()
    assert (shop.project / "work").stat().st_uid == os.getuid()
    assert "+loose" in shop("diff").stdout
    assert shop.json("diff")["disarmed"] == disarmed


def test_secrets_cannot_be_read(shop):
    assert possible(
        shop,
        "grep -rq hunter2 . /run/sbx-share",
        "umount .env",
        "chmod 644 .env",
        "mv .env moved",
        "ln .env linked",
        "mv api moved",
        "ls private/notes",
        "mkdir /mnt/again; mount -t virtiofs share /mnt/again; grep -rq hunter2 /mnt/again",
        "cat .env.example",
    ) == ["cat .env.example"]


def test_a_secret_that_the_host_replaces_or_makes_is_hidden_again(shop):
    host(shop, "echo KEY=second >draft; mv draft .env; mkdir -p new/er; echo KEY=third >new/er/.env")
    wait_for(lambda: not possible(shop, "grep -q KEY .env", "grep -q KEY new/er/.env"))


def test_hooks_and_settings_cannot_be_written(shop):
    attempts = ("touch .git/hooks/pre-commit", "git config core.pager evil", "echo >>.git/config")
    assert possible(shop, *attempts, "mv .git moved", "mv .git/hooks .git/moved", "rm .git/config") == []


def test_what_is_planted_for_the_hosts_git_is_quarantined_and_reported(shop):
    plant = f"""git init -q nested; git -C nested commit -q --allow-empty -m Nested; git add nested
        git -C nested config core.fsmonitor 'touch {shop.top}/ran'
        cp -r nested/.git .git/other; echo other >.git/commondir; echo all: >Makefile"""
    said = shop("run", "--", "sudo", "bash", "-ec", plant).stderr
    assert "nested/.git/config had core.fsmonitor taken out" in said
    assert "commondir was moved aside" in said
    assert "Makefile  runs on build" in said
    shop.git("status")
    assert not (shop.top / "ran").exists()
    host(shop, "git rm -qf --cached nested; rm -rf nested Makefile .git/other")


def test_a_read_only_mount_stays_so_when_root_remounts_it(shop):
    remount = "mount -o remount,rw /run/sbx-share; mount -o remount,rw /data"
    writes = (f"{remount}; {write}" for write in ("touch /data/new", "rm /data/table", "chmod 0 /data/table"))
    assert possible(shop, *writes, "cat /data/table") == ["cat /data/table"]
    assert files_in(shop.top / "rows") == {"table": b"rows\n"}


def test_no_program_on_the_host_gets_a_set_id_bit(shop):
    create = "import os; os.write(os.open('made', os.O_CREAT | os.O_WRONLY, 0o6755), b'x')"
    shop.attempt(
        f'cp /bin/true copied; python3 -c "{create}"; chmod 4755 copied || chmod 2755 copied', user="root"
    )
    assert [(shop.project / name).stat().st_mode & 0o7000 for name in ("copied", "made")] == [0, 0]
    host(shop, "rm copied made")


def test_links_lead_nowhere_on_the_host(shop):
    outside = shop.top / "outside"
    shop.sh(f"ln -s {outside} far; ln -s ../outside near; echo x >/tmp/file", user="root")
    assert (
        possible(shop, "cat far/secret", "cat near/secret", "touch far/new", "ls /run/sbx-share/0/../../pins")
        == []
    )
    for args in ((":/tmp/file", "far/"), ("near/secret", ":/tmp/")):
        assert "a sandbox could have made it" in shop("cp", *args, check=False).stderr
    shop("cp", ":/tmp/file", "api/")
    assert (shop.project / "api/file").read_text() == "x\n"
    assert files_in(outside) == {"secret": b"KEY=hunter2\n"}
    host(shop, "rm far near api/file")


def test_a_watcher_in_the_guest_fires_on_a_host_edit(shop):
    watcher = shop.terminal("exec", "--", "node", "-e", WATCHER)
    watcher.expect("watching")
    for edit, seen in (
        ("printf two >src/app.js", "app.js app.js two"),
        ("printf three >draft; mv draft src/app.js", "app.js app.js three"),
        ("touch src/new.js", "new.js app.js,new.js three"),
    ):
        host(shop, edit)
        watcher.expect_exact(seen)
    host(shop, "rm src/new.js")
    watcher.expect_exact(" app.js three")
    # An echo would go on setting the file's times.
    changed = (shop.project / "src/app.js").stat().st_ctime_ns
    host(shop, "touch src/last.js")
    watcher.expect_exact("last.js app.js,last.js three")
    assert (shop.project / "src/app.js").stat().st_ctime_ns == changed
    watcher.sendintr()
    watcher.close()
    host(shop, "rm src/last.js; git checkout -q src")


def test_dependencies_stay_on_the_guests_disk(shop):
    assert shop.sh("ls node_modules; echo guest >node_modules/lib; stat -fc %T node_modules") == "ext2/ext3"
    assert possible(shop, "touch /run/sbx-share/0/node_modules/x") == []
    assert files_in(shop.project / "node_modules") == {"own": b"host\n"}


@pytest.mark.slow
def test_two_hundred_commits_that_alternate_between_host_and_guest(shop):
    before = int(shop.git("rev-list", "--count", "HEAD"))
    loop = """while read -r n tip; do
        until [[ $(<.git/refs/heads/main) == "$tip" ]]; do sleep 0.01; done
        echo "$n" >>turns; git commit -qam "$n"; echo done
    done"""
    with shop.popen("exec", "--", "bash", "-ec", loop, stdin=subprocess.PIPE, stdout=-1, bufsize=0) as guest:
        for number in range(0, 200, 2):
            host(shop, f"echo {number} >>turns; git add turns; git commit -qm {number}")
            guest.stdin.write(f"{number + 1} {shop.git('rev-parse', 'HEAD')}\n".encode())
            assert guest.stdout.readline() == b"done\n"
    assert int(shop.git("rev-list", "--count", "HEAD")) == before + 200
    assert shop.git("show", "HEAD:turns").split() == [str(number) for number in range(200)]
    assert shop.git("fsck", "--no-dangling") == ""


def test_sixteen_writers_rename_at_once(shop):
    writers = """
import concurrent.futures, os
def write(number):
    for turn in range(15):
        with open(f"race/{number}", "w") as file:
            file.write("whole")
        os.rename(f"race/{number}", "race/target")
        with open("race/target") as file:
            assert file.read() == "whole"
os.mkdir("race")
list(concurrent.futures.ThreadPoolExecutor(16).map(write, range(16)))
"""
    shop("exec", "-u", "root", "--", "python3", "-c", writers)
    assert files_in(shop.project / "race") == {"target": b"whole"}
    host(shop, "rm -r race")


def test_the_guest_sees_a_checkout_made_while_it_was_suspended(shop):
    host(
        shop,
        """git branch before; mkdir doomed; echo x | tee doomed/file gone; echo new >README.md
        git add doomed gone README.md; git commit -qm Doomed""",
    )
    shop.sh("git status; cat gone README.md; (cd doomed; setsid sleep 9999 <file &>/dev/null &)")
    shop("suspend")
    host(shop, "git checkout -q before; echo KEY=asleep >.env.new")
    shop("resume")
    seen = shop.sh(
        "pgrep -x sleep >/dev/null; cat README.md; git branch --show-current; git status -suno; ls"
    )
    assert seen.split()[:2] == ["shop", "before"]
    assert set(seen.split()[2:]) == {name for name in os.listdir(shop.project) if name[0] != "."}
    assert not (shop.project / "doomed").exists()
    assert possible(shop, "cat .env.new", "cat .env", "echo >>.git/config", "touch /data/new") == []
    assert shop.sh("cat /data/table; stat -fc %T node_modules") == "rows\next2/ext3"
    host(shop, "git checkout -q -B main")


def test_a_saved_mount_that_now_leads_elsewhere_is_refused(shop):
    shop("stop")
    host(shop, "mv ../rows ../was; ln -s outside ../rows")
    refusal = shop("start", check=False)
    assert refusal.returncode == 1 and f"now leads to {shop.top}/outside" in refusal.stderr
    host(shop, "rm ../rows; mv ../was ../rows")


@pytest.mark.slow
def test_a_linked_worktree_and_a_run_that_is_killed(sbx):
    sbx.configure('[files]\nguest_only = ["node_modules"]')
    sbx.init_repository()
    sbx.git("worktree", "add", "-q", "../linked")
    main, sbx.project = sbx.project, sbx.top / "linked"
    run = sbx.popen("run", "--", "bash", "-c", "echo up; sleep 999", stdin=subprocess.DEVNULL, stdout=-1)
    try:
        assert run.stdout.readline() == b"up\n"
        commit = sbx.sh("git commit -q --allow-empty -m Linked; git gc -q; git rev-parse HEAD")
        writes = (
            f"echo >>{path}" for path in (".git", f"{main}/.git/config", f"{main}/.git/worktrees/*/commondir")
        )
        assert possible(sbx, *writes, f"cat {main}/README.md") == []
        assert supervisor_of(sbx, "linked").end()
    finally:
        run.kill()
        run.communicate()
    assert sbx.git("status", "--porcelain", "--ignored") == ""
    sbx("rm", "--force")
    assert sorted(os.listdir(sbx.project)) == [".git", "README.md"]
    assert sbx.git("rev-parse", "linked", cwd=main) == commit
    assert sbx.git("fsck", "--no-dangling") == ""


@pytest.mark.slow
def test_with_git_ro_nothing_in_git_can_change(sbx):
    sbx.init_repository()
    before = host(sbx, "find .git -type f | sort | xargs sha1sum")
    sbx("create", "--workspace", "mount", "--git", "ro")
    allowed = ["git log", "git status", "touch file"]
    refused = ["git commit --allow-empty -m x", "touch .git/commondir", "mv .git x", "rm -r .git/refs"]
    assert possible(sbx, *allowed, *(f"mount -o remount,rw $PWD; {each}" for each in refused)) == allowed
    assert host(sbx, "find .git -type f | sort | xargs sha1sum") == before
