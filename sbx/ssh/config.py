"""Entries for ssh's configuration, and keys that are used only between this user and their sandboxes."""

import os
import shlex
import sys
from pathlib import Path

from sbx.base import files, paths, process
from sbx.base.errors import SbxError
from sbx.sandbox.record import SandboxRecord

HOST_ALIAS = "sbx"
# An editor starts ssh without the shell's variables, and must still find the same sandboxes.
_FOLDERS = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "SBX_RUNTIME_DIR")
# ssh takes the first value that it finds, so these overrule the user's later entries.
_OVERRULED = {
    "Tunnel": "no",
    "PermitLocalCommand": "no",
    # A shared connection would keep one command's forwards open for the next.
    "ControlPath": "none",
    # Only the first list counts, and it cannot be empty.
    "SetEnv": "LC_SBX=1",
}


def key_folder() -> Path:
    return paths.private(paths.data_dir() / "ssh")


def known_hosts(name: str) -> Path:
    return key_folder() / f"{name}.known_hosts"


def _pair(key: Path) -> str:
    """Make the pair if it is not there. Returns the public half."""
    public = key.with_suffix(".pub")
    with files.locked(key_folder() / "keys.lock"):
        if not (key.exists() and public.exists()):
            key.unlink(missing_ok=True)
            make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "sbx", "-f"]
            process.run([*make, key], hint="install OpenSSH's client")
    return public.read_text()


def client_key() -> Path:
    key = key_folder() / "id_ed25519"
    _pair(key)
    return key


def host_key(sandbox: SandboxRecord) -> str:
    """The private key of the sandbox's sshd. Also records it in that name's known_hosts file.

    ssh reads that file after its ProxyCommand answers, so a config entry still works for a new sandbox of the
    same name.
    """
    key = sandbox.folder / "ssh_host_key"
    files.write_atomic(known_hosts(sandbox.alias), f"{HOST_ALIAS} {_pair(key)}".encode())
    return key.read_text()


def _quoted(path: Path) -> str:
    if any(character in str(path) for character in '"\\\n') or "${" in str(path):
        raise SbxError(f"ssh cannot be told about {path}", "set XDG_DATA_HOME to a plainer path")
    return f'"{path}"'


def entry(name: str) -> str:
    lines = "".join(f"    {key} {value}\n" for key, value in (options(name) | _OVERRULED).items())
    return f"{_clearing_forwards(name)}Host {name}.sbx\n{lines}"


def _clearing_forwards(name: str) -> str:
    command = shlex.join(["exec", sys.executable, "-P", "-m", "sbx.ssh.forwards"]).replace("%", "%%")
    if any(character in command for character in '"\\\n'):
        return ""  # ssh cannot quote it. The ProxyCommand then refuses what would have been cleared.
    return f'Match originalhost {name}.sbx !exec "{command}"\n    ClearAllForwardings yes\n'


def command(name: str) -> list[str]:
    """An ssh that reads no config file."""
    flags = [word for key, value in options(name).items() for word in ("-o", f"{key}={value}")]
    return ["ssh", "-F", "none", *flags, f"{name}.sbx"]


def options(name: str) -> dict[str, str]:
    variables = [f"{key}={os.environ[key]}" for key in _FOLDERS if os.environ.get(key)]
    command = shlex.join(["env", *variables, sys.executable, "-P", "-m", "sbx", "ssh-proxy", name])
    if "\n" in command:
        raise SbxError("one of sbx's folders has a line break in its name", "move it")
    values = {
        "User": "agent",
        "ProxyCommand": command,
        "IdentityFile": _quoted(client_key()),
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "PreferredAuthentications": "publickey",
        "HostKeyAlias": HOST_ALIAS,
        "UserKnownHostsFile": _quoted(known_hosts(name)),
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        "ForwardAgent": "no",
        "ForwardX11": "no",
    }
    return {key: value.replace("%", "%%") for key, value in values.items()}


def _entries_path() -> Path:
    return key_folder() / "config"


def refresh(names: list[str]) -> None:
    """Update the entries that `install` wrote, if it ever ran."""
    if _entries_path().exists():
        files.write_atomic(_entries_path(), os.fsencode("\n".join(map(entry, names))))


def install(names: list[str]) -> Path:
    """Write the entries to a file of sbx's own, and have the user's configuration include it."""
    entries = _entries_path()
    entries.touch(0o600)
    refresh(names)
    config = paths.private(Path.home() / ".ssh") / "config"
    target = config.resolve()
    present = target.read_bytes() if target.exists() else b""
    line = os.fsencode(f"Include {_quoted(entries)}")
    if line not in present.splitlines():
        # At the top: ssh takes the first value that it finds, so a later `ForwardAgent yes` cannot apply.
        files.write_atomic(target, line + b"\n\n" + present)
    return config
