"""The keys of config.toml, with a class for each table.

The comment above a field is its line in docs/settings.md.
"""

import re
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, field, structs

from sbx.base import paths
from sbx.base.arch import BY_NAME, Arch, native
from sbx.base.values import Duration, Size, checked_name, parse_port
from sbx.config.options import Options
from sbx.config.reader import Section, checking, read_toml, require

L = TypeVar("L", bound=Options)
Count = Annotated[int, Meta(ge=1, le=1_000_000)]

_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(:[a-z0-9]+)?(=[A-Za-z0-9.+:~-]+)?")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def check_packages(packages: list[str]) -> None:
    for at, name in enumerate(packages):
        message = f"{name!r} is not the name of a Debian package"
        require(_PACKAGE.fullmatch(name), ("packages", at), message, "give one name in each item")


class Defaults(Options, kw_only=True, forbid_unknown_fields=True):
    """The keys that sbx.toml has too. Unlike `-e NAME`, `env` cannot take a variable from the host."""

    # As a flag may be given once or many times, a key takes one value or a list.
    ONE_OR_MANY: ClassVar[bool] = True

    # Short for `workspace = "clone"`.
    clone: bool = False
    # Debian packages to install in the guest.
    packages: list[str] = []
    # Commands to run once in the guest, in order.
    setup: list[str] = []
    # Commands to run in the guest at each boot.
    start: list[str] = []
    # The command that must pass before a task lands.
    check: str | None = None

    def __post_init__(self) -> None:
        if self.clone:
            agrees = self.workspace in (None, "clone")
            require(agrees, "clone", "clone = true contradicts workspace", "keep one of the two")
            self.workspace, self.clone = "clone", False
        both = self.devcontainer and self.from_
        require(not both, "from", "from contradicts devcontainer = true", "keep one of the two")
        enough = self.cpus is None or 1 <= self.cpus <= 1024
        require(enough, "cpus", f"cpus must be from 1 to 1024, not {self.cpus}", "give a number like 4")
        check_packages(self.packages)
        for name in self.env:
            valid = VARIABLE.fullmatch(name)
            require(valid, ("env", name), f"{name!r} is not a variable name", "use letters, digits and _")
        for at, text in enumerate(self.publish):
            with checking("publish", at):
                parse_port(text)
        for key in ("agent", "image"):
            if getattr(self, key) is not None:
                with checking(key):
                    checked_name(getattr(self, key), key)


def layered(kind: type[L], *layers: Options) -> L:
    """Later layers win. Lists and `env` add up, except `preset`: "locked" must undo an earlier "open"."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in structs.asdict(layer).items():
            if key not in kind.__struct_fields__ or value is None or value == []:
                continue
            if isinstance(value, dict):
                value = merged.get(key, {}) | value
            elif isinstance(value, list) and key != "preset":
                earlier = merged.get(key, [])
                value = earlier + [each for each in value if each not in earlier]
            merged[key] = value
        if layer.from_ or layer.devcontainer is not None:  # one choice, in two keys
            merged |= {"from_": layer.from_, "devcontainer": layer.devcontainer}
    return kind(**merged)


class AgentSettings(Section):
    # Whether your own instructions, skills, commands and settings are copied into sandboxes.
    personal: bool = True


class ApprovalSettings(Section):
    # How long a request is held for an answer.
    timeout: Duration = Duration(120)
    # How long an approval waits for its request to be sent again.
    valid_for: Duration = Duration(600)
    # Whether a desktop notification tells you of requests and agents that need you.
    notify: bool = True


class AuditSettings(Section):
    # The size of each sandbox's trail, at least 1M. Beyond it, the oldest records are condensed.
    max_size: Size = Size(256 << 20)

    def __post_init__(self) -> None:
        large = self.max_size >= 1 << 20
        require(large, "max_size", "audit.max_size must be at least 1M", 'write it like "256M"')


class DebianSettings(Section):
    # Where the default image gets its packages. Unset: what this host's apt uses, or else Debian's own.
    mirror: str | None = None
    # The same, for security updates. Empty turns them off.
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
        is_bad = name in ("", ".", "..", ".git") or any(sign in name for sign in "/\\*?[\0\n")
        message = f"{name!r} cannot be kept on the guest's disk"
        hint = 'give the plain name of a folder, like "node_modules"; it counts at any depth'
        require(not is_bad, ("guest_only", position), message, hint)
    return names


class FileSettings(Section):
    # Whether the guest has its own node_modules, .venv, target and the like, unless it has a clone.
    own_dependencies: bool = True
    # Names of more folders to keep on the guest's own disk.
    guest_only: list[str] = []
    # Globs of files that stay visible although they are named like secrets.
    show: list[str] = []
    # Whether edits on the host reach file watchers in the guest.
    events: bool = True
    # The most that one `cp` or `pull` accepts from a guest, and the largest file or project that is synced.
    max_transfer: Size = Size(10 << 30)
    # Whether each run begins with a checkpoint for `sbx undo`.
    checkpoints: bool = True
    # The largest working file in a checkpoint.
    checkpoint_file_size: Size = Size(100 << 20)
    # The space for one project's checkpoints. Its journal may take as much again.
    checkpoint_size: Size = Size(5 << 30)

    def __post_init__(self) -> None:
        self.guest_only = checked_guest_only(self.guest_only)


class HookSettings(Section):
    # The time limit for a hook on the host.
    timeout: Duration = Duration(30)
    # The time limit for building the container, for `packages`, and for each `setup` command.
    setup_timeout: Duration = Duration(30 * 60)
    # The time limit for each `start` command.
    start_timeout: Duration = Duration(120)

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            require(getattr(self, key) > 0, key, f"hooks.{key} must be more than zero", 'write it like "30s"')


class KubernetesSettings(Section):
    # The pods' image, built from images/Containerfile.
    image: str | None = None
    # The storage class of the volumes. Unset: the cluster's default.
    storage_class: str | None = None
    # The resource by which a device plugin offers /dev/kvm. Empty: none, so guests are emulated.
    kvm_resource: str = "devices.kubevirt.io/kvm"
    # How long a command waits for a pod.
    start_timeout: Duration = Duration(600)
    # How long a temporary sandbox with no workspace outlives the program that made it.
    lease: Duration = Duration(3600)

    def __post_init__(self) -> None:
        require(self.lease >= 10, "lease", "kubernetes.lease must be at least 10s", 'write it like "1h"')


class LimitSettings(Section):
    # How long a guest may take to boot.
    boot_timeout: Duration = Duration(300)
    # How long a sandbox may be idle before it is suspended. 0 means never.
    idle_suspend: Duration = Duration(30 * 60)
    # The same for a task, where a waiting agent counts as idle.
    task_idle_suspend: Duration = Duration(10 * 60)
    # A VM pauses when a disk that it writes to has less than this left.
    host_reserve: Size = Size(1 << 30)
    # The memory that QEMU, the proxy, hooks and MCP servers may use, on top of the guest's.
    helper_memory: Size = Size(3 << 30)


class McpSettings(Section):
    # How long a server may take to start, which includes a download by `npx`.
    start_timeout: Duration = Duration(120)
    # The time limit for one call.
    call_timeout: Duration = Duration(10 * 60)
    # The largest request from the sandbox.
    max_request: Size = Size(4 << 20)
    # The largest result from a server.
    max_result: Size = Size(16 << 20)
    # How many calls a sandbox may have open at once with each server.
    max_calls: Count = 16

    def __post_init__(self) -> None:
        for name in ("start_timeout", "call_timeout", "max_request", "max_result"):
            positive = getattr(self, name) > 0
            require(positive, name, f"mcp.{name} must be more than zero", "give a larger value")


class NetworkSettings(Section):
    # More certificate authorities to trust, as PEM or DER. Relative paths start at config.toml's folder.
    ca_files: list[str] = []
    # The URL of an HTTP or SOCKS5 proxy. Unset: the environment's proxy variables. Empty: no proxy.
    upstream_proxy: str | None = None
    # Hosts and ranges that bypass the upstream proxy, in addition to NO_PROXY.
    no_proxy: list[str] = []
    # Fixed addresses to use instead of DNS, like `"api.example.test:443" = "127.0.0.1:8443"`.
    hosts: dict[str, str] = {}
    # The ranges of the made-up addresses that a VPN such as Clash or sing-box returns for names.
    fake_ip_ranges: list[str] = []
    # How many requests and relayed connections a sandbox may have open.
    max_open_requests: Count = 768
    # A sandbox's rate limit. A burst of ten times this many is allowed.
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
            message = f"{text!r} cannot be a VPN's range of fake addresses"
            require(usable, ("fake_ip_ranges", at), message, 'write it like "198.18.0.0/15"')


class SecretSettings(Section):
    # Where new values are stored. Unset: the keyring if one is running, or else a file.
    backend: Literal["keyring", "file"] | None = None


class TrashSettings(Section):
    # How long a sandbox or snapshot stays in the trash.
    keep: Duration = Duration(7 * 24 * 3600)
    # Beyond this total, the oldest entries are deleted. The newest is kept, whatever its size.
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
    # The key that detaches from a program, like "ctrl-]" or "ctrl-p,ctrl-q", or "none".
    detach_key: str = "ctrl-\\"
    # Whether the guest may set the window's title.
    title: bool = True
    # Whether the guest may show links to http and https addresses.
    links: bool = True
    # Whether the guest may raise desktop notifications.
    notifications: bool = False
    # Whether the guest may show sixel, kitty and iTerm2 pictures.
    images: bool = False
    # What the guest may do with your clipboard. An agent's copy command needs "write".
    clipboard: Literal["off", "write", "read-write"] = "off"
    # Whether every escape sequence gets through, including file transfer and tmux passthrough.
    passthrough: bool = False

    def __post_init__(self) -> None:
        parse_keys(self.detach_key)


class Settings(Defaults, kw_only=True, forbid_unknown_fields=True):
    # `mcp` is both a flag and a table. A file that needs the two spells the flag `default_mcp`.
    UNLESS_A_TABLE: ClassVar[dict[str, str]] = {"mcp": "default_mcp"}

    # Another name for the key `mcp`, for a file that also has an `[mcp]` table.
    default_mcp: list[str] = []
    # "kvm" or "tcg" forces that accelerator.
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    # The architecture of new guests. Any other than the host's is emulated.
    arch: Literal["native", "x86-64", "arm64"] = "native"
    # Under KVM, whether guests may run virtual machines of their own.
    nested: bool = False
    agents: AgentSettings = field(default_factory=AgentSettings)
    approvals: ApprovalSettings = field(default_factory=ApprovalSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    debian: DebianSettings = field(default_factory=DebianSettings)
    files: FileSettings = field(default_factory=FileSettings)
    hooks: HookSettings = field(default_factory=HookSettings)
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    mcp: McpSettings = field(default_factory=McpSettings)  # type: ignore[assignment]
    network: NetworkSettings = field(default_factory=NetworkSettings)
    secrets: SecretSettings = field(default_factory=SecretSettings)
    terminal: TerminalSettings = field(default_factory=TerminalSettings)
    trash: TrashSettings = field(default_factory=TrashSettings)

    def defaults(self) -> Defaults:
        values = {key: getattr(self, key) for key in Defaults.__struct_fields__}
        values["mcp"] = self.default_mcp
        return Defaults(**values)


def settings_path() -> Path:
    return paths.config_dir() / "config.toml"


def load_settings() -> Settings:
    try:
        return read_toml(settings_path(), Settings)
    except FileNotFoundError:
        return Settings()


def guest_arch() -> Arch:
    name = load_settings().arch
    return native() if name == "native" else BY_NAME[name]
