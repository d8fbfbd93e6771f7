"""Landing tasks, with their checks in real machines."""

import json
import subprocess

import pytest

from tests.support.cli import wait_for

pytestmark = pytest.mark.slow

SMALL = ("--cpus", "1", "--memory", "1G")
SETTINGS = 'start = ["cat items/* | wc -l >/tmp/count"]\ncheck = "echo has $(cat /tmp/count); sh test.sh"\n'
# An agent that runs its first prompt, and mends its work when that comes back.
MENDER = """command = ["env", "bash", "-ec", '''
case $0 in
Your*) echo "$0" >~/told; eval "$(grep -o 'git rebase [a-z/]*' ~/told)"; echo 3 >limit
    git commit -qam Mend ;;
*) eval "$0" ;;
esac''']
task_args = ["{task}"]
"""


@pytest.fixture
def shop(sbx):
    (sbx.project / "items").mkdir()
    (sbx.config_dir / "agents").mkdir()
    (sbx.config_dir / "agents/mender.toml").write_text(MENDER)
    test = "test ! -e ~/left && test $(cat /tmp/count) -le $(cat limit)\n"
    for name, text in {"items/a": "a\n", "limit": "2\n", "test.sh": test, "sbx.toml": SETTINGS}.items():
        (sbx.project / name).write_text(text)
    sbx.init_repository()
    sbx("trust", "--yes")
    return sbx


def finished(sbx, name, script, *flags):
    sbx("task", "new", name, f"touch ~/left; {script}", *SMALL, *flags)
    sbx("task", "wait", name)


def is_tidy(sbx):
    return "check" not in sbx("ls").stdout + sbx.git("worktree", "list")


@pytest.mark.parametrize("mode", ["sync", "clone"])
def test_two_that_pass_alone_and_fail_together(shop, mode):
    sbx = shop
    finished(sbx, "one", "echo b >items/b", "--agent", "shell", "--workspace", mode)
    sbx("suspend", "shop-one")
    finished(
        sbx, "two", "echo c >items/c; git add .; git commit -qm Two", "--agent=mender", "--workspace", mode
    )
    sbx("suspend", "shop-two")
    (sbx.project / "README.md").write_text("mine\n")
    done = sbx("task", "land", "one")
    assert "has 2" in done.stderr and "touch ~/left" in done.stdout
    assert "Nothing new" in sbx("task", "land", "one").stderr
    assert sbx.json("task", "ls")[0]["state"] == "landed"
    assert "on the branch" not in sbx("task", "rm", "one").stderr

    before = sbx.git("rev-parse", "main")
    refused = sbx("task", "land", "two", "--send-back", "--json", check=False)
    assert refused.returncode == 1 and json.loads(refused.stdout)["sent_back"], refused.stderr
    assert sbx.git("rev-parse", "main") == before and not (sbx.project / "items/c").exists()
    sbx("task", "wait", "two")
    assert "has 3" in sbx.sh("cat ~/told", "shop-two")
    assert sbx.json("task", "land", "two")["commit"] == sbx.git("rev-parse", "main")
    assert sbx.git("log", "--format=%s", f"{before}..") == "Mend\nTwo"
    assert sbx.git("status", "-s") == "M README.md" and is_tidy(sbx)


def test_unfinished_work_a_killed_check_and_a_slow_one(shop):
    sbx = shop
    finished(sbx, "one", "echo b >items/b", "--agent", "shell")
    sbx.sh("git bisect start", "shop-one")
    assert "in the middle" in sbx("task", "land", "one", check=False).stderr
    sbx.sh(
        "git bisect reset; echo 'echo hello' >.envrc; mkdir .vscode; echo {} >.vscode/tasks.json", "shop-one"
    )
    assert "approval" in sbx("task", "land", "one", check=False).stderr
    sbx.sh("rm -r .envrc .vscode", "shop-one")

    with sbx.popen("task", "land", "one", "--check=echo begun; sleep 999", stderr=subprocess.PIPE) as child:
        assert any(line.endswith(b"| begun\n") for line in child.stderr)
        child.kill()
    assert not is_tidy(sbx)
    slow = sbx("task", "land", "one", "--check=sleep 999", "--check-timeout=2s", "--send-back", check=False)
    assert "did not end within 2s" in slow.stderr and "nothing is sent back" in slow.stderr
    assert is_tidy(sbx) and sbx.git("log", "--format=%s") == "Start"

    sbx("create", "-n", "own", *SMALL)
    sbx("task", "land", "one", "--no-check")
    wait_for(lambda: sbx.sh("git status -s; git rev-parse HEAD", "own") == sbx.git("rev-parse", "main"), 300)
