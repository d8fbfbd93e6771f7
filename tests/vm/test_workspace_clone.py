"""Clone mode, from a linked worktree with a submodule and a large file."""

import os

import pytest

from tests.support.workspace import LFS_SETTINGS, files_in, shell

SECRET = "hunter2-" + "a1b2c3d4"


def host(sbx, script):
    return shell(script, sbx.project, sbx.env)


def cloned(sbx):
    with (sbx.home / ".gitconfig").open("a") as settings:
        settings.write(LFS_SETTINGS)
    sbx.init_repository()
    host(
        sbx,
        f"""git clone -q . ../lib; git worktree add -q ../linked; cd ../linked
        git -c protocol.file.allow=always submodule -q add ../lib lib
        echo .env >.gitignore; echo '*.bin filter=lfs -text' >.gitattributes; seq 999 >large.bin
        git add .; git commit -qm More; echo uncommitted >>README.md; echo new >$'odd \\n\\xff'
        echo {SECRET} | tee .env ../shop/.git/hooks/pre-rebase
        git remote add origin https://user:{SECRET}@example.test/shop.git""",
    )
    sbx.project = sbx.top / "linked"
    sbx("create", "--clone", "-n", "work")
    sbx.env["SBX_NAME"] = "work"
    return sbx


@pytest.fixture(scope="module")
def shop(module_sbx):
    """For the tests that change neither repository."""
    return cloned(module_sbx)


def test_the_guest_has_a_repository_of_its_own(shop):
    question = "git status --porcelain; git log --format=%H; git submodule status | cut -c-41; cat *.* lib/*"
    assert shop.sh(question) == host(shop, question).strip()
    assert shop.sh(
        "git branch --show-current; stat -fc %T .; grep -c virtiofs /proc/mounts || true"
    ).split() == [*("sbx/work", "ext2/ext3", "0")]


def test_an_ignored_file_is_nowhere_in_the_guest(shop):
    script = f"""sudo sync; git cat-file --batch-all-objects --batch | grep -c '{SECRET[:-1]}[4]' || true"""
    assert shop.sh(script) == "0"
    disks = [path for path in (shop.data / "sandboxes").rglob("*.qcow2") if path.stat().st_nlink == 1]
    written = b"".join(path.read_bytes() for path in disks)
    assert b"https://example.test/shop.git" in written and SECRET.encode() not in written


def test_work_comes_back_from_a_stopped_sandbox_and_is_never_lost(sbx):
    shop = cloned(sbx)
    commit = shop.sh(
        """echo all: >Makefile; seq 2000 >large.bin; git add Makefile large.bin; git commit -qm $'Build\\e[2J'
        echo inner >lib/inner; echo loose >loose; git rev-parse HEAD"""
    )
    shop("stop")
    shown = shop("diff").stdout
    assert r"Build\x1b[2J (Test User)" in shown and "+loose" in shown and "Makefile  runs on build" in shown
    refusal = shop("rm", "--yes", check=False)
    assert refusal.returncode == 1 and "1 commit" in refusal.stderr
    before = files_in(shop.project)
    shop("pull")
    assert shop.git("rev-parse", "sbx/work^") == commit
    assert shop.git("fsck", "--no-dangling") == ""
    assert files_in(shop.project) == before
    shop("pull", "--apply")
    assert host(shop, "cat loose lib/inner; wc -l <large.bin").split() == ["loose", "inner", "2000"]


def test_sync_sends_the_hosts_commits(sbx):
    shop = cloned(sbx)
    shop.sh("echo all: >Makefile; git add Makefile; git commit -qm Build; echo inner >lib/inner")
    commit = host(shop, "seq 5 >other.bin; git add .; git commit -qm Host; git rev-parse HEAD")
    shop("push")
    assert shop.sh("git rev-parse HEAD^2; wc -l <other.bin; git status --porcelain") == f"{commit}\n5\n M lib"


def test_cp_keeps_modes_shows_progress_and_stays_in_its_target(shop):
    host(shop, "mkdir -p ../in/empty; head -c 5M /dev/urandom >../in/tool; chmod 750 ../in/tool")
    copy = shop.terminal("cp", "../in", ":/tmp/")
    copy.expect("Copying: .*Copied 1 file, 5M")
    copy.close()
    shop.sh(f"cd /tmp/in; chmod u+s tool; ln -s {shop.home} home; mknod null c 1 3", user="root")
    said = shop("cp", "work:/tmp/in", "../out").stderr
    assert "home (it is a link that leads out" in said and "null (it is not a file)" in said
    assert files_in(shop.top / "out") == files_in(shop.top / "in")
    assert host(shop, "cd ../out; stat -c '%n %a' tool; ls -d empty") == "tool 750\nempty"
    assert "limit of 1M" in shop("cp", "--max-size", "1M", ":/tmp/in", "../big", check=False).stderr
    assert "Permission denied" in shop("cp", "README.md", ":/etc/", check=False).stderr


@pytest.mark.slow
def test_a_fork_works_on_a_branch_of_its_own(sbx):
    shop = cloned(sbx)
    shop("fork", "twin")
    commit = shop.sh("git add -A; git commit -qm Twin; git rev-parse sbx/twin", "twin")
    assert shop.sh("git branch --show-current") == "sbx/work"
    shop("pull", "-n", "twin")
    assert shop.git("rev-parse", "sbx/twin") == commit
    shop("rm", "--yes", "twin")


def test_a_temporary_run_keeps_its_work(sbx):
    sbx.init_repository()
    said = sbx("run", "--rm", "--clone", "--", "bash", "-c", "echo all: >Makefile").stderr
    assert "is kept" in said and "Makefile  runs on build" in said
    [kept] = sbx.json("ls")
    sbx("pull", "-n", kept["name"])
    assert sbx.git("show", f"sbx/{kept['name']}:Makefile") == "all:"
    sbx("rm", "--yes", kept["name"])


def test_creation_fails_when_the_clone_does(sbx):
    sbx.init_repository()
    blob = sbx.git("rev-parse", "HEAD:README.md")
    os.unlink(sbx.project / ".git/objects" / blob[:2] / blob[2:])
    failure = sbx("run", "--clone", "--", "touch", "ran", check=False)
    assert failure.returncode == 125 and "git fsck" in failure.stderr
    assert sbx.json("ls") == []
    assert sorted(os.listdir(sbx.project)) == [".git", "README.md"]


def test_a_copy_of_an_env_file_is_not_pulled(sbx):
    sbx.init_repository()
    (sbx.project / "my [app]").mkdir()
    for name in (".env.dev", "my [app]/.env"):
        (sbx.project / name).write_text("KEY=hunter2\n")
    flags = ("--env-file", ".env.dev", "--env-file", "my [app]/.env")
    said = sbx(
        "run", "--clone", *flags, "--", "sh", "-c", "echo work >work; git status --short; cat .env.dev"
    )
    assert said.stdout == "?? work\nKEY=sbx-placeholder-key\n"
    sbx("pull", "--apply")
    assert (sbx.project / "work").exists() and (sbx.project / ".env.dev").read_text() == "KEY=hunter2\n"
