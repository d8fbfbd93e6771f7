"""The user's own settings, from config.toml."""

from pathlib import Path
from typing import ClassVar, Literal

from msgspec import field

from sbx.arch import BY_NAME, Arch, native
from sbx.config import tables
from sbx.config.defaults import Defaults
from sbx.config.reader import read_toml
from sbx.state import paths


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
    agents: tables.AgentSettings = field(default_factory=tables.AgentSettings)
    approvals: tables.ApprovalSettings = field(default_factory=tables.ApprovalSettings)
    audit: tables.AuditSettings = field(default_factory=tables.AuditSettings)
    debian: tables.DebianSettings = field(default_factory=tables.DebianSettings)
    files: tables.FileSettings = field(default_factory=tables.FileSettings)
    hooks: tables.HookSettings = field(default_factory=tables.HookSettings)
    kubernetes: tables.KubernetesSettings = field(default_factory=tables.KubernetesSettings)
    limits: tables.LimitSettings = field(default_factory=tables.LimitSettings)
    mcp: tables.McpSettings = field(default_factory=tables.McpSettings)  # type: ignore[assignment]
    network: tables.NetworkSettings = field(default_factory=tables.NetworkSettings)
    secrets: tables.SecretSettings = field(default_factory=tables.SecretSettings)
    terminal: tables.TerminalSettings = field(default_factory=tables.TerminalSettings)
    trash: tables.TrashSettings = field(default_factory=tables.TrashSettings)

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
