"""What the first release stored and left running, opened by today's sbx."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import CACHE, REPOSITORY
from tests.support.machines import BASE_IMAGE, listed, qemu_of, recall, start_keeper
from tests.support.upstream import Internet

RELEASE = "66ded50"
KEY = "made-up-key-of-the-first-release"


@pytest.fixture
def release(sbx):
    """The variables that make `sbx` run that release's code."""
    code = sbx.top / "release"
    code.mkdir()
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "sbx", "images", "profiles"], cwd=REPOSITORY
    )
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    # It would build its image with mmdebstrap. Today's has the same layout, and stands in.
    asked = "from sbx.image.build import recipe_digest; print(recipe_digest())"
    digest = subprocess.check_output([sys.executable, "-c", asked], cwd=code, text=True).strip()
    images = CACHE / "sbx/images"
    today = images / sbx("image", "build").stdout.strip()
    shutil.rmtree(images / digest, ignore_errors=True)
    shutil.copytree(today, images / digest, symlinks=True, copy_function=os.link)
    yield {"PYTHONPATH": str(code)}
    shutil.rmtree(images / digest)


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
        qemu = qemu_of(sbx, "running")

        sbx.env = today
        assert listed(sbx, "shop")["state"] == "suspended"
        assert recall(sbx, "shop")[:2] == recall(sbx, "running")[:2] == ("late", "late")
        assert qemu_of(sbx, "running") == qemu
        get = 'curl -so /dev/null -w "%{http_code} " -H "Authorization: Bearer $API_KEY" https://api.example.test'
        assert sbx.sh(f"{get}/; {get}/admin") == "200 403"
        assert [each.headers["Authorization"] for each in api.requests] == [f"Bearer {KEY}"]
    sbx("resume", "early")
    assert recall(sbx, "shop")[:2] == ("first", "first")
    sbx("pull", "--apply")
    assert (sbx.project / "work.txt").read_text() == "work\n"
    sbx("log", "--verify")


VOLUME = """docker volume create data; docker run --rm -v data:/v base sh -c 'echo rows >/v/table'
docker run --name kept base sh -c 'echo written >/note; /bin/busybox rm /bin/wget'
docker run -d --restart unless-stopped --name server base sleep 9999"""
LOGIN = (
    "mkdir -p ~/.claude; echo accessToken >~/.claude/.credentials.json; chmod 600 ~/.claude/.credentials.json"
)
CHECK = """stat -c '%U %a' ~/.claude/.credentials.json; cat ~/.claude/.credentials.json work.txt ignored.log
docker run --rm -v data:/v base cat /v/table; docker diff kept | sort | xargs; docker ps --format '{{.Names}}'
git log -1 --format=%s; echo ${API_KEY:+granted}; cat /opt/note 2>/dev/null || echo old"""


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
