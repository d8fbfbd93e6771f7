"""Installing an agent: once per version, in a temporary guest, into a disk image that sandboxes share.

A package's install scripts run in that guest, so the image is hostile. The host only stores it.
"""

import hashlib
import io
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from sbx.agents.profile import VERSION, Install, Profile
from sbx.agents.settings_file import fill
from sbx.base import events, paths
from sbx.base.arch import X86_64
from sbx.base.errors import SbxError
from sbx.base.files import locked, staging, sync
from sbx.base.process import Completed, failure
from sbx.base.text import one_line
from sbx.base.values import show_duration, show_size
from sbx.config.options import Options
from sbx.config.settings import guest_arch
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.step import Builder
from sbx.vm import disks
from sbx.vm.calls import start_machine

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

LAYERS = "/opt/sbx/layers"
IMAGE = "/var/tmp/layer.img"
MAX_IMAGE = (4 << 30) - (1 << 20)
_TIMEOUT = 3600
_TRIAL_TIMEOUT = 600

# An agent brings this Node in its layer. It is on no PATH, so the project keeps its own.
# Debian's is too old for many agents, and Node's makers publish to no package registry. These packages hold
# their release builds. Before changing a digest, compare bin/node with the release's. Node 25 and later need
# libatomic, which slim containers lack.
NODE_VERSION = "24.22.1"
_DIGESTS = {
    "x86-64": "ogMoFZRQLCX7VpzQAtfs7q0DVFa7D79LKhmttHZNGJrz0Yp5/LtU0MISM7gvThSo6AbVelac9uVu9Jfm1464ow==",
    "arm64": "1uD+Qvcu14ZJ6JVhsAiOeAiCQI0Nnu+y60VJnwhq8nGr+1l7XKFnNlZ42f619d+h5UzRQtO3pwpBEM2FYR/83Q==",
}

# In the installing guest, with the headers that native modules are compiled against.
NODE_UNPACKED = "/var/tmp/node"
# Debian's npm finds its own modules through a path that only Debian's Node has built in. Its node-gyp links
# native modules to that Node's library, which crashes in another Node, so an empty one takes its place.
USE_NODE = f"""\
echo '!<arch>' >{NODE_UNPACKED}/libnode.a
export PATH="{NODE_UNPACKED}/bin:$PATH" NODE_PATH=/usr/share/nodejs
export npm_config_nodedir={NODE_UNPACKED} LDFLAGS=-L{NODE_UNPACKED}"""

# In the layer.
NODE_PROGRAM = ".node/node"
_LAUNCHER = ".node/launch"
# The layer is also mounted in containers. One with musl cannot run this build, but may have its own.
_LAUNCH = """\
#!/bin/sh
if "${0%/*}/node" --version >/dev/null 2>&1; then exec "${0%/*}/node" "$@"; fi
if command -v node >/dev/null; then exec node "$@"; fi
echo "${1##*/} cannot run in this container: add node to it, or use an image with glibc and libstdc++" >&2
exit 127
"""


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


def _node_package() -> tuple[str, str]:
    """As name@version, and its digest."""
    return f"node-linux-{guest_arch().npm}@{NODE_VERSION}", f"sha512-{_DIGESTS[guest_arch().name]}"


def keep_node_script(prefix: str, programs: list[str]) -> str:
    """Moves it into the layer, and names it in the first line of each program that is a Node script."""
    launcher = f"{prefix}/{_LAUNCHER}"
    edit = rf"1s,^#! *(\S*/env +(-S +)?)?(\S*/)?node(js)?(( .*)|\r?)$,#!\1{launcher}\6,"
    return f"""\
mkdir .node
mv {NODE_UNPACKED}/bin/node {NODE_UNPACKED}/LICENSE .node
printf %s {shlex.quote(_LAUNCH)} >{_LAUNCHER}
chmod +x {_LAUNCHER}
for program in {shlex.join(f"./{each}" for each in programs)}; do
    if cmp -sn 2 "$program" <(echo '#!'); then sed -Ei --follow-symlinks {shlex.quote(edit)} "$program"; fi
done"""


def layer_file_name(name: str, install: Install, version: str) -> str:
    """The layer's file name, which changes whenever its contents would."""
    origin = (
        install.npm,
        install.npm_native,
        install.npm_scripts,
        install.pip,
        install.script,
        *install.npm_beside,
        *([] if guest_arch() == X86_64 else [guest_arch().name]),
        *(_node_package() if install.has_node else ()),
    )
    return f"{name}-{version}-{hashlib.sha256(repr(origin).encode()).hexdigest()[:8]}.img"


def _unpack(wanted: str, *digest: str, into: str = "") -> str:
    package, _, version = wanted.rpartition("@")
    fetch = ["python3", "-c", Path(__file__).with_name("fetch_npm.py").read_text(), package, version, *digest]
    folder = shlex.quote(into or f"node_modules/{package}")
    unpack = f"tar -x -b 128 --no-same-owner --strip-components=1 -C {folder}"
    return f"mkdir -p {folder}\n{shlex.join(fetch)} | {unpack}"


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


def _build_script(name: str, install: Install, version: str, programs: dict[str, str]) -> str:
    """Installs at the path where the layer will be mounted, since installers write it into their files."""
    prefix = f"{LAYERS}/{name}"
    lines = [
        "set -euo pipefail",
        f"export PREFIX={shlex.quote(prefix)} VERSION={shlex.quote(version)}",
        'mkdir -p "$PREFIX" && cd "$PREFIX"',
    ]
    if install.has_node:
        # Its headers are thousands of files, and a package that is only unpacked compiles nothing.
        skipped = " --exclude=package/include" if install.npm_native else ""
        lines += [_unpack(*_node_package(), into=NODE_UNPACKED) + skipped, USE_NODE]
    lines.append(_fetch(install, version))
    for path in programs.values():
        missing = shlex.quote(f"the installation has no program {path}")
        lines.append(f"chmod +x {shlex.quote('./' + path)} || {{ echo {missing} >&2; exit 1; }}")
    if install.has_node:
        lines.append(keep_node_script(prefix, list(programs.values())))
    return "\n".join([*lines, _PACK])


def _trial_script(name: str, agent: Profile) -> str:
    """Many agents print their help even on a Node that they cannot work on, so their package is read too."""
    assert agent.install
    prefix = f"{LAYERS}/{name}"
    its_node = shlex.quote(f"{prefix}/{NODE_PROGRAM}" if agent.install.has_node else "node")
    lines = ["set -e", "commands=$(mktemp -d)", f"version=$({its_node} --version)"]
    for command, path in agent.programs.items():
        program = shlex.quote(f"{prefix}/{path}")
        lines.append(f'node -e {shlex.quote(_ENGINES)} {program} "$version"')
        lines.append(f'ln -s {program} "$commands"/{shlex.quote(command)}')
    return "\n".join([*lines, 'PATH="$commands:$PATH"', shlex.join([*agent.command, *agent.install.check])])


def _latest_script(install: Install) -> str:
    """Prints the newest version of an npm or pip package."""
    if install.npm:
        return f"npm view --no-update-notifier -- {shlex.quote(install.npm)} version"
    listing = f"python3 -m pip index versions -- {shlex.quote(install.pip or '')}"
    return f"set -o pipefail; {listing} | sed -n '1s/.*(\\(.*\\))/\\1/p'"


class _BoundedFile(io.BufferedWriter):
    def write(self, data: "ReadableBuffer", /) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_IMAGE:
            raise SbxError(f"the installation is larger than {show_size(MAX_IMAGE)}", "install less")
        return super().write(data)


def layer_path(name: str, install: Install, version: str) -> Path:
    return paths.private(paths.cache_dir() / "layers") / layer_file_name(name, install, version)


def _run(guest: SandboxRecord, script: str, what: str, stdout: _BoundedFile | None = None) -> bytes:
    done = run_in_guest(
        guest, ["bash", "-c", script], user="root", cwd="/", stdout=stdout, timeout=_TIMEOUT, helper="install"
    )
    if done.status:
        lines = done.stderr.splitlines()
        # npm ends every failure with where its log is, in a guest that is about to go.
        if b"npm" in done.stderr[:4]:
            lines = [line for line in lines if len(line.split()) > 2 and b"log" not in line][:3]
        hint = "check the package and version in `sbx profile show`, and that this host reaches its registry"
        raise failure(what, b"\n".join(lines), hint)
    return done.stdout


def ensure_layer(name: str, agent: Profile, version: str, builder: Builder) -> Path:
    assert agent.install
    path = layer_path(name, agent.install, version)
    if path.exists():
        return path
    lock = path.with_name(f".{path.name}.lock")
    with locked(lock, lambda: events.notice(f"Waiting for another sbx to install {name}...")):
        if path.exists():
            return path
        events.notice(f"Installing {name} {version} in a temporary sandbox, once for this version...")
        began = time.monotonic()
        options = Options(workspace="none", preset=["packages"], allow=agent.install.allow)
        with builder(options, f"install-{name}") as guest:
            _run(guest, _build_script(name, agent.install, version, agent.programs), f"installing {name}")
            with staging(path) as draft:
                with _BoundedFile(io.FileIO(draft, "w")) as file:
                    _run(guest, f"cat {IMAGE}", f"copying {name} out", file)
                sync(draft)
                draft.chmod(0o444)
        size, took = show_size(path.stat().st_size), show_duration(time.monotonic() - began)
        events.notice(f"Installed {name} {version}: {size} in {took}.")
    return path


def attach_layer(sandbox: SandboxRecord, name: str, agent: Profile, version: str, builder: Builder) -> None:
    """The sandbox keeps its own link to a layer, so a wiped cache needs no new installation."""
    assert agent.install
    if disks.wanted_slots(sandbox).get(name) != layer_file_name(name, agent.install, version):
        disks.want_slots(sandbox, name, ensure_layer(name, agent, version, builder))


def try_version(name: str, agent: Profile, version: str, builder: Builder) -> None:
    """Install it, and start it as a sandbox would: from its read-only layer, as the ordinary user."""
    assert agent.install
    layer = ensure_layer(name, agent, version, builder)
    events.notice(f"Trying {name} {version}...")
    with builder(Options(workspace="none"), f"try-{name}") as guest:
        disks.want_slots(guest, name, layer)
        start_machine(guest)
        argv = ["bash", "-c", _trial_script(name, agent)]
        env = fill(agent.env, {"workspace": guest.guest_root})
        done = run_in_guest(guest, argv, env=env, timeout=_TRIAL_TIMEOUT, helper="install")
    if done.status:
        tried = shlex.join([*agent.command, *agent.install.check])
        raise SbxError(
            f"{name} {version} is not pinned, since `{tried}` fails: {failure_cause(done)}",
            "choose another version with --to, or another test with install.check in the profile",
        )


def failure_cause(done: Completed) -> str:
    """Node and Python put the error amid a stack trace. Others put it before their usage text, or last."""
    lines = (done.stderr or done.stdout).decode(errors="replace").splitlines()
    lines = [one_line(line.strip(), 500) for line in lines if line.strip()]
    if errors := [line for line in lines if re.match(r"[\w.]*Error\b", line)]:
        return errors[-1]
    if len(lines) > 6:
        lines[3:-3] = ["..."]
    return " ".join(lines) or f"exit status {done.status}"


def latest_versions(wanted: dict[str, Install], builder: Builder) -> dict[str, str]:
    """Asked in a guest: the host needs no npm, and the answer comes from the registry that will be used."""
    found = {}
    with builder(Options(workspace="none", preset=["packages"]), "versions") as guest:
        for name, install in wanted.items():
            said = _run(guest, _latest_script(install), f"looking up {name}").decode(errors="replace")
            if not VERSION.fullmatch(said.strip()):
                raise SbxError(
                    f"the registry gave no version for {name}: {one_line(said, 100)!r}",
                    f"name one: sbx profile update {name} --to VERSION",
                )
            found[name] = said.strip()
    return found
