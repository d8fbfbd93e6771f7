"""Reading `--mount`, and deciding what of the host may be shared at all."""

import contextlib
import os
import pwd
import stat
import tempfile
from collections.abc import Collection, Iterator, Sequence

from sbx.base import paths
from sbx.base.errors import SbxError, UsageError
from sbx.sandbox.record import Mount
from sbx.tree.nofollow import below, is_utf8

_CREDENTIALS_AT_HOME = """
    .ssh .gnupg .aws .azure .kube .docker .oci .terraform.d .vault-token .password-store .pki .netrc .pgpass
    .git-credentials .npmrc .pypirc .gem/credentials .cargo/credentials.toml .m2/settings.xml .mozilla
    .claude/.credentials.json .claude.json .codex/auth.json .gemini/oauth_creds.json .copilot/config.json
    .cache/huggingface/token
"""
_CREDENTIALS_IN_CONFIG = """
    gh glab-cli gcloud git/credentials github-copilot containers/auth.json op rclone sops doctl google-chrome
    chromium BraveSoftware
"""
_CREDENTIALS_IN_DATA = "keyrings kwalletd opencode/auth.json"
_SYSTEM_CREDENTIALS = "/etc/shadow /etc/ssh /etc/ssl/private"
_KERNEL = ("/proc", "/sys", "/dev")
_DAEMONS = "/run/docker.sock /run/containerd /run/podman /run/libvirt /run/dbus /run/systemd /run/user"
_GUEST_SYSTEM = (
    "/bin /boot /etc /home/agent /lib /lib64 /run /sbin /usr/bin /usr/lib /usr/sbin /var/lib/docker"
)
_GUEST_OWN = (*_KERNEL, "/run/sbx", "/run/sbx-share", "/var/lib/sbx-local")


def parse(text: str) -> Mount:
    """HOST[:GUEST][:ro]. A host path may hold colons, as long as it exists."""
    rest, _, access = text.rpartition(":")
    if access not in ("ro", "rw") or not rest:
        rest, access = text, "rw"
    host, guest = rest, None
    if ":" in rest and not os.path.exists(os.path.expanduser(rest)):
        host, _, guest = rest.rpartition(":/" if ":/" in rest else ":")
        if ":/" not in rest:
            raise UsageError(
                f"{guest!r} in --mount {text} is neither an absolute path nor `ro`",
                "write it as HOST[:GUEST][:ro], like ../data:/data:ro",
            )
    if not host or not os.path.exists(host := os.path.expanduser(host)):
        raise SbxError(
            f"cannot mount {host!r}: there is no such file or folder", "create it, or check the path"
        )
    where = os.path.abspath(host) if guest is None else os.path.normpath("/" + guest.lstrip("/"))
    return Mount(os.path.realpath(host), where, read_only=access == "ro")


def _homes() -> set[str]:
    homes = {os.path.expanduser("~")}
    with contextlib.suppress(KeyError):
        homes.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return {os.path.realpath(home) for home in homes}


def _off_limits() -> Iterator[tuple[str, str]]:
    """Places that a shared folder may neither hold nor be part of, and what each is."""
    own = (paths.config_dir(), paths.data_dir(), paths.cache_dir(), paths.log_dir(), paths.runtime_dir())
    yield from ((str(folder), "one of sbx's own folders") for folder in own)
    credentials = _SYSTEM_CREDENTIALS.split()
    for home in _homes():
        credentials += [f"{home}/{name}" for name in _CREDENTIALS_AT_HOME.split()]
        for top in (f"{home}/.config", paths.config_dir().parent):
            credentials += [f"{top}/{name}" for name in _CREDENTIALS_IN_CONFIG.split()]
        for top in (f"{home}/.local/share", paths.data_dir().parent):
            credentials += [f"{top}/{name}" for name in _CREDENTIALS_IN_DATA.split()]
    credentials += [os.environ.get(name, "") for name in ("GNUPGHOME", "DOCKER_CONFIG", "GH_CONFIG_DIR")]
    yield from ((place, "a place for credentials") for place in credentials)
    sockets = [os.environ.get(name, "") for name in ("SSH_AUTH_SOCK", "XDG_RUNTIME_DIR", "DOCKER_HOST")]
    for place in (*_DAEMONS.split(), *sockets):
        yield place.removeprefix("unix://"), "where a daemon listens"
    yield from ((place, "the host's kernel") for place in _KERNEL)


def check_shareable(path: str) -> None:
    """Refuse a real path that would give a guest the user's whole account. Checked at every start."""

    def refusal(why: str) -> SbxError:
        return SbxError(
            f"{path} cannot be shared: {why}",
            "share a project's own folder, copy single files with `sbx cp`, or use --workspace none",
        )

    if not os.path.exists(path):
        raise SbxError(
            f"{path} is shared with this sandbox, but is gone", "put it back, or `sbx rm` the sandbox"
        )
    if (actual := os.path.realpath(path)) != path:
        raise SbxError(f"{path} now leads to {actual}", "put the folder back, or make a new sandbox")
    if path == "/":
        raise refusal("it is the whole host")
    if any(below(home, path) is not None for home in _homes()):
        raise refusal("it is your home folder" if path in _homes() else "it holds your home folder")
    mode = os.stat(path).st_mode
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise refusal("it is a socket, a pipe or a device")
    for place, what in _off_limits():
        if os.path.isabs(place):
            place = os.path.realpath(place)
            if below(path, place) is not None:
                raise refusal(f"{'it' if path == place else place} is {what}")
            if below(place, path):
                raise refusal(f"it holds {place}, which is {what}")


def check_guest_paths(places: Sequence[str]) -> None:
    for place in places:
        covers_system = any(below(system, place) is not None for system in _GUEST_SYSTEM.split())
        if covers_system or any(below(place, own) is not None for own in _GUEST_OWN):
            raise UsageError(
                f"the guest needs {place} for itself", "mount it elsewhere: --mount HOST:/mnt/NAME"
            )
        if places.count(place) > 1:
            raise UsageError(
                f"two folders would be at {place} in the guest", "give one of them another place"
            )
        if not is_utf8(place):
            raise UsageError(f"the name of {place!r} is not UTF-8", "rename it")


def _ignores_case(folder: str, names: Collection[str]) -> bool | None:
    """Whether the folder ignores case. None if no name in it has a letter to test with."""
    for name in names:
        if name.isascii() and (other := name.swapcase()) != name:
            return other not in names and os.path.lexists(f"{folder}/{other}")
    return None


def require_case_sensitive(folder: str, names: Collection[str]) -> None:
    """`names` are its entries.

    Windows drives under WSL, FAT and ext4 with casefold ignore case. NTFS and ext4 decide that for each
    folder, so each folder is tested.
    """
    if _ignores_case(folder, names):
        raise SbxError(
            f"{folder} cannot be shared: it ignores the case of names, so .ENV would open the hidden .env",
            "use --clone, or move the project to a Linux filesystem (under WSL, to your home folder)",
        )


def check_case(path: str) -> None:
    """Check the top of a shared folder, with a temporary file if it has no name to test with."""
    with contextlib.suppress(OSError):  # it is a file, or can be neither read nor written
        if _ignores_case(path, names := os.listdir(path)) is None:
            with tempfile.NamedTemporaryFile(prefix="sbx-case-", dir=path):
                require_case_sensitive(path, os.listdir(path))
        require_case_sensitive(path, names)
