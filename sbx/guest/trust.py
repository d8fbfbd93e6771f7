"""Making the guest's programs trust the sandbox's CA, and find its placeholders."""

import asyncio
import binascii
import contextlib
import hashlib
import json
import os
import struct
from pathlib import Path

from sbx.guest.files import include_in_gitconfig, make_folder, write_file
from sbx.guest.operations import in_background, operation

_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_LOCAL = Path("/usr/local/share/ca-certificates/sbx.crt")
# Containers see this folder at _MOUNTED; /usr/local/sbin/runc sees to that.
_FOLDER = Path("/etc/sbx/trust")
_MOUNTED = "/dev/sbx-trust"
_FIREFOX = Path("/etc/firefox/policies/policies.json")
_GIT_SETTINGS = Path("/etc/gitconfig.secrets")
_NPMRC = Path("/home/agent/.npmrc")
_NPM_LINES = Path("/etc/sbx/npm-logins")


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
        der = binascii.a2b_base64(block.partition("-----END")[0])
        store += struct.pack("!IH4sQH5sI", 2, 4, b"%04d" % number, 0, 5, b"X.509", len(der)) + der
    return bytes(store) + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store).digest()


async def _trust_in_browsers() -> None:
    """Chromium reads each user's NSS database, and Firefox a policy. Older images have no certutil."""
    if not _FIREFOX.exists():
        policies = {"policies": {"Certificates": {"Install": [str(_FOLDER / "ca.pem")]}}}
        write_file(_FIREFOX, json.dumps(policies).encode())
    for user, home in ((1000, "/home/agent"), (0, "/root")):
        with contextlib.suppress(OSError):
            make_folder(folder := f"{home}/.pki/nssdb", user, user)
            adding = await asyncio.create_subprocess_exec(
                *(
                    "certutil",
                    "-A",
                    "-d",
                    f"sql:{folder}",
                    "-n",
                    "sbx",
                    "-t",
                    "C,,",
                    "-i",
                    _FOLDER / "ca.pem",
                ),
                stdin=asyncio.subprocess.DEVNULL,
                user=user,
                group=user,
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
        write_file(_FOLDER / name, content)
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
        write_file(_NPMRC, "".join(f"{line}\n" for line in theirs + npm).encode(), 0o600, "agent")
        write_file(_NPM_LINES, "\n".join(npm).encode())
