"""Where this host gets Debian's packages, by apt's own account."""

from pathlib import Path
from urllib.parse import urlsplit

from sbx import process
from sbx.errors import SbxError


def debian_mirror(label: str = "Debian") -> str | None:
    """None on a host that does not use Debian's archive. mmdebstrap then picks its own default."""
    try:
        listed = process.run(
            ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Label: {label}"]
        )
    except SbxError:
        return None
    for uri in listed.stdout.decode().split():
        if uri.startswith("mirror+file:"):
            lines = Path(urlsplit(uri).path).read_text().splitlines()
            uri = next((line.split()[0] for line in lines if line.startswith("http")), "")
        if uri.startswith(("http://", "https://")):
            return uri.rstrip("/")
    return None


def apt_sources(suite: str) -> str:
    """A sources.list for `suite` on this host's mirrors, or "" where it has none."""
    main, security = debian_mirror(), debian_mirror("Debian-Security")
    if main is None:
        return ""
    lines = [(main, suite), (main, f"{suite}-updates"), (security, f"{suite}-security")]
    return "".join(f"deb {uri} {name} main\n" for uri, name in lines if uri)
