"""The whole path for a user who is not root, from a wheel outside the checkout."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.cli import CACHE, REPOSITORY, Sbx
from tests.support.machines import BASE_IMAGE
from tests.support.upstream import Internet

KEY = "made-up-key-of-an-ordinary-user"
# The account exists only in a mount namespace of the test's own. The machine's files stay as they are.
BIND_ACCOUNTS = 'for table in "$0"/*; do mount --bind "$table" "/etc/${table##*/}"; done; exec "$@"'


def install_wheel(top):
    python = [sys.executable, "-m"]
    subprocess.run([*python, "hatchling", "build", "-t", "wheel", "-d", top], cwd=REPOSITORY, check=True)
    subprocess.run([*python, "venv", "--without-pip", top / "venv"], check=True, umask=0o022)
    pip = [*python, "pip", "--python", top / "venv/bin/python", "install", "-qq", "--no-compile"]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    wanted = ["--constraint", REPOSITORY / "requirements.lock", *top.glob("*.whl")]
    subprocess.run([*pip, *wanted], cwd=top, env=env, check=True, umask=0o022)
    return top / "venv/bin/sbx"


def new_account(top):
    """A free uid, and the words that run a command under it."""
    uid = next(
        number for number in range(40000, 60000) if number not in {each.pw_uid for each in pwd.getpwall()}
    )
    lines = {
        "passwd": f"sbxtest:x:{uid}:{uid}::{top}/home:/bin/sh",
        "group": f"sbxtest:x:{uid}:",
    }
    (top / "etc").mkdir()
    for table, line in lines.items():
        (top / "etc" / table).write_text(f"{line}\n{Path('/etc', table).read_text()}")
    kvm = os.stat("/dev/kvm").st_gid if os.path.exists("/dev/kvm") else 0
    become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={kvm or uid}"]
    return uid, ["unshare", "--mount", "sh", "-ec", BIND_ACCOUNTS, str(top / "etc"), *become]


def copy_shared_cache(shared, target):
    """The image, a template and Claude Code. They get another owner, so links to them will not do."""
    shared("create", "claude", "--workspace", "none", env={"ANTHROPIC_API_KEY": KEY})
    digest = shared("image", "build").stdout.strip()
    shared("stop", "--force")
    top = CACHE / "sbx"
    # A template's folder is touched at each use. If another test's is taken, the user makes their own.
    template = max(top.glob(f"templates/{digest}-*"), key=lambda each: each.stat().st_mtime)
    parts = [
        top / "images" / digest,
        *top.glob("images/default-*"),
        *top.glob("layers/claude-[0-9]*"),
        template,
    ]
    target.mkdir(mode=0o700, parents=True)
    relative = [each.relative_to(top) for each in parts]
    subprocess.run(["cp", "--archive", "--parents", *relative, target], cwd=top, check=True)


@pytest.fixture(params=["shared cache", pytest.param("nothing cached", marks=pytest.mark.slow)])
def user(request):
    sbx = Sbx()
    try:
        sbx.init_repository()
        sbx.builds = request.param == "nothing cached"
        if not sbx.builds:
            copy_shared_cache(request.getfixturevalue("sbx"), sbx.top / "cache/sbx")
        del sbx.env["PYTHONPATH"]
        sbx.uid, become = new_account(sbx.top) if os.geteuid() == 0 else (os.geteuid(), [])
        sbx.command = [*become, str(install_wheel(sbx.top))]
        with Internet(sbx.top / "internet") as internet:
            sbx.model = models.Anthropic(internet)
            sbx.configure(internet.config())
            if become:
                subprocess.run(["chown", "-R", f"{sbx.uid}:{sbx.uid}", sbx.top], check=True)
            yield sbx
    finally:
        sbx.destroy()


def processes_of(sbx):
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if str(sbx.top) in (command := (folder / "cmdline").read_text(errors="replace")):
                found[command] = int((folder / "status").read_text().partition("Uid:")[2].split()[1])
        except OSError:
            continue
    return found


@pytest.mark.timeout(3000)
def test_an_ordinary_user_builds_the_image_and_runs_claude_from_a_wheel(user):
    assert ("Building the guest image" in user("image", "build").stderr) == user.builds
    # As after `su`: the folder is another user's.
    user.env["XDG_RUNTIME_DIR"] = "/run/user/0"
    assert {each["check"]: each["status"] for each in user.json("doctor")}["sandbox"] == "ok"
    user("secret", "set", "anthropic", input=KEY)
    user.model.script = [models.shell("echo edited >> README.md; printenv ANTHROPIC_API_KEY > key.txt")]
    assert "All done." in user("run", "claude", "--", "-p", "Edit the README").stdout

    assert (user.project / "README.md").read_text() == "shop\nedited\n"
    assert (user.project / "key.txt").stat().st_uid == user.uid != 0
    assert user.model.keys == {KEY}
    assert (user.project / "key.txt").read_text().strip() not in ("", KEY)
    running = processes_of(user)
    assert any("qemu-system" in command for command in running)
    assert set(running.values()) == {user.uid}

    assert user.sh(f"{BASE_IMAGE}sudo id -u") == "0"
    user("suspend")
    assert user.sh("docker run --rm base sh -c 'echo in a container'") == "in a container"
    assert "complete -F _sbx" in user("completion", "bash").stdout
    user("hook", "add", "after-stop")
    user("rm", "--force")
    assert processes_of(user) == {}
    assert list((user.data / "sandboxes").iterdir()) == []
