"""What this host can do. Start-up and `sbx doctor` share these checks."""

import hashlib
import importlib.util
import os
import re
import shutil
from pathlib import Path

from sbx import distro, process
from sbx.arch import Arch, native
from sbx.config.units import show_size
from sbx.errors import SbxError, disk_full
from sbx.state import files, paths

_SPACE_TO_BUILD = 4 << 30
SYSCTL = Path("/proc/sys")
_BWRAP_PROFILE = Path("/usr/share/apparmor/extra-profiles/bwrap-userns-restrict")


def program(name: str) -> str:
    try:
        return process.find_program(name)
    except SbxError:
        raise distro.missing(name) from None


def check_programs(guest: Arch) -> None:
    for name in (native().qemu, guest.qemu, "qemu-img", "bwrap", "setpriv"):
        program(name)
    check_libvirt()


def check_libvirt() -> None:
    if importlib.util.find_spec("libvirt") is None:
        raise SbxError(
            "libvirt-python is not installed, so sandboxes cannot run on this machine",
            "install sbx again with libvirt's headers present, or use another: sbx --host ssh://HOST run",
        )


def check_namespaces() -> None:
    """Says why a jail cannot start, if the reason is that bubblewrap gets no user namespace."""
    probe = [program("bwrap"), "--unshare-user", "--unshare-net", "--unshare-pid"]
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
        program(name)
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
    found = os.stat(path := program(native().qemu))
    return hashlib.sha256(f"{path} {found.st_size} {found.st_mtime_ns}".encode()).hexdigest()[:16]


def has_memory_for(size: int) -> bool:
    """Whether the host can give that much now, and keep some for itself."""
    available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return int(available) << 10 >= size + (512 << 20)
