"""What earlier releases stored and left running, opened by today's sbx."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import releases
from tests.support.cli import CACHE, REPOSITORY, Sbx
from tests.support.machines import BASE_IMAGE, listed, qemu_of, recall, records, start_keeper
from tests.support.remote import serving, write_login
from tests.support.upstream import Internet

KEY = "made-up-key-of-the-first-release"
GET = 'curl -so /dev/null -w "%{http_code} " -H "Authorization: Bearer $API_KEY" https://api.example.test'


@contextlib.contextmanager
def running(sbx, release, recipe_module):
    """Yields the variables that make `sbx` run that release's code."""
    variables = releases.unpack(sbx, release, "images")
    # Also under scripts/test-like-kvm, since a release's saved memory fits only the machine that it ran.
    sbx.env["PYTHONPATH"] = str(REPOSITORY)
    # It would build an image of its own. Today's has the same layout, and stands in.
    package = "image"  # as both releases name it
    asked = f"from sbx.{package}.{recipe_module} import recipe_digest; print(recipe_digest())"
    digest = subprocess.check_output(
        [sys.executable, "-c", asked], cwd=variables["PYTHONPATH"], env=sbx.env | variables, text=True
    ).strip()
    images = CACHE / "sbx/images"
    today = images / sbx("image", "build").stdout.strip()
    shutil.rmtree(images / digest, ignore_errors=True)
    shutil.copytree(today, images / digest, symlinks=True, copy_function=os.link)
    try:
        yield variables
    finally:
        shutil.rmtree(images / digest)


@pytest.fixture
def release(sbx):
    with running(sbx, releases.FIRST, "build") as variables:
        yield variables


@pytest.fixture
def second_release(sbx):
    with running(sbx, releases.FILE_BY_FILE, "store") as variables:
        yield variables


def command_hashes(sbx):
    return {each["hash"] for each in records(sbx, "shop", "command")}


def test_a_suspended_clone_with_snapshots_rules_and_a_secret_opens_whole(sbx, release):
    sbx.init_repository()
    today = dict(sbx.env)
    with Internet(sbx.top / "internet") as internet:
        api = internet.serve("api.example.test")
        sbx.configure(internet.config())
        sbx.env |= release
        assert sbx("image", "pull", check=False).returncode == 2
        sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=KEY)
        sbx("create", "--clone", "--preset", "locked", "--secret", "api", "--allow", "api.example.test")
        sbx("policy", "deny", "api.example.test/admin")
        start_keeper(sbx, "shop")
        sbx.sh("echo work >work.txt; git add .; git commit -qm Work")
        sbx("snapshot", "early")
        recall(sbx, "shop", "late")
        sbx("fork", "running")
        sbx("suspend")
        qemu, logged = qemu_of(sbx, "running"), command_hashes(sbx)

        sbx.env = today
        assert listed(sbx, "shop")["state"] == "suspended"
        assert recall(sbx, "shop")[:2] == recall(sbx, "running")[:2] == ("late", "late")
        assert qemu_of(sbx, "running") == qemu
        assert sbx.sh(f"{GET}/; {GET}/admin") == "200 403"
        assert [each.headers["Authorization"] for each in api.requests] == [f"Bearer {KEY}"]
    sbx("resume", "early")
    assert recall(sbx, "shop")[:2] == ("first", "first")
    sbx("pull", "--apply")
    assert (sbx.project / "work.txt").read_text() == "work\n"
    assert logged and logged < command_hashes(sbx)
    sbx("log", "--verify")


def test_a_suspended_synced_sandbox_opens_with_its_checkpoints_set_up_and_trash(sbx, second_release):
    sbx.init_repository()
    (sbx.project / "sbx.toml").write_text('preset = "locked"\nsetup = "echo once >>~/set-up"\n')
    sbx.git("add", ".")
    sbx.git("commit", "-qm", "Set up")
    today = dict(sbx.env)
    with Internet(sbx.top / "internet") as internet:
        api = internet.serve("api.example.test")
        sbx.configure(internet.config())
        sbx.env |= second_release
        assert "--turn" not in sbx("undo", "--help").stdout
        sbx("trust", "--yes")
        sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=KEY)
        sbx("create", "--secret", "api", "--allow", "api.example.test")
        sbx("policy", "deny", "api.example.test/admin")
        start_keeper(sbx, "shop")
        sbx("snapshot", "early")
        recall(sbx, "shop", "late")
        sbx("run", "--", "bash", "-ec", "echo old >old; git add old; git commit -qm Old")
        checkpoint = max(each["number"] for each in sbx.json("undo", "--list"))
        sbx("suspend")
        sbx("create", "-n", "removed", "--clone")
        sbx.sh("echo unsaved >unsaved", "removed")
        sbx("suspend", "removed")
        sbx("rm", "--force", "removed")
        logged = command_hashes(sbx)
        assert list(sbx.set_ups().glob("[!.]*"))

        sbx.env = today
        assert listed(sbx, "shop")["state"] == "suspended"
        (sbx.project / "meanwhile").write_text("host\n")
        assert recall(sbx, "shop")[:2] == ("late", "late")
        assert sbx.sh(f"{GET}/; {GET}/admin") == "200 403"
        assert [each.headers["Authorization"] for each in api.requests] == [f"Bearer {KEY}"]
    new = "cat meanwhile ~/set-up; echo new >new; git add new; git commit -qm New"
    assert sbx("run", "--", "bash", "-ec", new).stdout == "host\nonce\n"
    assert sbx.git("log", "--format=%s").splitlines() == ["New", "Old", "Set up", "Start"]
    assert sbx.json("inspect")["sync"] == []
    sbx("undo", "--to", checkpoint)
    assert sbx.git("log", "-1", "--format=%s") == "Set up" and not (sbx.project / "old").exists()
    sbx("resume", "early")
    assert recall(sbx, "shop")[:2] == ("first", "first")
    assert logged and logged < command_hashes(sbx)
    sbx("log", "--verify")
    sbx("stop", "--force")

    sbx("rm", "--undo", "removed")
    assert sbx.sh("cat unsaved", "removed") == "unsaved"
    sbx("stop", "--force", "removed")
    # A saved set-up holds its release's guest code, so it is passed over. The trust in sbx.toml holds.
    assert "no use" not in sbx("create", "-n", "third", "--clone").stderr
    assert sbx.sh("cat ~/set-up", "third") == "once"


def test_a_finished_trial_can_be_read_and_accepted(sbx, second_release):
    sbx.init_repository()
    old = {"env": second_release}
    sbx("try", "--agent", "shell", "--preset", "locked", "--check", "cat won", "echo yes >won", **old)
    (attempt,) = sbx.json("try", "ls")["attempts"]
    assert attempt["check"] == "passed" and "+yes" in sbx("try", "diff", 1).stdout
    sbx("try", "accept", 1, "--branch", "winner")
    assert sbx.git("rev-parse", "winner") == attempt["result"]["commit"]
    sbx("try", "discard", "--yes")
    assert sbx.json("ls") == []


def test_a_stub_keeps_its_grants_and_its_sandbox_is_pulled(sbx, second_release):
    box, client = sbx, Sbx()
    client.init_repository()
    today = box.env["PYTHONPATH"]
    box.env |= second_release
    try:
        with Internet(box.top / "internet") as internet, serving(box, client):
            api = internet.serve("api.example.test")
            box.configure(internet.config())
            old = {"env": second_release}
            client("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=KEY, **old)
            client("create", "--preset", "locked", "--secret", "api", "--allow", "api.example.test", **old)
            client.sh("echo work >work.txt", **old)
            client("suspend", **old)
            (stub,) = (client.data / "remote").iterdir()

            box.env["PYTHONPATH"] = today
            write_login(box)
            assert client.sh(GET) == "200"
            assert [each.headers["Authorization"] for each in api.requests] == [f"Bearer {KEY}"]
            client("pull", "--apply")
            assert (client.project / "work.txt").read_text() == "work\n"
            assert list((client.data / "remote").iterdir()) == [stub]
            client("rm", "--force", "--purge")
    finally:
        client.destroy()


VOLUME = """docker volume create data; docker run --rm -v data:/v base sh -c 'echo rows >/v/table'
docker run --name kept base sh -c 'echo written >/note; /bin/busybox rm /bin/wget'
docker run -d --restart unless-stopped --name server base sleep 9999"""
LOGIN = (
    "mkdir -p ~/.claude; echo accessToken >~/.claude/.credentials.json; chmod 600 ~/.claude/.credentials.json"
)
CHECK = """stat -c '%U %a' ~/.claude/.credentials.json; cat ~/.claude/.credentials.json work.txt ignored.log
docker run --rm -v data:/v base cat /v/table; docker diff kept | sort | xargs; docker ps --format '{{.Names}}'
git log -1 --format=%s; echo ${API_KEY:+granted}; cat /opt/note 2>/dev/null || echo old"""


@pytest.mark.slow
def test_a_sandbox_moves_to_a_new_image_with_its_files_login_and_volumes(sbx, release):
    sbx.init_repository()
    today = dict(sbx.env)
    sbx.env |= release
    sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=KEY)
    sbx("create", "--clone", "--preset", "locked", "--secret", "api")
    sbx.sh(f"{BASE_IMAGE}{VOLUME}\n{LOGIN}")
    sbx.sh(
        "echo '*.log' >.gitignore; echo work >work.txt; echo log >ignored.log; git add .; git commit -qm Work"
    )
    before = sbx.sh(CHECK)
    assert before.splitlines()[:5] == ["agent 600", "accessToken", "work", "log", "rows"]
    assert "D /bin/wget" in before and before.endswith("server\nWork\ngranted\nold")
    sbx("suspend")

    sbx.env = today
    sbx("image", "build", "newer", "--run", "echo new >/opt/note")
    assert "sbx resume -n shop before-upgrade-1" in sbx("upgrade", "--image", "newer").stderr
    assert sbx.sh(CHECK) == before.removesuffix("old") + "new"
    assert [(each["name"], each["image"]) for each in sbx.json("ls")] == [("shop", "newer")]
    assert "up to date" in sbx("upgrade").stderr
    sbx("pull", "--apply")
    assert (sbx.project / "work.txt").read_text() == "work\n"
    sbx("resume", "before-upgrade-1")
    assert (sbx.sh(CHECK), listed(sbx, "shop")["image"]) == (before, "default")
