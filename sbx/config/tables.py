"""The tables of config.toml, one class each."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal

from msgspec import Meta

from sbx.config.reader import BadValueError, Section, require
from sbx.config.units import Duration, Size

Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class AgentSettings(Section):
    # Whether the user's own instructions, skills, commands and settings are copied into sandboxes.
    personal: bool = True


class ApprovalSettings(Section):
    # How long a request is held for an answer.
    timeout: Duration = Duration(120)
    # How long an approval waits for its request to be sent again.
    valid_for: Duration = Duration(600)
    notify: bool = True


class AuditSettings(Section):
    # For each sandbox. Beyond it the oldest records are condensed.
    max_size: Size = Size(256 << 20)

    def __post_init__(self) -> None:
        large = self.max_size >= 1 << 20
        require(large, "max_size", "audit.max_size must be at least 1M", 'write it like "256M"')


class DebianSettings(Section):
    # Unset: what this host's apt uses, or else Debian's own.
    mirror: str | None = None
    # Empty: no security updates.
    security_mirror: str | None = None

    def __post_init__(self) -> None:
        for key, url in (("mirror", self.mirror), ("security_mirror", self.security_mirror or None)):
            valid = url is None or (url.lower().startswith(("http://", "https://")) and len(url.split()) == 1)
            require(
                valid, key, f"{key} is not an http:// or https:// URL", "give the folder that holds dists/"
            )


def checked_guest_only(written: list[str]) -> list[str]:
    names = [name.removeprefix("./").rstrip("/") for name in written]
    for position, name in enumerate(names):
        if name in ("", ".", "..", ".git") or any(sign in name for sign in "/\\*?[\0\n"):
            raise BadValueError(
                ("guest_only", position),
                f"{name!r} cannot be kept on the guest's disk",
                'give the plain name of a folder, like "node_modules"; it counts at any depth',
            )
    return names


class FileSettings(Section):
    # Whether the guest has its own node_modules, .venv, target and the like, unless it has a clone.
    own_dependencies: bool = True
    # Names of further folders to keep there.
    guest_only: list[str] = []
    # Globs of files that stay visible although they are named like secrets.
    show: list[str] = []
    # Whether edits on the host reach file watchers in the guest.
    events: bool = True
    # The most that one `cp` or `pull` accepts from a guest, and the largest file or project that is synced.
    max_transfer: Size = Size(10 << 30)
    # Whether each run begins with a checkpoint for `sbx undo`.
    checkpoints: bool = True
    # The largest working file in a checkpoint, and the space for all checkpoints of a project.
    checkpoint_file_size: Size = Size(100 << 20)
    checkpoint_size: Size = Size(5 << 30)

    def __post_init__(self) -> None:
        self.guest_only = checked_guest_only(self.guest_only)


class HookSettings(Section):
    # For each program in the hooks folder.
    timeout: Duration = Duration(30)
    # For each command in the guest.
    setup_timeout: Duration = Duration(30 * 60)
    start_timeout: Duration = Duration(120)

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            require(getattr(self, key) > 0, key, f"hooks.{key} must be more than zero", 'write it like "30s"')


class KubernetesSettings(Section):
    # The container image that images/Containerfile makes.
    image: str | None = None
    # Unset: the cluster's default.
    storage_class: str | None = None
    # The resource by which a device plugin offers /dev/kvm. Empty: none, so guests are emulated.
    kvm_resource: str = "devices.kubevirt.io/kvm"
    start_timeout: Duration = Duration(600)
    # How long a temporary sandbox outlives the program that made it.
    lease: Duration = Duration(3600)

    def __post_init__(self) -> None:
        require(self.lease >= 10, "lease", "kubernetes.lease must be at least 10s", 'write it like "1h"')


class LimitSettings(Section):
    boot_timeout: Duration = Duration(300)
    # Zero turns it off.
    idle_suspend: Duration = Duration(30 * 60)
    # A VM pauses when a disk that it writes to has less than this left.
    host_reserve: Size = Size(1 << 30)
    # What a sandbox's unit may use besides the guest's RAM: for QEMU, the proxy, hooks and MCP servers.
    helper_memory: Size = Size(3 << 30)


class McpSettings(Section):
    # Long enough for `npx` to download a server.
    start_timeout: Duration = Duration(120)
    call_timeout: Duration = Duration(10 * 60)
    max_request: Size = Size(4 << 20)
    max_result: Size = Size(16 << 20)
    # For each server of a sandbox.
    max_calls: Count = 16

    def __post_init__(self) -> None:
        for name in ("start_timeout", "call_timeout", "max_request", "max_result"):
            positive = getattr(self, name) > 0
            require(positive, name, f"mcp.{name} must be more than zero", "raise it, or remove the line")


class NetworkSettings(Section):
    # Relative paths start at the folder of config.toml.
    ca_files: list[str] = []
    # Unset: the proxy variables of the environment. Empty: none.
    upstream_proxy: str | None = None
    no_proxy: list[str] = []
    hosts: dict[str, str] = {}
    # Where a VPN such as Clash or sing-box takes the addresses that it invents for names.
    fake_ip_ranges: list[str] = []
    max_open_requests: Count = 768
    # A burst of ten times this many is allowed.
    max_requests_per_second: Count = 2000

    def __post_init__(self) -> None:
        for at, text in enumerate(self.fake_ip_ranges):
            try:
                found = ip_network(text, strict=False)
            except ValueError:
                found = None
            # Anything that holds one of these would let a name lead to the host or to a metadata service.
            guarded = map(ip_address, ("0.0.0.0", "127.0.0.1", "169.254.169.254", "::1", "fe80::1"))
            usable = found and not (found.is_loopback or any(each in found for each in guarded))
            message = f"{text!r} is not a range that a VPN takes made-up addresses from"
            require(usable, ("fake_ip_ranges", at), message, 'write it like "198.18.0.0/15"')


class SecretSettings(Section):
    # Unset: the keyring where one runs, else the file.
    backend: Literal["keyring", "file"] | None = None


class TrashSettings(Section):
    keep: Duration = Duration(7 * 24 * 3600)
    # Of all entries together. The newest is kept whatever its size.
    max_size: Size = Size(20 << 30)


_KEY = re.compile(r"(?:(ctrl[-+]|control[-+]|c-|\^)([a-z\\\]^_@])|([!-~]))")


def parse_keys(text: str) -> list[tuple[str, bool]]:
    """Each key of "ctrl-p,ctrl-q" and the like, as its character and whether Ctrl is held."""
    if text.strip().lower() in ("", "none"):
        return []
    matches = [_KEY.fullmatch(word) for word in re.split(r"\s*,\s*|\s+", text.strip().lower())]
    keys = [(match[2] or match[3], bool(match[1])) for match in matches if match]
    valid = len(keys) == len(matches) and keys[0][1]
    require(valid, "detach_key", f"{text!r} is not a key", 'write it like "ctrl-]" or "ctrl-p,ctrl-q"')
    require(
        keys[0][0] not in "ijm", "detach_key", f"{text!r} is what Tab or Enter sends", "choose another key"
    )
    return keys


class TerminalSettings(Section):
    detach_key: str = "ctrl-\\"
    # What a program in the guest may do besides drawing on the screen.
    title: bool = True
    links: bool = True
    notifications: bool = False
    images: bool = False
    clipboard: Literal["off", "write", "read-write"] = "off"
    # Every other sequence: file transfer, tmux passthrough, window control...
    passthrough: bool = False

    def __post_init__(self) -> None:
        parse_keys(self.detach_key)
