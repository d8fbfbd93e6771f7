"""Building the default image with mmdebstrap, without root."""

import hashlib
import lzma
import os
import re
import shlex
import signal
import subprocess
import tarfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

from sbx import process
from sbx.config.reader import Section, read_toml
from sbx.errors import SbxError
from sbx.image import cpio
from sbx.image.mirror import apt_sources
from sbx.state import paths

Progress = Callable[[str], None]

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# The size of the filesystem in the image, and so of the smallest disk. A guest grows it as it boots.
BASE_SIZE = 4 << 30
# Raise it when a change to this file should rebuild everyone's image.
_BUILDER = b"1"
_PASSED_ON = ("http_proxy", "https_proxy", "no_proxy", "HOME", "USER")


class Recipe(Section):
    suite: str
    packages: list[str]
    boot_modules: list[str]
    host_tools: list[str]


def recipe_digest() -> str:
    parts = [(paths.shipped("images") / name).read_bytes() for name in ("default.toml", "customize.sh")]
    return hashlib.sha256(b"\0".join([_BUILDER, *parts])).hexdigest()[:24]


def build(draft: Path, disk: str, progress: Progress) -> None:
    """Fill `draft` with the root disk, the kernel, boot.cpio, registries.json and the host tools."""
    recipe = read_toml(paths.shipped("images") / "default.toml", Recipe)
    sources = apt_sources(recipe.suite)
    archive = draft / "root.tar"

    progress("[1/3] fetching the host tools")
    _bootstrap(recipe.suite, sources, ["--variant=extract"], recipe.host_tools, archive, lambda _: None)
    _unpack_tools(archive, draft / "tools")

    progress("[2/3] installing Debian, Docker and the development tools")
    script = paths.shipped("images") / "customize.sh"
    hooks = [
        # A mirror's password serves the build, and stays out of the image.
        r"""sed -i -E 's#://[^/ ]*@#://#' "$1"/etc/apt/sources.list""",
        f"upload {shlex.quote(str(script))} /customize.sh",
        'env -i PATH=/usr/sbin:/usr/bin chroot "$1" sh /customize.sh && rm "$1"/customize.sh',
    ]
    options = [
        "--variant=minbase",
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        *(f"--customize-hook={hook}" for hook in hooks),
    ]
    _bootstrap(recipe.suite, sources, options, recipe.packages, archive, progress)

    progress("[3/3] writing the disk")
    _take_boot_files(archive, draft, recipe.boot_modules)
    _make_disk(draft, archive, draft / disk)


def _bootstrap(
    suite: str, sources: str, options: list[str], packages: list[str], target: Path, progress: Progress
) -> None:
    target.unlink(missing_ok=True)
    argv = [
        *(process.find_program("setpriv"), "--pdeathsig=TERM", process.find_program("mmdebstrap")),
        f"--mode={'root' if os.geteuid() == 0 else 'unshare'}",
        "--architectures=amd64",
        f"--keyring={KEYRING}",
        '--aptopt=Acquire::Retries "3"',
        f"--include={','.join(packages)}",
        *options,
        *(suite, str(target), *(["-"] if sources else [])),
    ]
    env = {key: os.environ[key] for key in _PASSED_ON if key in os.environ}
    # The build's own user cannot enter the private cache, and /tmp is often small and in memory.
    env |= {"PATH": process.SYSTEM_PATH, "TMPDIR": "/var/tmp", "INITRD": "No", "LC_ALL": "C.UTF-8"}
    said: deque[bytes] = deque(maxlen=60)
    with subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env=env,
        umask=0o022,
        start_new_session=True,
    ) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(sources.encode())
            for line in child.stdout:
                said.append(re.sub(rb"://[^/ ]*@", b"://", line))
                if step := re.match(rb"I: ((?:downloading|installing|creating) [\w -]+)", line):
                    progress(f"      {step[1].decode()}")
        except BaseException:
            os.killpg(child.pid, signal.SIGINT)  # mmdebstrap then removes its own temporary files
            child.stdout.read()
            raise
    if child.returncode:
        log = paths.log_dir() / "image-build.log"
        causes = [line for line in said if line.startswith(b"E:") or b"No space left" in line] or list(said)
        error = process.failure("building the image", b"".join(causes[:3]), f"run `sbx doctor`; see {log}")
        log.write_bytes(b"".join(said))
        raise error


def _unpack_tools(archive: Path, tools: Path) -> None:
    tools.mkdir()
    process.run(
        ["tar", "-xf", archive, "-C", tools, "--no-same-owner", "--exclude=./usr/share", "./usr", "./etc"]
    )
    for name in ("lib", "lib64"):
        (tools / name).symlink_to(f"usr/{name}")


def _take_boot_files(archive: Path, draft: Path, modules: list[str]) -> None:
    with tarfile.open(archive) as root:
        members = [member for member in root if member.isfile()]

        def content(pattern: str) -> bytes:
            for member in members:
                if re.search(pattern, member.name) and (file := root.extractfile(member)):
                    return lzma.decompress(file.read()) if member.name.endswith(".xz") else file.read()
            raise SbxError(f"the new image has no file like {pattern}", "upgrade sbx: Debian has changed")

        (draft / "vmlinuz").write_bytes(content(r"^\./boot/vmlinuz-"))
        (draft / "registries.json").write_bytes(content(r"^\./etc/sbx/registries\.json$"))
        files = {f"modules/{n}-{name}.ko": content(rf"/{name}\.ko(\.xz)?$") for n, name in enumerate(modules)}
        (draft / "boot.cpio").write_bytes(cpio.archive(files | {"bin/busybox": content(r"/bin/busybox$")}))


def _make_disk(draft: Path, archive: Path, disk: Path) -> None:
    """Debian 13's mke2fs reads a tar archive, which keeps owners and modes without any privilege."""
    raw = draft / "root.raw"
    with raw.open("wb") as file:
        file.truncate(BASE_SIZE)
    tools = draft / "tools"
    jail: list[str | Path] = ["bwrap", "--unshare-all", "--die-with-parent", "--dev", "/dev"]
    for name in ("usr", "lib", "lib64", "etc"):
        jail += ["--ro-bind", tools / name, f"/{name}"]
    jail += ["--bind", draft, "/draft", "--chdir", "/draft"]
    make = ["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-m", "1", "-E", "assume_storage_prezeroed=1"]
    process.run([*jail, *make, "-d", archive.name, raw.name], env={"LC_ALL": "C.UTF-8"})
    archive.unlink()
    process.run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, disk])
    raw.unlink()
