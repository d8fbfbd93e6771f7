import os
import platform
from pathlib import Path

import pytest

from sbx.base import distro, paths, process
from sbx.base.errors import SbxError
from sbx.vm import host
from tests.support.inline import cli


@pytest.fixture
def blocked(tmp_path, monkeypatch, on_distribution):
    """The remedy on a host whose bubblewrap fails, and which has these sysctl values."""
    (tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n"
    )
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr(distro, "program", lambda _: str(tmp_path / "bwrap"))
    monkeypatch.setattr(host, "SYSCTL", tmp_path)
    on_distribution("ubuntu")

    def remedy(values):
        for name, value in values.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        with pytest.raises(SbxError, match="user namespaces are blocked") as refused:
            host.check_namespaces()
        return refused.value.hint

    return remedy


def test_ubuntus_block_is_lifted_for_bwrap_alone_and_for_good(blocked):
    hint = blocked({"kernel/apparmor_restrict_unprivileged_userns": 1, "user/max_user_namespaces": 9000})
    assert "bwrap-userns-restrict /etc/apparmor.d/ && sudo apparmor_parser -r" in hint
    assert "sysctl" not in hint


def test_only_the_sysctl_that_blocks_is_named(blocked):
    hint = blocked({"user/max_user_namespaces": 0})
    assert "user.max_user_namespaces=15000" in hint and "/etc/sysctl.d/" in hint
    assert "unprivileged_userns_clone" not in hint


@pytest.fixture
def on_distribution(monkeypatch):
    def describe(name, like=""):
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": name, "ID_LIKE": like})

    return describe


@pytest.fixture
def without_qemu(folders, tmp_path, monkeypatch):
    for name in ("git", "bwrap", "apt-get"):
        os.symlink(process.find_program(name), tmp_path / name)
    monkeypatch.setattr(process, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "like", "hint"),
    [
        ("debian", "", "sudo apt-get install qemu-system-x86"),
        ("linuxmint", "ubuntu", "sudo apt-get install qemu-system-x86"),
        ("fedora", "", "sudo dnf install qemu-system-x86-core"),
        ("endeavouros", "arch", "sudo pacman -S qemu-system-x86"),
        ("opensuse-tumbleweed", "opensuse suse", "sudo zypper install qemu-x86 qemu-microvm"),
        ("gentoo", "", "install it; Debian calls the package qemu-system-x86"),
    ],
)
def test_a_missing_qemu_is_named_by_the_distribution_even_where_apt_is_installed(
    without_qemu, folders, on_distribution, name, like, hint
):
    on_distribution(name, like)
    said = cli("run", "--", "true", status=125).err
    assert said == f"error: qemu-system-x86_64 is not installed\nhint:  {hint}\n"
    assert not list((folders.data / "sandboxes").iterdir())


def test_doctor_goes_on_after_a_failure(without_qemu):
    found = {each["check"]: each for each in cli("doctor", "--json", status=1).json}
    assert (found["qemu"]["status"], found["git"]["status"]) == ("failed", "ok")
    assert "qemu-" in found["qemu"]["hint"]
    assert "sandbox" not in found


def test_doctor_does_not_pass_a_host_on_which_it_could_start_nothing(folders):
    found = {each["check"]: each for each in folders.json("doctor")}
    assert (found["sandbox"]["status"], found["sandbox"]["hint"]) == (
        "warning",
        "sbx image build && sbx doctor",
    )
    assert "sandbox" not in [each["check"] for each in folders.json("doctor", "--quick")]


def test_a_run_folder_too_deep_for_sockets_is_refused():
    with pytest.raises(SbxError, match="too long"):
        paths.check_run_dir(Path("/" + "x" * 80))
