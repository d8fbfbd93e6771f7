"""The tables of config.toml, one class each. [terminal] is in terminal.py, with its key parser."""

from typing import Annotated, Literal

from msgspec import Meta

from sbx.config.reader import BadValueError, Section
from sbx.config.units import Duration, Size

Count = Annotated[int, Meta(ge=1)]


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
        if self.max_size < 1 << 20:
            raise BadValueError(("max_size",), "audit.max_size must be at least 1M", 'write it like "256M"')


class DebianSettings(Section):
    # Unset: what this host's apt uses, or else Debian's own.
    mirror: str | None = None
    # Empty: no security updates.
    security_mirror: str | None = None

    def __post_init__(self) -> None:
        for key, url in (("mirror", self.mirror), ("security_mirror", self.security_mirror or None)):
            if url is not None and (
                not url.lower().startswith(("http://", "https://")) or len(url.split()) > 1
            ):
                raise BadValueError(
                    (key,), f"{key} is not an http:// or https:// URL", "give the folder that holds dists/"
                )


class FileSettings(Section):
    # Names of folders, such as node_modules, that a mounted workspace keeps on the guest's disk.
    guest_only: list[str] = []
    # Globs of files that stay visible although they are named like secrets.
    show: list[str] = []
    # Whether edits on the host reach file watchers in the guest.
    events: bool = True
    # The most that one `cp` or `pull` accepts from a guest.
    max_transfer: Size = Size(10 << 30)

    def __post_init__(self) -> None:
        self.guest_only = [name.removeprefix("./").rstrip("/") for name in self.guest_only]
        for position, name in enumerate(self.guest_only):
            if name in ("", ".", "..", ".git") or any(sign in name for sign in "/\\*?[\0\n"):
                raise BadValueError(
                    ("guest_only", position),
                    f"{name!r} cannot be kept on the guest's disk",
                    'give the plain name of a folder, like "node_modules"; it counts at any depth',
                )


class HookSettings(Section):
    # For each program in the hooks folder.
    timeout: Duration = Duration(30)
    # For each command in the guest.
    setup_timeout: Duration = Duration(30 * 60)
    start_timeout: Duration = Duration(120)

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            if getattr(self, key) <= 0:
                raise BadValueError((key,), f"hooks.{key} must be more than zero", 'write it like "30s"')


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
            if getattr(self, name) <= 0:
                raise BadValueError(
                    (name,), f"mcp.{name} must be more than zero", "raise it, or remove the line"
                )


class NetworkSettings(Section):
    # Relative paths start at the folder of config.toml.
    ca_files: list[str] = []
    # Unset: the proxy variables of the environment. Empty: none.
    upstream_proxy: str | None = None
    no_proxy: list[str] = []
    hosts: dict[str, str] = {}
    max_open_requests: Count = 768
    # A burst of ten times this many is allowed.
    max_requests_per_second: Count = 2000


class SecretSettings(Section):
    # Unset: the keyring where one runs, else the file.
    backend: Literal["keyring", "file"] | None = None
