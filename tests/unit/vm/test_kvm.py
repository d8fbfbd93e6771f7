import grp
import os
import pwd
from types import SimpleNamespace

import pytest

from sbx.base import distro
from sbx.base.arch import ARM64, X86_64
from sbx.base.errors import SbxError
from sbx.vm import host as vm_host

USER = pwd.getpwuid(os.geteuid()).pw_name


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(flags, device, wsl=False):
        (tmp_path / "cpuinfo").write_text(f"model name\t: One\nflags\t: fpu {flags}\nbogomips\t: 4800.02\n\n")
        monkeypatch.setattr(vm_host, "CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(vm_host, "DEVICE", "/dev/null" if device == "opens" else str(tmp_path / "absent"))
        monkeypatch.setattr(distro, "is_wsl", lambda: wsl)
        monkeypatch.setattr(vm_host, "native", lambda: X86_64)
        if device in ("opens", "absent"):
            return

        def forbidden(*_):
            raise PermissionError

        found = SimpleNamespace(st_gid=0, st_mode=0o600) if device == "root's" else None
        found = found or SimpleNamespace(st_gid=36, st_mode=0o660)
        monkeypatch.setattr(
            vm_host, "os", SimpleNamespace(**vars(os) | {"open": forbidden, "stat": lambda _: found})
        )
        group = SimpleNamespace(gr_name="kvm", gr_mem=[USER] if device == "joined" else [])
        monkeypatch.setattr(grp, "getgrgid", lambda _: group)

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
    assert vm_host.choose_accel(setting, X86_64) == chosen
    assert vm_host.clock_khz() == 2_400_010


@pytest.mark.parametrize(
    ("setting", "flags", "device", "wsl", "remedy"),
    [
        ("auto", "vmx", "a group's", False, f"sudo usermod -aG kvm {USER}, then log in again"),
        ("auto", "vmx", "joined", False, "after this session began"),
        ("auto", "vmx", "root's", False, f"sudo chown {os.geteuid()} "),
        ("auto", "svm", "absent", False, "modprobe kvm_amd, and check that the firmware"),
        ("kvm", "", "opens", False, "firmware"),
        ("auto", "vmx", "a group's", True, "wsl --shutdown"),
        ("auto", "vmx", "root's", True, "systemd=true"),
        ("auto", "vmx", "absent", True, "modprobe kvm_intel, and list"),
        ("kvm", "", "absent", True, "nestedVirtualization=true"),
    ],
)
def test_a_capable_host_never_falls_to_emulation(machine, setting, flags, device, wsl, remedy):
    machine(flags, device, wsl)
    with pytest.raises(SbxError) as refused:
        vm_host.choose_accel(setting, X86_64)
    assert remedy in refused.value.hint
    assert not (wsl and "firmware" in refused.value.hint)


@pytest.mark.parametrize(
    ("host", "guest", "device", "chosen"),
    [
        (ARM64, ARM64, "opens", "kvm"),
        (ARM64, ARM64, "absent", "tcg"),
        (ARM64, X86_64, "opens", "tcg"),
        (X86_64, ARM64, "opens", "tcg"),
    ],
)
def test_kvm_runs_only_the_hosts_own_architecture(machine, monkeypatch, host, guest, device, chosen):
    machine("vmx" * (host == X86_64), device)
    monkeypatch.setattr(vm_host, "native", lambda: host)
    assert vm_host.choose_accel("auto", guest) == chosen
    if chosen == "tcg":
        with pytest.raises(SbxError, match='accel is "kvm"'):
            vm_host.choose_accel("kvm", guest)


@pytest.mark.parametrize(("table", "lookup"), [(grp, "getgrgid"), (pwd, "getpwuid")])
def test_a_container_may_know_neither_the_devices_group_nor_its_own_user(machine, monkeypatch, table, lookup):
    machine("vmx", "a group's")
    monkeypatch.setattr(table, lookup, {}.__getitem__)
    with pytest.raises(SbxError, match="you may not use") as refused:
        vm_host.choose_accel("auto", X86_64)
    assert "with the group 36" in refused.value.hint
