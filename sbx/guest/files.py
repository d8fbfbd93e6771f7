"""Files that the host maintains: agents' settings and commands, the sandbox's CA, and placeholders."""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import struct
from pathlib import Path
from typing import Any

from sbx.channel.mux import in_background
from sbx.guest.link import operation

AGENT = 1000
HOME = Path("/home/agent")
COMMANDS = Path("/usr/local/bin")
LAYERS = Path("/opt/sbx/layers")
_BUDGET = 2560 * 1024

_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_LOCAL = Path("/usr/local/share/ca-certificates/sbx.crt")
# Containers see this folder at _MOUNTED; /usr/local/sbin/runc sees to that.
_TRUST = Path("/etc/sbx/trust")
_MOUNTED = "/dev/sbx-trust"
_FIREFOX = Path("/etc/firefox/policies/policies.json")
_GIT_SETTINGS = Path("/etc/gitconfig.secrets")
_NPMRC = HOME / ".npmrc"
_NPM_LINES = Path("/etc/sbx/npm-logins")


def make_folder(path: Path | str, uid: int = AGENT, gid: int = AGENT) -> None:
    """Missing parents get the same owner, so that the agent can make a worktree beside the project."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path), uid, gid)
        os.mkdir(path)
        os.chown(path, uid, gid)


def include_in_gitconfig(path: Path | str) -> None:
    with open("/etc/gitconfig", "a+", errors="replace") as file:
        file.seek(0)
        if str(path) not in file.read():
            file.write(f"\n[include]\n\tpath = {path}\n")


def write_file(path: Path, data: bytes, mode: int = 0o644, uid: int = 0, gid: int = 0) -> None:
    """Replace a file atomically. Missing folders get the same owner."""
    make_folder(path.parent, uid, gid)
    temporary = path.with_name(f".sbx-{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchown(file.fileno(), uid, gid)
            os.fchmod(file.fileno(), mode)
            file.write(data)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@operation("write_files")
async def write_files(files: list[dict[str, Any]]) -> None:
    for file in files:
        if not (file.get("if_missing") and os.path.lexists(file["path"])):
            write_file(Path(file["path"]), file["text"].encode(), file.get("mode", 0o644))


def _contents(path: Path, limit: int) -> bytes | None:
    """None if it is absent. Raises OSError for what is too large, or no plain file."""
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > limit:
        raise OSError("it is too large, or not a plain file")
    return path.read_bytes()


@operation("home_read")
async def home_read(paths: list[str]) -> dict[str, str | None]:
    """Base64, or None for a file that is absent. A file that cannot be read is left out."""
    found: dict[str, str | None] = {}
    left = _BUDGET
    for path in paths:
        with contextlib.suppress(OSError):
            data = _contents(HOME / path, left)
            left -= len(data or b"")
            found[path] = None if data is None else base64.b64encode(data).decode()
    return found


@operation("home_swap")
async def home_swap(changes: list[dict[str, Any]]) -> list[str]:
    """Replace or delete each file that still has the SHA-256 `was` (None: absent). Returns those done."""
    done = []
    for change in changes:
        with contextlib.suppress(OSError):
            path = Path(os.path.realpath(HOME / change["path"]))
            before = _contents(path, _BUDGET)
            if change["was"] != (None if before is None else hashlib.sha256(before).hexdigest()):
                continue
            if change["base64"] is None:
                path.unlink(missing_ok=True)
            else:
                owner, data = HOME.stat(), base64.b64decode(change["base64"])
                write_file(path, data, change["mode"], owner.st_uid, owner.st_gid)
            done.append(change["path"])
    return done


@operation("home_holds")
async def home_holds(path: str, text: str) -> bool:
    """Whether the file contains `text`. Checked here so that a login token never leaves the guest."""
    with contextlib.suppress(OSError):
        if data := _contents(HOME / path, _BUDGET):
            return text.lower().encode() in data.lower()
    return False


@operation("link_programs")
async def link_programs(programs: dict[str, str]) -> None:
    """Put programs of layers on the PATH, unless the user has installed one of that name there."""
    for name, target in programs.items():
        link, wanted = COMMANDS / name, LAYERS / target
        with contextlib.suppress(OSError):
            if link.is_symlink() and link.readlink() != wanted and link.readlink().is_relative_to(LAYERS):
                link.unlink()
            link.symlink_to(wanted)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""


def java_store(bundle: str) -> bytes:
    """A JKS file, the one kind that every Java reads without being given a password."""
    blocks = bundle.split("-----BEGIN CERTIFICATE-----")[1:]
    store = bytearray(struct.pack("!III", 0xFEEDFEED, 2, len(blocks)))
    for number, block in enumerate(blocks):
        der = base64.b64decode(block.partition("-----END")[0])
        store += struct.pack("!IH4sQH5sI", 2, 4, b"%04d" % number, 0, 5, b"X.509", len(der)) + der
    return bytes(store) + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store).digest()


async def _trust_in_browsers() -> None:
    """Chromium reads each user's NSS database, and Firefox a policy. Older images have no certutil."""
    if not _FIREFOX.exists():
        policies = {"policies": {"Certificates": {"Install": [str(_TRUST / "ca.pem")]}}}
        write_file(_FIREFOX, json.dumps(policies).encode())
    for user, home in ((AGENT, str(HOME)), (0, "/root")):
        with contextlib.suppress(OSError):
            make_folder(folder := f"{home}/.pki/nssdb", user, user)
            command = ["certutil", "-A", "-d", f"sql:{folder}", "-n", "sbx", "-t", "C,,"]
            adding = await asyncio.create_subprocess_exec(
                *command, "-i", _TRUST / "ca.pem", stdin=asyncio.subprocess.DEVNULL, user=user, group=user
            )
            # It has this process's high priority, and would hold up the user's first command.
            os.setpriority(os.PRIO_PROCESS, adding.pid, 15)
            await adding.wait()


@operation("trust")
async def trust(certificate: str, subject_hash: str, bundle_variables: list[str]) -> None:
    before, bundle = _read(_LOCAL), _read(_BUNDLE)
    if before == certificate and certificate in bundle:
        return
    bundle = (bundle.replace(before, "") if before else bundle) + certificate
    variables = dict.fromkeys(bundle_variables, f"{_MOUNTED}/bundle.pem") | {
        "NODE_EXTRA_CA_CERTS": f"{_MOUNTED}/ca.pem",
        "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={_MOUNTED}/java.jks",
        "APT_CONFIG": f"{_MOUNTED}/apt.conf",
        "SYSTEM_WGETRC": f"{_MOUNTED}/wgetrc",
    }
    for name, content in {
        "ca.pem": certificate.encode(),
        "bundle.pem": bundle.encode(),
        "java.jks": java_store(bundle),
        "apt.conf": f'Acquire::https::CAInfo "{_MOUNTED}/bundle.pem";\n'.encode(),
        "wgetrc": f"ca_certificate = {_MOUNTED}/bundle.pem\n".encode(),
        "variables.json": json.dumps(variables).encode(),
    }.items():
        write_file(_TRUST / name, content)
    kept = " ".join([*bundle_variables, "NODE_EXTRA_CA_CERTS", "JAVA_TOOL_OPTIONS"])
    write_file(Path("/etc/sudoers.d/sbx-trust"), f'Defaults env_keep += "{kept}"\n'.encode(), 0o440)
    write_file(_BUNDLE, bundle.encode())
    with contextlib.suppress(FileExistsError):
        os.symlink(_LOCAL, _BUNDLE.with_name(f"{subject_hash}.0"))
    in_background(_trust_in_browsers())
    # Last, as it marks the work as done. update-ca-certificates keeps what it finds here.
    write_file(_LOCAL, certificate.encode())


@operation("logins")
async def logins(git: str, npm: list[str]) -> None:
    """For the clients that take no token from a variable. Both hold only placeholders."""
    if git != _read(_GIT_SETTINGS):
        write_file(_GIT_SETTINGS, git.encode())
    if git:
        include_in_gitconfig(_GIT_SETTINGS)
    before = _read(_NPM_LINES).splitlines()
    if npm != before:
        theirs = [line for line in _read(_NPMRC).splitlines() if line not in before]
        write_file(_NPMRC, "".join(f"{line}\n" for line in theirs + npm).encode(), 0o600, AGENT, AGENT)
        write_file(_NPM_LINES, "\n".join(npm).encode())
