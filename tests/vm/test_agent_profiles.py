"""An agent of the user's own: its installation, its updates and its sign-in."""

import contextlib

import pytest

from tests.support.agents import own_profile

SCRIPT = """
command = ["tool"]

[install]
version = "1.0"
script = '''
test "$VERSION" != 6.6 || { echo there is no such version >&2; exit 1; }
mkdir bin
{ env; cat /proc/mounts; } > seen-while-installing
printf '#!/bin/sh\\necho tool %s "$@"\\n' "$VERSION" > bin/tool
chmod +x bin/tool
'''
"""


@pytest.fixture
def add_profile(sbx):
    with contextlib.ExitStack() as added:
        yield lambda text: added.enter_context(own_profile(sbx, text))


def test_one_file_adds_an_agent_that_is_installed_once_and_apart(sbx, add_profile):
    name = add_profile(SCRIPT)
    sbx("secret", "set", "github", input="made-up-token")
    sbx.configure('secret = ["github"]\n[env]\nMINE = "private"')
    first = sbx("run", name, "--", "a b")
    assert first.stdout == "tool 1.0 a b\n" and "Installing" in first.stderr
    seen = sbx.sh(f"cat /opt/sbx/layers/{name}/seen-while-installing")
    here = sbx.sh("env; cat /proc/mounts")
    for private in ("GH_TOKEN", "MINE=", str(sbx.project)):
        assert private in here and private not in seen
    layer = f"/opt/sbx/layers/{name}"
    assert sbx.attempt(f"mount -o remount,rw {layer} && touch {layer}/planted", user="root").returncode

    second = sbx("run", name, "--rm", "--workspace", "none")
    assert second.stdout == "tool 1.0\n" and "Installing" not in second.stderr

    failed = sbx("profile", "update", name, "--to", "6.6", check=False)
    assert failed.returncode == 1 and "there is no such version" in failed.stderr
    assert sbx("profile", "update", name, "--to", "2.0").stdout == f"{name} 1.0 -> 2.0\n"
    assert sbx("run", name).stdout == "tool 2.0\n"
    sbx("profile", "update", name, "--reset")
    assert sbx("run", name).stdout == "tool 1.0\n"
    assert len(sbx.json("ls")) == 1


@pytest.mark.slow
def test_update_finds_and_installs_the_newest_version_of_a_real_package(sbx, add_profile):
    name = add_profile('command = ["semver"]\n[install]\nnpm = "semver"\nversion = "7.6.0"\nnode = false')
    newest = sbx("profile", "update", name).stdout.split(" -> ")[1].strip()
    assert tuple(map(int, newest.split("."))) > (7, 6, 0)
    assert f"SemVer {newest}" in sbx("run", name, "--workspace", "none", "--", "--help").stdout
