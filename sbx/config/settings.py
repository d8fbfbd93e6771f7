"""The user's own settings, from config.toml."""

from pathlib import Path
from typing import ClassVar, Literal

from msgspec import field

from sbx.config.agents import AgentSettings
from sbx.config.approvals import ApprovalSettings
from sbx.config.audit import AuditSettings
from sbx.config.debian import DebianSettings
from sbx.config.defaults import Defaults
from sbx.config.files import FileSettings
from sbx.config.hooks import HookSettings
from sbx.config.limits import LimitSettings
from sbx.config.mcp import McpSettings
from sbx.config.network import NetworkSettings
from sbx.config.reader import read_toml
from sbx.config.secrets import SecretSettings
from sbx.config.terminal import TerminalSettings
from sbx.state import paths


class Settings(Defaults, kw_only=True, forbid_unknown_fields=True):
    # `mcp` is both a flag and a table. A file that needs the two spells the flag `default_mcp`.
    UNLESS_A_TABLE: ClassVar[dict[str, str]] = {"mcp": "default_mcp"}

    default_mcp: list[str] = []
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    # Under KVM, whether guests may run virtual machines of their own.
    nested: bool = False
    agents: AgentSettings = field(default_factory=AgentSettings)
    approvals: ApprovalSettings = field(default_factory=ApprovalSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    debian: DebianSettings = field(default_factory=DebianSettings)
    files: FileSettings = field(default_factory=FileSettings)
    hooks: HookSettings = field(default_factory=HookSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    mcp: McpSettings = field(default_factory=McpSettings)  # type: ignore[assignment]
    network: NetworkSettings = field(default_factory=NetworkSettings)
    secrets: SecretSettings = field(default_factory=SecretSettings)
    terminal: TerminalSettings = field(default_factory=TerminalSettings)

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
