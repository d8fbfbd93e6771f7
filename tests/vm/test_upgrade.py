"""What the first release stored and left running, opened by today's sbx."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import CACHE, REPOSITORY
from tests.support.machines import listed, qemu_of, recall, start_keeper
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
