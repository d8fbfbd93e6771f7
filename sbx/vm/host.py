"""What this host can do. Start-up and `sbx doctor` share these checks."""

import grp
import hashlib
import importlib.util
import os
import pwd
import re
import shutil
import stat
from pathlib import Path
from typing import Literal

from sbx.base import distro, files, paths, process
from sbx.base.arch import ARM64, Arch, native
from sbx.base.errors import SbxError, disk_full
from sbx.base.values import show_size

Accel = Literal["kvm", "tcg"]

TCG_NOTICE = "Using software emulation (TCG): it is slow, and QEMU does not count it as a security boundary."

DEVICE = "/dev/kvm"
CPUINFO = Path("/proc/cpuinfo")
_RESTART_WSL = "then run `wsl --shutdown` in Windows"
_SPACE_TO_BUILD = 4 << 30
SYSCTL = Path("/proc/sys")
_BWRAP_PROFILE = Path("/usr/share/apparmor/extra-profiles/bwrap-userns-restrict")


def check_programs(guest: Arch) -> None:
    for name in (native().qemu, guest.qemu, "qemu-img", "bwrap", "setpriv"):
        distro.program(name)
    check_libvirt()


def check_libvirt() -> None:
    if importlib.util.find_spec("libvirt") is None:
        raise SbxError(
            "libvirt-python is not installed, so sandboxes cannot run on this machine",
            "install sbx again with libvirt's headers present, or use another: sbx --host ssh://HOST run",
        )


def check_namespaces() -> None:
    """Says why a jail cannot start, if the reason is that bubblewrap gets no user namespace."""
    probe = [distro.program("bwrap"), "--unshare-user", "--unshare-net", "--unshare-pid"]
    probe += ["--ro-bind", "/", "/", "/bin/sh", "-c", ":"]
    if (done := process.run(probe, check=False)).returncode:
        what = "user namespaces are blocked, so QEMU cannot be confined: bwrap"
        raise process.failure(what, done.stderr, _how_to_allow_namespaces())


def _sysctl(name: str) -> str | None:
    path = SYSCTL / name.replace(".", "/")
    return path.read_text().strip() if path.exists() else None


def _how_to_allow_namespaces() -> str:
    for name, value in (("user.max_user_namespaces", 15000), ("kernel.unprivileged_userns_clone", 1)):
        if _sysctl(name) == "0":
            return f"echo {name}={value} | sudo tee /etc/sysctl.d/60-userns.conf && sudo sysctl --system"
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        steps = [] if _BWRAP_PROFILE.exists() else [distro.install_hint("bwrap's AppArmor profile")]
        steps += [f"sudo install -m 644 {_BWRAP_PROFILE} /etc/apparmor.d/"]
        steps += [f"sudo apparmor_parser -r /etc/apparmor.d/{_BWRAP_PROFILE.name}"]
        return f"AppArmor's own profile allows them to bwrap alone: {' && '.join(steps)}"
    return "run sbx on the host itself, not in a container, or ask whoever set this host's security policy"


def check_builder() -> None:
    """What building an image needs."""
    for name in ("tar", "qemu-img"):
        distro.program(name)
    check_namespaces()
    check_space(paths.cache_dir(), _SPACE_TO_BUILD)


def free_space(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def check_space(folder: Path, needed: int) -> None:
    if (free := free_space(folder)) < needed:
        raise disk_full(f": {folder} has {show_size(free)} free, and this needs {show_size(needed)}")


def qemu_cache() -> Path:
    """A cache folder for this exact QEMU binary."""
    return paths.private(paths.cache_dir() / "qemu" / qemu_identity())


def qemu_version() -> str:
    """Major and minor."""
    noted = qemu_cache() / "version"
    if not noted.exists():
        said = process.run([native().qemu, "--version"]).stdout.decode()
        files.write_atomic(noted, re.findall(r"\d+\.\d+", said)[0].encode())
    return noted.read_text()


def qemu_identity() -> str:
    """Changes whenever QEMU is upgraded."""
    found = os.stat(path := distro.program(native().qemu))
    return hashlib.sha256(f"{path} {found.st_size} {found.st_mtime_ns}".encode()).hexdigest()[:16]


def has_memory_for(size: int) -> bool:
    """Whether the host can give that much now, and keep some for itself."""
    available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return int(available) << 10 >= size + (512 << 20)


def _cpu() -> dict[str, str]:
    with CPUINFO.open() as info:
        lines = iter(info.readline, "\n")
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def how_to_enable() -> str:
    """For a CPU that shows no hardware virtualisation."""
    if distro.is_wsl():
        return f"on Windows 11, put nestedVirtualization=true under [wsl2] in .wslconfig, {_RESTART_WSL}"
    return "turn virtualisation on in the firmware (or nested virtualisation, in a VM)"


def _how_to_get_access() -> str:
    # Not an ACL, which udev clears whenever a virtual machine starts.
    device, own_it = os.stat(DEVICE), f"sudo chown {os.geteuid()} {DEVICE}"
    try:
        user, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(device.st_gid)
    except KeyError:
        return f"{own_it}, or start this container with the group {device.st_gid}"
    if not device.st_gid or not device.st_mode & stat.S_IWGRP:
        # Without udev, nothing hands the device to a group.
        if distro.is_wsl():
            join = f"sudo usermod -aG kvm {user}"
            return f"{join}, put systemd=true under [boot] in /etc/wsl.conf, {_RESTART_WSL}"
        return own_it
    again = _RESTART_WSL if distro.is_wsl() else "then log in again"
    if user in group.gr_mem:
        return f'you joined the group "{group.gr_name}" after this session began: end it, {again}'
    return f"sudo usermod -aG {group.gr_name} {user}, {again}"


def choose_accel(setting: str, guest: Arch) -> Accel:
    """Falls back to TCG only if the CPU has no virtualisation, or is not the guest's kind."""
    if setting == "tcg" or (setting == "auto" and guest != native()):
        return "tcg"
    if guest != native():
        raise SbxError(f'accel is "kvm", which cannot run {guest.name} here', "sbx config set accel auto")
    flags = _cpu().get("flags", "").split()
    # On x86, /dev/kvm may open without it. On arm64 no flag shows it, and KVM is built into the kernel.
    if not (os.path.exists(DEVICE) if guest == ARM64 else {"vmx", "svm"} & set(flags)):
        if setting == "auto":
            return "tcg"
        raise SbxError(
            'accel is "kvm", but this CPU offers no hardware virtualisation',
            f"{how_to_enable()}, or `sbx config set accel auto`",
        )
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except PermissionError:
        raise SbxError(f"you may not use {DEVICE}", _how_to_get_access()) from None
    except OSError as error:
        if guest == ARM64:
            raise
        module = "kvm_intel" if "vmx" in flags else "kvm_amd"
        also = (
            f"list {module} in /etc/modules"
            if distro.is_wsl()
            else "check that the firmware allows virtualisation"
        )
        raise SbxError(
            f"this CPU can virtualise, but {DEVICE} cannot be opened: {error.strerror}",
            f"sudo modprobe {module}, and {also}",
        ) from None
    return "kvm"


def _model(cpu: dict[str, str]) -> str:
    return str(
        cpu.get("model name") or [cpu.get(f"CPU {key}") for key in ("implementer", "part", "revision")]
    )


def describe_cpu() -> str:
    """Its model, and what it says about virtualisation. "hypervisor" means that the host is a VM itself."""
    cpu = _cpu()
    flags = [flag for flag in ("vmx", "svm", "hypervisor") if flag in cpu.get("flags", "").split()]
    return ", ".join([_model(cpu), *flags])


def cpu_identity(accel: Accel) -> str:
    """Saved memory needs a CPU with the same features, or under emulation one with the same clock."""
    cpu = _cpu()
    features = cpu.get("flags", cpu.get("Features")) if accel == "kvm" else ""
    return hashlib.sha256(f"{_model(cpu)} {features}".encode()).hexdigest()[:16]


def clock_khz() -> int:
    """The rate of the time-stamp counter. On x86, Linux derives its BogoMIPS from it."""
    return round(float(_cpu().get("bogomips", 0)) * 500)
