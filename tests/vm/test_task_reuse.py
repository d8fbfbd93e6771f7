"""Worktrees, tasks and checks that start from the project's saved set-up."""

import shutil
import subprocess
from pathlib import Path

import pytest

from sbx.environment.setups import name_of
from tests.support import remote
from tests.support.cli import CACHE, Sbx

pytestmark = pytest.mark.slow

FILE = """\
memory = "1G"
cpus = 1
agent = "shell"
env = { STAGE = "trusted" }
setup = [
    "mkdir built && echo $PWD $RANDOM$RANDOM >built/by && git stash list >built/stashes",
    "mkdir -p .git/hooks && echo true >.git/hooks/pre-commit && git config core.hooksPath built/hooks",
]
start = "echo started >>~/starts"
"""
WARM = "Starting from the project's saved set-up"
CHECK = """
from pathlib import Path
from sbx import api
from sbx.config.options import Options
from sbx.sandbox.record import TaskRef
from sbx.tasks import record, worktrees
project = str(Path.cwd())
commit = worktrees.repository_at(project).resolve("main")
worktrees.add(project, folder := str(record.worktrees_of(project) / "check"), commit)
how = dict(project=Path(folder), task=TaskRef("login", project, is_check=True))
api.lifecycle.create("check", Options(git="ro"), **how)
"""


def prepare(sbx):
    """The user has not committed sbx.toml, and is in the middle of other work."""
    sbx.init_repository()
    (sbx.project / ".gitignore").write_text("built/\nCLAUDE.local.md\n.next/\n")
    (sbx.project / "kept.txt").write_text("kept\n")
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Ignore")
    sbx.git("switch", "-qc", "doomed")
    sbx.git("commit", "-qm", "Doomed", "--allow-empty")
    sbx.git("tag", "doomed-tag")
    (sbx.project / ".next").mkdir()
    (sbx.project / "notes").mkdir()
    files = {"README.md": "edited", "notes/draft.txt": "draft", "staged.txt": "only staged", "sbx.toml": FILE}
    for name, text in (files | {"CLAUDE.local.md": "Be brief.", ".next/package.json": "{}"}).items():
        (sbx.project / name).write_text(text)
    (sbx.project / "kept.txt").unlink()
    sbx.git("add", "staged.txt")
    sbx("trust", "--yes")


def forget_branch(sbx):
    sbx.git("switch", "-q", "main")
    sbx.git("branch", "-qD", "doomed")
    sbx.git("tag", "-d", "doomed-tag")


def assert_is_clean(sbx, name):
    assert sbx.sh("git status --porcelain; cat README.md kept.txt", name) == "shop\nkept"
    assert "doomed" not in sbx.sh("git for-each-ref; git reflog --all", name).lower()
    assert sbx.attempt(f"git cat-file -e {sbx.git('rev-parse', ':staged.txt')}", name).returncode
    assert "doomed" not in sbx.git("for-each-ref") and "conflict" not in sbx.git("for-each-ref")


def test_worktrees_tasks_and_checks_get_the_set_up_and_nothing_else_of_the_checkout(sbx):
    prepare(sbx)
    assert "Saving the set-up" in sbx("create").stderr
    built = sbx.sh("cat built/by")
    sbx("rm", "--force", "--purge")
    forget_branch(sbx)
    before = sbx.git("status", "--porcelain")

    said = sbx("task", "new", "login").stderr
    assert WARM in said and "sbx.toml" not in said
    worktree = Path(sbx("task", "open", "login").stdout.strip())
    assert sbx.sh("cat built/by ~/starts; echo $PWD $STAGE", "shop-login").split("\n") == [
        built,
        "started",
        f"{sbx.project} trusted",
    ]
    assert_is_clean(sbx, "shop-login")
    assert sbx.sh("ls -A", "shop-login").split() == sorted(
        [".git", ".gitignore", "CLAUDE.local.md", "README.md", "built", "kept.txt"]
    )
    assert sbx.sh("cat .git/hooks/pre-commit; git config core.hooksPath", "shop-login") == "true\nbuilt/hooks"
    assert sbx.git("status", "--porcelain", cwd=worktree) == ""

    # The guest is cleared of the other folder only once.
    sbx.sh(
        "echo new >new.txt; git add .; git commit -qm Add; echo more >>new.txt; git stash -q", "shop-login"
    )
    sbx("restart", "shop-login")
    assert sbx.sh("git log -1 --format=%s; git stash list | wc -l", "shop-login") == "Add\n1"
    assert sbx.git("log", "-1", "--format=%s", "sbx/login") == "Add"
    sbx("trust", "--revoke")
    assert sbx.sh("echo ${STAGE-none}", "shop-login") == "none"
    sbx("stop", "shop-login")
    sbx("trust", "--yes")

    remote.python(sbx, CHECK)
    assert sbx.sh("cat built/by; ls", "check").split("\n") == [built, "README.md", "built", "kept.txt"]
    assert_is_clean(sbx, "check")
    sbx("rm", "--force", "--purge", "check")

    sbx.git("worktree", "add", "-q", "--detach", str(own := sbx.top / "own"), "main~")
    (own / ".gitignore").write_text("built/\n")
    assert WARM in sbx("create", cwd=own).stderr
    assert sbx.sh("cat built/by; git status --porcelain", cwd=own) == f"{built}\n?? .gitignore"
    assert sorted(each.name for each in own.iterdir()) == [".git", ".gitignore", "README.md"]
    assert sbx.git("status", "--porcelain") == before


def test_of_two_new_tasks_one_runs_the_set_up_and_a_check_saves_none(sbx):
    prepare(sbx)
    forget_branch(sbx)
    remote.python(sbx, CHECK)
    sbx("rm", "--force", "--purge", "check")
    assert not list(sbx.set_ups().glob("[!.]*"))

    both = [sbx.popen("task", "new", each, stderr=subprocess.PIPE, text=True) for each in ("one", "two")]
    said = [each.communicate()[1] for each in both]
    assert [each.returncode for each in both] == [0, 0], said
    assert sorted(WARM in each for each in said) == [False, True]
    assert sbx.sh("cat built/by", "shop-one") == sbx.sh("cat built/by", "shop-two")
    for name in ("one", "two"):
        assert sbx.sh("git branch --show-current", f"shop-{name}") == f"sbx/{name}"


def test_a_task_on_another_machine_has_the_projects_trust_and_set_up():
    box, sbx = Sbx(CACHE), Sbx()
    try:
        with remote.serving(box, sbx):
            prepare(sbx)
            assert "Saving the set-up" in sbx("create").stderr
            built = sbx.sh("cat built/by")
            sbx("rm", "--force", "--purge", "shop")
            forget_branch(sbx)
            said = sbx("task", "new", "login").stderr
            assert WARM in said and "sbx.toml" not in said
            assert sbx.sh("cat built/by; echo $PWD $STAGE", "shop-login") == f"{built}\n{sbx.project} trusted"
            assert_is_clean(sbx, "shop-login")
            sbx("task", "diff", "login")
            assert sbx.sh("echo $STAGE", "shop-login") == "trusted"
            sbx("trust", "--revoke")
            assert sbx.sh("echo ${STAGE-none}", "shop-login") == "none"
            sbx("task", "rm", "--force", "login")
    finally:
        for client in box.top.glob("data/sbx-clients/*/"):  # the cache outlasts the test
            shutil.rmtree(box.set_ups().with_name(name_of(f"{client}{sbx.project}")), ignore_errors=True)
        box.destroy()
        sbx.destroy()
