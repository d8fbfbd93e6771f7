"""A custom image, from its recipe to a sandbox that starts from its exported file."""

import os

RECIPE = """\
description = "With tree"
packages = ["tree"]
run = ["echo built by $(id -un) > /opt/note", "ls -A /workspace > /opt/seen"]
"""


def test_a_built_image_is_exported_imported_and_started(sbx):
    # Names are in the cache, which other tests share.
    built, imported = (f"{stem}-{os.urandom(3).hex()}" for stem in ("built", "imported"))
    (sbx.project / "sbx-image.toml").write_text(RECIPE)
    try:
        failed = sbx("image", "build", built, "--run", "echo it broke; false", check=False)
        assert "  | it broke\nerror: the build failed" in failed.stderr
        assert built not in sbx("image", "ls").stdout

        sbx("image", "build", built)
        assert sbx.json("ls") == []
        digest = sbx("image", "export", built, "team.sbx-image").stdout.strip()
        sbx("image", "rm", built)
        sbx("image", "import", "team.sbx-image", imported, "--digest", digest)
        sbx("create", "--workspace", "none", "--image", imported)
        [listed] = [each for each in sbx.json("image", "ls") if each["name"] == imported]
        assert (listed["description"], listed["sandboxes"]) == ("With tree", ["shop"])
    finally:
        for name in (built, imported):
            sbx("image", "rm", name, check=False)

    assert sbx.sh("cat /opt/note /opt/seen; hostname") == "built by root\nshop"
    assert sbx.sh("tree --version").startswith("tree v")
    assert sbx.sh("docker info --format '{{.OSType}}'") == "linux"
