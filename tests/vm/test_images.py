"""A custom image, from its recipe to a sandbox that starts from its exported file."""

import os

import pytest

from tests.support.machines import holds, listed

RECIPE = """\
description = "With tree"
packages = ["tree"]
run = ["echo built by $(id -un) > /opt/note", "ls -A /workspace > /opt/seen"]
"""


@pytest.mark.slow
def test_a_built_image_is_exported_imported_and_started(sbx):
    (sbx.project / "sbx-image.toml").write_text(RECIPE)
    failed = sbx("image", "build", "built", "--run", "echo it broke; false", check=False)
    assert "  | it broke\nerror: the build failed" in failed.stderr
    assert "built" not in sbx("image", "ls").stdout

    mirror = f"mirror-{os.urandom(4).hex()}.example.test"
    sbx(
        "image",
        "build",
        "built",
        env={"PIP_INDEX_URL": f"https://{mirror}/", "npm_config_registry": f"https://{mirror}/"},
    )
    assert sbx.json("ls") == []
    digest = sbx("image", "export", "built", "team.sbx-image").stdout.strip()
    sbx("image", "rm", "built")
    sbx("image", "import", "team.sbx-image", "imported", "--digest", digest)
    disks = list(sbx.data.glob("image-names/imported/*.qcow2"))
    assert len(disks) == 2 and not any(holds(disk, mirror) for disk in disks)
    assert not any(holds(disk, "# sbx writes this file") or holds(disk, "_dists_trixie") for disk in disks)
    sbx("create", "--workspace", "none", "--image", "imported", "--preset", "locked")
    [image] = [each for each in sbx.json("image", "ls") if each["name"] == "imported"]
    assert (image["description"], image["sandboxes"]) == ("With tree", ["shop"])

    assert sbx.sh("cat /opt/note /opt/seen; hostname") == "built by root\nshop"
    assert sbx.sh("tree --version").startswith("tree v") and sbx.sh("uv --version").startswith("uv ")
    assert "trixie main" in sbx.sh("cat /etc/apt/sources.list")
    assert sbx.sh("docker info --format '{{.OSType}}'") == "linux"


def test_a_sandbox_moves_to_a_built_image_with_its_work(sbx):
    sbx.init_repository()
    sbx("image", "build", "newer", "--run", "echo new >/opt/note")
    sbx("create", "--clone", "--preset", "locked")
    sbx.sh("echo work >work.txt; git add .; git commit -qm Work; echo mine >~/note; test ! -e /opt/note")
    assert "before-upgrade-1" in sbx("upgrade", "--image", "newer").stderr
    assert sbx.sh("cat /opt/note ~/note work.txt; git log -1 --format=%s") == "new\nmine\nwork\nWork"
    assert listed(sbx, "shop")["image"] == "newer"
