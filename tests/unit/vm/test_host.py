import os
from pathlib import Path

import pytest

from sbx import process
from sbx.errors import SbxError
from sbx.vm import host
from tests.support.inline import cli


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(flags, device):
        (tmp_path / "cpuinfo").write_text(f"model name\t: One\nflags\t: fpu {flags}\nbogomips\t: 4800.02\n\n")
        monkeypatch.setattr(host, "_CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(host, "_KVM", "/dev/null" if device == "opens" else str(tmp_path / "absent"))
        if device == "forbidden":
            monkeypatch.setattr(host.os, "open", lambda *_: (_ for _ in ()).throw(PermissionError()))

    return describe


@pytest.mark.parametrize(
    ("setting", "flags", "device", "chosen"),
    [
        ("auto", "vmx", "opens", "kvm"),
        ("auto", "svm", "opens", "kvm"),
        ("auto", "", "opens", "tcg"),
        ("auto", "", "absent", "tcg"),
        ("tcg", "vmx", "opens", "tcg"),
    ],
)
def test_kvm_is_used_where_it_really_works(machine, setting, flags, device, chosen):
    machine(flags, device)
    assert host.choose_accel(setting) == chosen
    assert host.clock_khz() == 2_400_010


@pytest.mark.parametrize(
    ("setting", "flags", "device", "remedy"),
    [
        ("auto", "vmx", "forbidden", "usermod -aG kvm"),
        ("auto", "svm", "absent", "modprobe"),
        ("kvm", "", "opens", "firmware"),
    ],
)
def test_a_capable_host_never_falls_to_emulation(machine, monkeypatch, setting, flags, device, remedy):
    machine(flags, device)
    with pytest.raises(SbxError) as refused:
        host.choose_accel(setting)
    monkeypatch.undo()
    assert remedy in refused.value.hint


def test_apparmors_block_is_named_with_its_remedy(tmp_path, monkeypatch):
    blocked = tmp_path / "bwrap"
    blocked.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    blocked.chmod(0o755)
    switch = tmp_path / "apparmor_restrict_unprivileged_userns"
    switch.write_text("1\n")
    monkeypatch.setattr(host, "program", lambda _: str(blocked))
    monkeypatch.setattr(host, "_APPARMOR_SWITCH", switch)
    with pytest.raises(SbxError, match="user namespaces are blocked") as refused:
        host.check_namespaces()
    assert "AppArmor" in refused.value.hint


@pytest.fixture
def without_qemu(folders, tmp_path, monkeypatch):
    for name in ("git", "bwrap", "apt-get"):
        os.symlink(process.find_program(name), tmp_path / name)
    monkeypatch.setattr(process, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_missing_qemu_is_named_with_its_package_and_leaves_nothing(without_qemu, folders):
    said = cli("run", "--", "true", status=125).err
    assert said == "error: qemu-system-x86_64 is not installed\nhint:  sudo apt-get install qemu-system-x86\n"
    assert not list((folders.data / "sandboxes").iterdir())


def test_doctor_goes_on_after_a_failure(without_qemu):
    found = {each["check"]: each for each in cli("doctor", "--json", status=1).json}
    assert (found["qemu"]["status"], found["git"]["status"]) == ("failed", "ok")
    assert "qemu-system-x86" in found["qemu"]["hint"]


def test_a_run_folder_too_deep_for_sockets_is_refused():
    with pytest.raises(SbxError, match="too long"):
        host.check_run_dir(Path("/" + "x" * 80))
