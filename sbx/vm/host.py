"""What this host can do. Start-up and `sbx doctor` share these checks."""

import hashlib
import os
import pwd
import re
import shutil
from pathlib import Path
from typing import Literal

from sbx import process
from sbx.config.units import show_size
from sbx.errors import SbxError, disk_full
from sbx.state import files, paths

Accel = Literal["kvm", "tcg"]

QEMU = "qemu-system-x86_64"
TCG_NOTICE = "Using software emulation (TCG): it is slow, and QEMU does not count it as a security boundary."

# A socket's path holds 107 bytes, and libvirt puts its monitor this far down.
_LONGEST_RUN_DIR = 107 - len("/v/lib/qemu/domain-99-sbx/monitor.sock")
_KVM = "/dev/kvm"
_CPUINFO = Path("/proc/cpuinfo")
_APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# Debian and Ubuntu, Fedora, Arch.
_PACKAGES = {
    QEMU: ("qemu-system-x86", "qemu-kvm-core", "qemu-base"),
    "qemu-img": ("qemu-utils", "qemu-img", "qemu-img"),
    "bwrap": ("bubblewrap",) * 3,
    "setpriv": ("util-linux",) * 3,
    "mmdebstrap": ("mmdebstrap",) * 3,
    "newuidmap": ("uidmap", "shadow-utils", "shadow"),
    "libvirt's QEMU driver": ("libvirt-daemon-driver-qemu", "libvirt-daemon-driver-qemu", "libvirt"),
    "libvirt's file storage": ("libvirt-daemon", "libvirt-daemon-driver-storage-core", "libvirt"),
    "Debian's archive keyring": ("debian-archive-keyring", "debian-keyring", "debian-archive-keyring"),
}


def missing(what: str) -> SbxError:
    installers = ("apt-get install", "dnf install", "pacman -S")
    known = [n for n, command in enumerate(installers) if shutil.which(command.split()[0])] or [0]
    return SbxError(f"{what} is not installed", f"sudo {installers[known[0]]} {_PACKAGES[what][known[0]]}")


def program(name: str) -> str:
    try:
        return process.find_program(name)
    except SbxError:
        raise missing(name) from None


def check_programs() -> None:
    if os.uname().machine != "x86_64":
        raise SbxError(f"sbx cannot run on {os.uname().machine}", "use an x86-64 Linux host")
    for name in (QEMU, "qemu-img", "bwrap", "setpriv"):
        program(name)


def check_namespaces() -> None:
    probe = [program("bwrap"), "--unshare-user", "--unshare-net", "--ro-bind", "/", "/", "/bin/true"]
    done = process.run(probe, check=False)
    if not done.returncode:
        return
    if _APPARMOR_SWITCH.exists() and _APPARMOR_SWITCH.read_text().strip() == "1":
        hint = f"AppArmor forbids them; allow them with `sudo sysctl kernel.{_APPARMOR_SWITCH.name}=0`"
    else:
        hint = (
            "allow them with `sudo sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1`"
        )
    raise process.failure("user namespaces are blocked, so QEMU cannot be confined: bwrap", done.stderr, hint)


def check_builder(keyring: Path) -> None:
    """What building an image needs, beyond running one."""
    program("mmdebstrap")
    if not keyring.exists():
        raise missing("Debian's archive keyring")
    check_namespaces()
    if os.geteuid() == 0:
        return
    program("newuidmap")
    user = pwd.getpwuid(os.geteuid()).pw_name
    for table in (Path("/etc/subuid"), Path("/etc/subgid")):
        lines = table.read_text().splitlines() if table.exists() else []
        if not any(line.partition(":")[0] in (user, str(os.geteuid())) for line in lines):
            raise SbxError(
                f"{user} has no range in {table}, which building the image without root needs",
                f"sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 {user}",
            )


def free_space(folder: Path) -> int:
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize


def check_space(folder: Path, needed: int) -> None:
    if (free := free_space(folder)) < needed:
        raise disk_full(f": {folder} has {show_size(free)} free, and this needs {show_size(needed)}")


def _cpu() -> dict[str, str]:
    with _CPUINFO.open() as info:
        lines = iter(info.readline, "\n")
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def choose_accel(setting: str) -> Accel:
    """Only a host without hardware virtualisation falls back. There /dev/kvm can open and be useless."""
    if setting == "tcg":
        return "tcg"
    if not {"vmx", "svm"} & set(_cpu().get("flags", "").split()):
        if setting == "auto":
            return "tcg"
        raise SbxError(
            'accel is "kvm", but this CPU offers no hardware virtualisation',
            "turn it on in the firmware (or nested virtualisation, in a VM), or `sbx config set accel auto`",
        )
    try:
        os.close(os.open(_KVM, os.O_RDWR))
    except PermissionError:
        raise SbxError(f"you may not use {_KVM}", "sudo usermod -aG kvm $USER, then log in again") from None
    except OSError as error:
        raise SbxError(
            f"this CPU can virtualise, but {_KVM} cannot be opened: {error.strerror}",
            "sudo modprobe kvm_intel (or kvm_amd), and check that the firmware allows virtualisation",
        ) from None
    return "kvm"


def cpu_identity(accel: Accel) -> str:
    """Saved memory needs a CPU with the same features, or under emulation one with the same clock."""
    cpu = _cpu()
    features = cpu.get("flags") if accel == "kvm" else ""
    return hashlib.sha256(f"{cpu.get('model name')} {features}".encode()).hexdigest()[:16]


def clock_khz() -> int:
    """The rate of the time-stamp counter. On x86, Linux derives its BogoMIPS from it."""
    return round(float(_cpu().get("bogomips", 0)) * 500)


def check_run_dir(run_dir: Path) -> None:
    if len(os.fsencode(run_dir)) > _LONGEST_RUN_DIR:
        raise SbxError(
            f"{run_dir.parent} is too long a path for sockets", "set SBX_RUNTIME_DIR to a short one"
        )


def qemu_cache() -> Path:
    """What has been learnt about this very QEMU."""
    return paths.private(paths.cache_dir() / "qemu" / qemu_identity())


def qemu_version() -> str:
    """Major and minor."""
    noted = qemu_cache() / "version"
    if not noted.exists():
        said = process.run([QEMU, "--version"]).stdout.decode()
        files.write_atomic(noted, re.findall(r"\d+\.\d+", said)[0].encode())
    return noted.read_text()


def qemu_identity() -> str:
    """Changes whenever QEMU is upgraded."""
    found = os.stat(program(QEMU))
    return hashlib.sha256(f"{program(QEMU)} {found.st_size} {found.st_mtime_ns}".encode()).hexdigest()[:16]
