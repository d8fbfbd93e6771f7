"""The shell scripts that install an agent in a temporary guest and pack it as a disk image."""

import hashlib
import shlex
from pathlib import Path

from sbx.agents.profile import Install
from sbx.arch import X86_64
from sbx.config.settings import guest_arch

LAYERS = "/opt/sbx/layers"
IMAGE = "/var/tmp/layer.img"
MAX_IMAGE = (4 << 30) - (1 << 20)

# No journal and no checksums: the image is never written to again, and both cost time under emulation.
_PACK = f"""\
chmod -R a+rX,go-w,ug-s "$PREFIX"
files=$(find "$PREFIX" | wc -l)
size=$(du -sk "$PREFIX" | cut -f1)
mke2fs -q -t ext4 -b 4096 -m 0 -O ^has_journal,^metadata_csum,^resize_inode -N $((files + 64)) \\
    -d "$PREFIX" {IMAGE} $((size + size / 50 + files + 8192))k
"""


def file_name(name: str, install: Install, version: str) -> str:
    """The layer's file name, which changes whenever its contents would."""
    origin = (
        install.npm,
        install.npm_native,
        install.npm_scripts,
        install.pip,
        install.script,
        *install.npm_beside,
        *([] if guest_arch() == X86_64 else [guest_arch().name]),
    )
    return f"{name}-{version}-{hashlib.sha256(repr(origin).encode()).hexdigest()[:8]}.img"


def _unpack(wanted: str) -> str:
    package, _, version = wanted.rpartition("@")
    fetch = ["python3", "-c", Path(__file__).with_name("fetch_npm.py").read_text(), package, version]
    folder = shlex.quote(f"node_modules/{package}")
    unpack = f"tar -x -b 128 --no-same-owner --strip-components=1 -C {folder}"
    return f"mkdir -p {folder}\n{shlex.join(fetch)} | {unpack}"


def _fetch(install: Install, version: str) -> str:
    if install.script is not None:
        return f"bash -euo pipefail -c {shlex.quote(install.script)}"
    if install.pip:
        wanted = shlex.quote(f"{install.pip}=={version}")
        return f'python3 -m venv "$PREFIX"\n"$PREFIX/bin/pip" install -q --no-cache-dir -- {wanted}'
    if install.npm_native:
        return "\n".join(
            map(_unpack, [install.npm_native.replace("{version}", version), *install.npm_beside])
        )
    wanted = shlex.quote(f"{install.npm}@{version}")
    flags = "--no-audit --no-fund --no-update-notifier --no-package-lock --loglevel=error"
    scripts = "" if install.npm_scripts else " --ignore-scripts"
    return f'npm install --prefix "$PREFIX" {flags}{scripts} -- {wanted}'


def build_script(name: str, install: Install, version: str, programs: dict[str, str]) -> str:
    """Installs at the path where the layer will be mounted, since installers write it into their files."""
    lines = [
        "set -euo pipefail",
        f"export PREFIX={shlex.quote(f'{LAYERS}/{name}')} VERSION={shlex.quote(version)}",
        'mkdir -p "$PREFIX" && cd "$PREFIX"',
        _fetch(install, version),
    ]
    for path in programs.values():
        missing = shlex.quote(f"the installation has no program {path}")
        lines.append(f"chmod +x {shlex.quote('./' + path)} || {{ echo {missing} >&2; exit 1; }}")
    return "\n".join([*lines, _PACK])


def latest_script(install: Install) -> str:
    """Prints the newest version of an npm or pip package."""
    if install.npm:
        return f"npm view --no-update-notifier -- {shlex.quote(install.npm)} version"
    listing = f"python3 -m pip index versions -- {shlex.quote(install.pip or '')}"
    return f"set -o pipefail; {listing} | sed -n '1s/.*(\\(.*\\))/\\1/p'"
