"""What differs between Linux distributions: the names of packages, and how to install them."""

import os
import platform
import re

from sbx.base import paths, process
from sbx.base.errors import SbxError

# In the order of the table's columns.
_INSTALLERS = {
    "debian": "apt-get install",
    "fedora": "dnf install",
    "arch": "pacman -S",
    "suse": "zypper install",
}


def family() -> str | None:
    """By /etc/os-release alone: a Fedora that has apt installed is still Fedora."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    names = f"{release['ID']} {release.get('ID_LIKE', '')}".replace("ubuntu", "debian").split()
    return next((name for name in names if name in _INSTALLERS), None)


def is_wsl() -> bool:
    return "microsoft" in os.uname().release.lower()


def install_hint(need: str) -> str:
    table = (paths.shipped("profiles") / "host-packages.txt").read_text(encoding="utf-8")
    row = next(line for line in table.splitlines() if line.startswith(f"{need} |")).split("|")
    packages = {
        name: re.sub(r":\S+", "", cell).strip() for name, cell in zip(_INSTALLERS, row[2:], strict=False)
    }
    if (found := family()) and packages[found]:
        return f"sudo {_INSTALLERS[found]} {packages[found]}"
    return f"install it; Debian calls the package {packages['debian']}"


def missing(need: str, reason: str = "", otherwise: str = "") -> SbxError:
    """`reason` says why it is needed, and `otherwise` how to do without it."""
    message = ", ".join(filter(None, (f"{need} is not installed", reason)))
    return SbxError(message, "; ".join(filter(None, (install_hint(need), otherwise))))


def program(name: str, reason: str = "", otherwise: str = "") -> str:
    try:
        return process.find_program(name)
    except SbxError:
        raise missing(name, reason, otherwise) from None
