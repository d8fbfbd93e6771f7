"""scripts/setup.sh against stand-ins for apt, sudo and pip, which only note how they were called."""

import re
import shutil
import subprocess
import tomllib

import pexpect
import pytest

from tests.support.cli import REPOSITORY

NOTE = 'echo "${0##*/} $*" >>"$HOME/calls"'
STAND_INS = {
    "sudo": f'{NOTE}; cat >>"$HOME/calls"',
    "apt-get": f'[ "$1" = indextargets ] || {{ {NOTE}; exit; }}; '
    'case "$*" in *backports*) grep -qs "^Suites" "$HOME/calls" || exit 0;; esac; '
    "echo http://mirror.test/debian/",
    # Everything is there and new, unless a file of its name holds another version.
    "dpkg-query": 'format=$3; shift 3; for name; do version=$(cat "$HOME/$name" 2>/dev/null || echo 9:9); '
    '[ "${format#*Status}" = "$format" ] || version=${version:+"$name installed $version"}; '
    '[ -z "$version" ] || echo "$version"; done',
    "pkg-config": "",
    "node": "",
    "npm": "",
    "../.venv/bin/pip": "",
    "../.venv/bin/python": NOTE,
    "../.venv/bin/sbx": 'echo "$PWD $*"; cat',
}


class Checkout:
    def __init__(self, top):
        self.top = top
        shutil.copytree(REPOSITORY / "scripts", top / "scripts")
        for name in ("pyproject.toml", "requirements.lock"):
            shutil.copy(REPOSITORY / name, top)
        for name, body in STAND_INS.items():
            path = (top / "bin" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o700)
        self.env = {"HOME": str(top), "PATH": f"{top}/bin:/usr/bin:/bin"}
        self.on_debian_12(False)

    def on_debian_12(self, it_is):
        with (self.top / "scripts/setup.sh").open("a") as script:
            script.write(f"is_debian_12() {{ {str(it_is).lower()}; }}\n")

    def command(self, uid=1000, script="sbx"):
        return ["unshare", f"--map-user={uid}", str(self.top / "scripts" / script), "ls", "a b"]

    def run(self, uid=1000, script="sbx", **env):
        return subprocess.run(
            self.command(uid, script),
            input="piped",
            capture_output=True,
            text=True,
            cwd="/usr",
            env=self.env | env,
        )

    def calls(self):
        path = self.top / "calls"
        said = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)
        return said


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_caller_keeps_its_folder_and_streams_and_a_second_run_installs_nothing(checkout):
    assert checkout.run().stdout == "/usr ls a b\npiped"
    assert "--constraint requirements.lock --editable" in checkout.calls()
    assert (checkout.run().stderr, checkout.calls()) == ("", "")


def test_a_changed_lock_and_the_tests_extra_packages_are_installed_once(checkout):
    checkout.run()
    checkout.run(script="test")
    assert "[dev]" in checkout.calls()
    checkout.run()
    assert checkout.calls() == ""
    (checkout.top / "requirements.lock").write_text("changed==1\n")
    checkout.run()
    assert "pip install" in checkout.calls()


def test_without_a_terminal_sudo_is_not_used_unasked(checkout):
    (checkout.top / "bubblewrap").touch()
    done = checkout.run()
    assert (done.returncode, checkout.calls()) == (1, "")
    assert "  bubblewrap\nerror: no terminal" in done.stderr
    assert "SBX_SETUP_YES=1" in done.stderr


@pytest.mark.parametrize(("answer", "installs"), [("y", True), ("", False)])
def test_at_a_terminal_it_shows_the_packages_and_asks(checkout, answer, installs):
    (checkout.top / "bubblewrap").touch()
    program, *args = checkout.command()
    with pexpect.spawn(program, args, env=checkout.env, timeout=60) as terminal:
        terminal.expect(r"bubblewrap\s+Install them with sudo")
        terminal.sendline(answer)
        terminal.expect("ls a b" if installs else "nothing was installed")
    assert bool(re.search(r"sudo .*apt-get install .* bubblewrap\n", checkout.calls())) == installs


def test_root_is_not_asked(checkout):
    (checkout.top / "bubblewrap").touch()
    assert checkout.run(uid=0).returncode == 0
    assert re.match(r"apt-get update.*\napt-get install .* bubblewrap\n", checkout.calls())


@pytest.mark.parametrize("debian_12", [True, False])
def test_debian_12_takes_qemu_from_backports_at_its_own_mirror(checkout, debian_12):
    (checkout.top / "qemu-system-x86").write_text("1:7.2+dfsg-7")
    checkout.on_debian_12(debian_12)
    assert checkout.run(SBX_SETUP_YES="1").returncode == 0
    calls = checkout.calls()
    assert ("URIs: http://mirror.test/debian/\nSuites: bookworm-backports\n" in calls) == debian_12
    assert (" qemu-system-x86/bookworm-backports\n" in calls) == debian_12


@pytest.mark.parametrize(("version", "needed"), [("10.0.0-2", True), ("11.3.0-3", False)])
def test_an_older_libvirt_gets_the_package_that_snapshots_need(checkout, version, needed):
    (checkout.top / "libvirt-daemon-driver-qemu").write_text(version)
    (checkout.top / "libvirt-daemon").touch()
    assert checkout.run(SBX_SETUP_YES="1").returncode == 0
    assert (" libvirt-daemon\n" in checkout.calls()) == needed


def test_the_lock_pins_every_dependency_within_its_range():
    from packaging.requirements import Requirement

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    pins = dict(
        re.findall(r"^([\w.-]+)==(\S+)", (REPOSITORY / "requirements.lock").read_text(), re.MULTILINE)
    )
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert wanted.name in pins and pins[wanted.name] in wanted.specifier, f"{wanted}: run scripts/lock"
