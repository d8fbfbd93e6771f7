"""SSH keys that are used only between this user and their sandboxes."""

from pathlib import Path

from sbx import process
from sbx.state import files, paths
from sbx.state.sandbox import SandboxRecord

HOST_ALIAS = "sbx"


def folder() -> Path:
    return paths.private(paths.data_dir() / "ssh")


def known_hosts(name: str) -> Path:
    return folder() / f"{name}.known_hosts"


def _pair(key: Path) -> str:
    """Make the pair if it is not there. Returns the public half."""
    public = key.with_suffix(".pub")
    with files.locked(folder() / "keys.lock"):
        if not (key.exists() and public.exists()):
            key.unlink(missing_ok=True)
            make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "sbx", "-f"]
            process.run([*make, key], hint="install OpenSSH's client")
    return public.read_text()


def client_key() -> Path:
    key = folder() / "id_ed25519"
    _pair(key)
    return key


def client_public_key() -> str:
    return _pair(folder() / "id_ed25519")


def host_key(sandbox: SandboxRecord) -> str:
    """The private key of the sandbox's sshd. Also records it in that name's known_hosts file.

    ssh reads that file after its ProxyCommand answers, so a config entry still works for a new sandbox of the
    same name.
    """
    key = sandbox.folder / "ssh_host_key"
    files.write_atomic(known_hosts(sandbox.alias), f"{HOST_ALIAS} {_pair(key)}".encode())
    return key.read_text()
