"""The shell scripts that install an agent in a temporary guest and pack it as a disk image."""

import hashlib
import shlex
from pathlib import Path

from sbx.agents import node
from sbx.agents.profile import Install, Profile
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

# It runs on the image's Node, which finds npm's own semver.
_ENGINES = """\
const fs = require("fs"), path = require("path"), [program, version] = process.argv.slice(1);
const head = Buffer.alloc(256);
fs.readSync(fs.openSync(program), head);
if (!/^#!.*node/.test(head)) process.exit();
for (let folder = fs.realpathSync(program); (folder = path.dirname(folder)) !== "/"; ) {
    const file = `${folder}/package.json`, wanted = fs.existsSync(file) && require(file).engines?.node;
    if (wanted && !require("semver").satisfies(version, wanted)) {
        console.error(`it needs Node ${wanted}, and gets ${version}`);
        process.exit(1);
    }
    if (wanted) break;
}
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
        *(node.package() if install.has_node else ()),
    )
    return f"{name}-{version}-{hashlib.sha256(repr(origin).encode()).hexdigest()[:8]}.img"


def _unpack(wanted: str, *digest: str, into: str = "") -> str:
    package, _, version = wanted.rpartition("@")
    fetch = ["python3", "-c", Path(__file__).with_name("fetch_npm.py").read_text(), package, version, *digest]
    folder = shlex.quote(into or f"node_modules/{package}")
    unpack = f"tar -x -b 128 --no-same-owner --strip-components=1 -C {folder}"
    return f"mkdir -p {folder}\n{shlex.join(fetch)} | {unpack}"


def _fetch_node(install: Install) -> str:
    # Its headers are thousands of files, and a package that is only unpacked compiles nothing.
    skipped = " --exclude=package/include" if install.npm_native else ""
    return f"{_unpack(*node.package(), into=node.UNPACKED)}{skipped}\n{node.USE}"


def _fetch(install: Install, version: str) -> str:
    if install.script is not None:
        return f"bash -euo pipefail -c {shlex.quote(install.script)}"
    if install.pip:
        wanted = shlex.quote(f"{install.pip}=={version}")
        return f'python3 -m venv "$PREFIX"\n"$PREFIX/bin/pip" install -q --no-cache-dir -- {wanted}'
    if install.npm_native:
        packages = [install.npm_native, *install.npm_beside]
        return "\n".join(_unpack(each.replace("{version}", version)) for each in packages)
    wanted = shlex.quote(f"{install.npm}@{version}")
    flags = "--no-audit --no-fund --no-update-notifier --no-package-lock --loglevel=error"
    scripts = "" if install.npm_scripts else " --ignore-scripts"
    return f'npm install --prefix "$PREFIX" {flags}{scripts} -- {wanted}'


def build_script(name: str, install: Install, version: str, programs: dict[str, str]) -> str:
    """Installs at the path where the layer will be mounted, since installers write it into their files."""
    prefix = f"{LAYERS}/{name}"
    lines = [
        "set -euo pipefail",
        f"export PREFIX={shlex.quote(prefix)} VERSION={shlex.quote(version)}",
        'mkdir -p "$PREFIX" && cd "$PREFIX"',
        _fetch_node(install) if install.has_node else "",
        _fetch(install, version),
    ]
    for path in programs.values():
        missing = shlex.quote(f"the installation has no program {path}")
        lines.append(f"chmod +x {shlex.quote('./' + path)} || {{ echo {missing} >&2; exit 1; }}")
    if install.has_node:
        lines.append(node.keep_script(prefix, list(programs.values())))
    return "\n".join([*lines, _PACK])


def trial_script(name: str, agent: Profile) -> str:
    """Many agents print their help even on a Node that they cannot work on, so their package is read too."""
    assert agent.install
    prefix = f"{LAYERS}/{name}"
    its_node = shlex.quote(f"{prefix}/{node.PROGRAM}" if agent.install.has_node else "node")
    lines = ["set -e", "commands=$(mktemp -d)", f"version=$({its_node} --version)"]
    for command, path in agent.programs.items():
        program = shlex.quote(f"{prefix}/{path}")
        lines.append(f'node -e {shlex.quote(_ENGINES)} {program} "$version"')
        lines.append(f'ln -s {program} "$commands"/{shlex.quote(command)}')
    return "\n".join([*lines, 'PATH="$commands:$PATH"', shlex.join([*agent.command, *agent.install.check])])


def latest_script(install: Install) -> str:
    """Prints the newest version of an npm or pip package."""
    if install.npm:
        return f"npm view --no-update-notifier -- {shlex.quote(install.npm)} version"
    listing = f"python3 -m pip index versions -- {shlex.quote(install.pip or '')}"
    return f"set -o pipefail; {listing} | sed -n '1s/.*(\\(.*\\))/\\1/p'"
