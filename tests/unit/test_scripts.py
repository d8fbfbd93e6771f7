"""scripts/setup.sh on made-up hosts. Package managers, sudo and pip are stand-ins that note their calls."""

import os
import re
import shutil
import subprocess
import tomllib

import pexpect
import pytest

from tests.support.cli import REPOSITORY

NOTE = 'echo "${0##*/} $*" >>"$HOME/calls"'
# Everything is there and new, unless a file of its name holds another version, or none.
VERSION = 'version=$(cat "$HOME/$name" 2>/dev/null || echo 9:99)'
STAND_INS = {
    "sudo": f'{NOTE}; cat >>"$HOME/calls"',
    "apt-get": f'[ "$1" = indextargets ] || {{ {NOTE}; exit; }}; '
    'case "$*" in *backports*) grep -qs "^Suites" "$HOME/calls" || exit 0;; esac; '
    "echo http://mirror.test/debian/",
    "apt-cache": 'cat "$HOME/$2.offered" 2>/dev/null',
    "dpkg-query": f"shift 3; for name; do {VERSION}; "
    '[ -z "$version" ] || echo "$name installed $version"; done',
    "pacman": f'shift; for name; do {VERSION}; [ -z "$version" ] || echo "$name $version"; done',
    "rpm": f'shift 2; for name; do {VERSION}; [ "$version" ] || echo no package provides $name; done',
    "uname": 'cat "$HOME/uname$1"',
    "unshare": '! [ -e "$HOME/no-namespaces" ]',
    "bwrap": '! [ -e "$HOME/bwrap-blocked" ]',
    "pkg-config": 'cat "$HOME/libvirt-version"',
    "node": "",
    "npm": "",
    "../.venv/bin/pip": "",
    "../.venv/bin/python": NOTE,
    "../.venv/bin/sbx": 'echo "$PWD $*"; cat',
}
HOSTS = {
    "debian-12": 'ID=debian\nVERSION_ID="12"',
    "ubuntu": 'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="24.04"',
    "mint": 'ID=linuxmint\nID_LIKE="ubuntu debian"',
    "fedora": "ID=fedora\nVERSION_ID=43",
    "arch": "ID=arch",
    "tumbleweed": 'ID="opensuse-tumbleweed"\nID_LIKE="opensuse suse"',
    "rocky": 'ID="rocky"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.5"',
    "gentoo": "ID=gentoo",
}


class Checkout:
    def __init__(self, top):
        self.top = top
        for name in ("scripts", "profiles"):
            shutil.copytree(REPOSITORY / name, top / name)
        for name in ("pyproject.toml", "requirements.lock"):
            shutil.copy(REPOSITORY / name, top)
        for name, body in STAND_INS.items():
            self.program(name, body)
        # The script reads these files of the host's by their usual names.
        script = top / "scripts/host.sh"
        script.write_text(
            re.sub(
                r"/(etc/os-release|proc/|sys/module|dev/kvm|usr/bin/python3)",
                rf"{top}/\1",
                script.read_text(),
            )
        )
        self.program("python3", 'echo Python 3.12; ! [ -e "$HOME/old-python" ]')
        for minor in range(11, 16):
            self.program(f"python3.{minor}", "false")
        self.write({"uname-m": "x86_64", "uname-r": "6.8.0-generic", "proc/cpuinfo": "flags: vmx"})
        self.env = {"HOME": str(top), "PATH": f"{top}/bin:/usr/bin:/bin"}
        self.on("ubuntu")

    def program(self, name, body):
        self.write({f"bin/{name}": f"#!/bin/sh\n{body}\n"})
        (self.top / "bin" / name).chmod(0o700)

    def write(self, files):
        for name, text in files.items():
            (self.top / name).resolve().parent.mkdir(parents=True, exist_ok=True)
            (self.top / name).resolve().write_text(text)

    def on(self, host):
        self.write({"etc/os-release": HOSTS[host]})

    def command(self, uid=1000, script="sbx"):
        become = [
            shutil.which("bwrap"),
            "--unshare-user",
            "--uid",
            str(uid),
            "--cap-drop",
            "ALL",
            "--dev-bind",
            "/",
            "/",
        ]
        return [*become, str(self.top / "scripts" / script), "ls", "a b"]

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
    assert "--constraint constraints.txt --editable" in checkout.calls()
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
    assert re.search(r"  bubblewrap +confines QEMU.*\nerror: no terminal", done.stderr)
    assert "SBX_SETUP_YES=1" in done.stderr


@pytest.mark.parametrize(("answer", "installs"), [("y", True), ("", False)])
def test_at_a_terminal_it_shows_the_packages_and_asks(checkout, answer, installs):
    (checkout.top / "bubblewrap").touch()
    program, *args = checkout.command()
    with pexpect.spawn(program, args, env=checkout.env, timeout=60) as terminal:
        terminal.expect(r"bubblewrap +confines .*\s+Do this with sudo")
        terminal.sendline(answer)
        terminal.expect("ls a b" if installs else "nothing was installed")
    assert bool(re.search(r"sudo .*apt-get install .* bubblewrap\n", checkout.calls())) == installs


def test_root_is_not_asked(checkout):
    (checkout.top / "bubblewrap").touch()
    assert checkout.run(uid=0).returncode == 0
    assert re.match(r"apt-get update.*\napt-get install .* bubblewrap\n", checkout.calls())


@pytest.mark.parametrize(
    ("host", "package", "installer"),
    [
        ("ubuntu", "libvirt-dev", "apt-get install"),
        ("mint", "qemu-utils", "apt-get install"),
        ("fedora", "qemu-system-x86-core", "dnf install"),
        ("arch", "libvirt", "pacman -S --needed"),
        ("tumbleweed", "qemu-microvm", "zypper --non-interactive install"),
    ],
)
def test_each_distribution_gets_its_own_names_and_installer_though_apt_is_there(
    checkout, host, package, installer
):
    checkout.on(host)
    (checkout.top / package).touch()
    assert checkout.run(SBX_SETUP_YES="1").returncode == 0
    calls = checkout.calls()
    assert re.search(rf"^sudo .*{installer} .*(-y|--no\S+|=\S+) {package}$", calls, re.MULTILINE)
    assert ("apt-get" in calls) == ("apt-get" in installer)


def test_an_unknown_distribution_is_left_to_its_user(checkout):
    checkout.on("gentoo")
    assert checkout.run().returncode == 0
    assert "sudo" not in checkout.calls()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"uname-m": "riscv64"}, "cannot run on riscv64"),
        ({"uname-r": "4.4.0-19041-Microsoft"}, "WSL 1"),
        ({"uname-r": "5.4.0-200-generic"}, "needs Linux 5.12"),
        ({"old-python": ""}, "needs Python 3.11"),
        ({"qemu-system-x86": "", "qemu-system-x86.offered": "  Candidate: 1:6.2+dfsg-2"}, "offers 6.2"),
        ({"no-namespaces": ""}, "forbids user namespaces"),
        ({"proc/sys/user/max_user_namespaces": "0"}, "forbids user namespaces"),
        ({"etc/os-release": HOSTS["rocky"]}, "no microvm"),
    ],
)
def test_nothing_is_installed_on_a_host_that_cannot_work(checkout, files, said):
    checkout.write({"bubblewrap": ""} | files)
    done = checkout.run(SBX_SETUP_YES="1")
    assert (done.returncode, checkout.calls()) == (1, "")
    assert re.match(rf"error: .*{said}.*Nothing was installed\nhint: ", done.stderr)


@pytest.mark.parametrize("blocked", [True, False])
def test_ubuntus_restriction_gets_the_profile_for_bwrap_unless_one_is_loaded(checkout, blocked):
    checkout.write({"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1", "apparmor-profiles": ""})
    checkout.write({"sys/module/apparmor/parameters/enabled": "Y"})
    checkout.write({"no-namespaces": ""} | ({"bwrap-blocked": ""} if blocked else {}))
    done, calls = checkout.run(SBX_SETUP_YES="1"), checkout.calls()
    assert done.returncode == 0
    steps = (
        r" apparmor-profiles\nsudo install .*bwrap-userns-restrict /etc/apparmor.d/\nsudo apparmor_parser -r"
    )
    assert bool(re.search(steps, calls)) == ("every other program" in done.stderr) == blocked
    assert "sysctl" not in calls


def test_a_user_without_kvm_gets_it_now_and_for_later_logins(checkout):
    checkout.write({"dev/kvm": ""})
    os.chmod(checkout.top / "dev/kvm", 0o400)
    checkout.program("getent", "")
    checkout.program("id", "echo dev")
    assert "It will let dev use" in checkout.run(SBX_SETUP_YES="1").stderr
    # As its owner, since udev would clear an ACL at the first start of a virtual machine.
    granted = f"sudo usermod -aG kvm dev\nsudo chown dev {checkout.top}/dev/kvm\n"
    assert granted in (calls := checkout.calls()) and "setfacl" not in calls


@pytest.mark.parametrize(("version", "pinned"), [("10.0.0", True), ("99.1.0", False)])
def test_libvirts_module_is_not_held_behind_the_systems_libvirt(checkout, version, pinned):
    checkout.write({"libvirt-version": version})
    checkout.run()
    constraints = (checkout.top / ".venv/constraints.txt").read_text()
    assert ("libvirt-python==" in constraints, "typer==" in constraints) == (pinned, True)


@pytest.mark.parametrize("debian_12", [True, False])
def test_debian_12_takes_qemu_from_backports_at_its_own_mirror(checkout, debian_12):
    (checkout.top / "qemu-system-x86").write_text("1:7.2+dfsg-7")
    checkout.on("debian-12" if debian_12 else "ubuntu")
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


@pytest.mark.parametrize(
    ("system", "processor"), [("linux", "x86_64"), ("darwin", "x86_64"), ("darwin", "arm64")]
)
def test_the_lock_pins_every_dependency_within_its_range(system, processor):
    from packaging.requirements import Requirement

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]

    def applying(lines):
        machine = {"sys_platform": system, "platform_machine": processor}
        return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(machine)]

    lock = applying(re.findall(r"^\w.*", (REPOSITORY / "requirements.lock").read_text(), re.MULTILINE))
    pins = {each.name: str(each.specifier).removeprefix("==") for each in lock}
    for wanted in applying(project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert wanted.name in pins and pins[wanted.name] in wanted.specifier, f"{wanted}: run scripts/lock"
    # Later ones have no wheel for Intel Macs. Nobody else is held back.
    is_held = int(pins["cryptography"].partition(".")[0]) < 49
    assert is_held == ((system, processor) == ("darwin", "x86_64"))


def test_an_arm_host_gets_its_own_qemu(checkout):
    checkout.write({"uname-m": "aarch64", "qemu-system-arm": "", "qemu-system-x86": ""})
    checkout.run(SBX_SETUP_YES="1")
    calls = checkout.calls()
    assert "qemu-system-arm" in calls and "qemu-system-x86" not in calls
