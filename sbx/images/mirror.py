"""Where Debian's packages come from: the user's setting, else this host's apt, else libosinfo's database."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sbx.base import distro, process
from sbx.base.errors import SbxError
from sbx.config.settings import load_settings

# Every distribution packages it, for virt-install.
OSINFO = Path("/usr/share/osinfo/os")


class Mirrors(NamedTuple):
    """Each is empty where there is none."""

    main: str
    security: str


def _from_apt(label: str) -> str:
    try:
        listed = process.run(
            ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Label: {label}"]
        )
    except SbxError:
        return ""
    for uri in listed.stdout.decode().split():
        if uri.startswith("mirror+file:"):
            lines = Path(urlsplit(uri).path).read_text().splitlines()
            uri = next((line.split()[0] for line in lines if line.startswith("http")), "")
        if uri.startswith(("http://", "https://")):
            return uri
    return ""


def _from_osinfo() -> Mirrors:
    for entry in OSINFO.glob("*/debian-testing.xml"):
        if found := re.search(r"<url>(https?://[^<\s]+)/dists/", entry.read_text(encoding="utf-8")):
            return Mirrors(found[1], f"{found[1]}-security")
    return Mirrors("", "")


def find() -> Mirrors:
    chosen, official = load_settings().debian, _from_osinfo()
    main = chosen.mirror or _from_apt("Debian") or official.main
    security = chosen.security_mirror
    if security is None:
        security = _from_apt("Debian-Security") or official.security
    return Mirrors(main.rstrip("/"), security.rstrip("/"))


def require() -> Mirrors:
    mirrors = find()
    if not mirrors.main:
        raise SbxError(
            "nothing on this host says where Debian's packages are",
            f"{distro.install_hint('osinfo-db')}, or `sbx config set debian.mirror URL`",
        )
    return mirrors
