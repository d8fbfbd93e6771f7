"""Runs in the installing guest, as `python3 -c SOURCE PACKAGE VERSION [DIGEST]`: prints a package's tar file.

An agent's native package is a few hundred megabytes with no dependency and no script. npm would store, hash
and unpack it several times over, which takes minutes under emulation.
"""

import base64
import hashlib
import json
import sys
import zlib
from pathlib import Path
from typing import IO, Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

NPMRC = Path("/etc/npmrc")
DEFAULTS = Path("/etc/sbx/registries.json")
_TIMEOUT = 300


def registry_for(package: str) -> str:
    lines = NPMRC.read_text().splitlines() if NPMRC.exists() else []
    settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
    chosen = settings.get(f"{package.partition('/')[0]}:registry") or settings.get("registry")
    return str(chosen or json.loads(DEFAULTS.read_bytes())["npm"][0]).rstrip("/")


def distribution(package: str, version: str) -> Any:
    url = f"{registry_for(package)}/{package.replace('/', '%2f')}"
    accept = "application/vnd.npm.install-v1+json, application/json"
    with urlopen(Request(url, headers={"Accept": accept}), timeout=_TIMEOUT) as answer:
        versions = json.load(answer)["versions"]
    if version not in versions:
        raise ValueError("the registry has no such version")
    return versions[version]["dist"]


def fetch(package: str, version: str, tar: IO[bytes], pinned: str = "") -> None:
    """Raises if the download is not what was pinned, or else what the registry promised, after writing it."""
    dist = distribution(package, version)
    promised = [each for each in (pinned or dist.get("integrity", "")).split() if each.startswith("sha512-")]
    # Some mirrors keep only the older checksum.
    digest = hashlib.sha512() if promised else hashlib.sha1()
    expected = base64.b64decode(promised[0][7:]) if promised else bytes.fromhex(dist["shasum"])
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    with urlopen(dist["tarball"], timeout=_TIMEOUT) as download:
        while chunk := download.read(256 * 1024):
            digest.update(chunk)
            tar.write(inflater.decompress(chunk))
    if digest.digest() != expected:
        whose = "the pinned" if pinned else "the registry's"
        raise ValueError(f"the download does not match {whose} checksum")


if __name__ == "__main__":
    try:
        fetch(sys.argv[1], sys.argv[2], sys.stdout.buffer, *sys.argv[3:])
    except HTTPError as refusal:
        sys.exit(f"{refusal.url}: {refusal} {refusal.read(300).decode(errors='replace')}")
    except (OSError, ValueError, KeyError, zlib.error) as error:
        sys.exit(f"{sys.argv[1]}@{sys.argv[2]}: {error}")
