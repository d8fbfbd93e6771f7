"""The user's own settings, from config.toml."""

from pathlib import Path
from typing import Literal

from msgspec import field

from sbx.config.agents import AgentSettings
from sbx.config.approvals import ApprovalSettings
from sbx.config.audit import AuditSettings
from sbx.config.files import FileSettings
from sbx.config.limits import LimitSettings
from sbx.config.mcp import McpSettings
from sbx.config.network import NetworkSettings
from sbx.config.reader import Section, read_toml
from sbx.config.secrets import SecretSettings
from sbx.config.terminal import TerminalSettings
from sbx.state import paths


class Settings(Section):
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    agents: AgentSettings = field(default_factory=AgentSettings)
    approvals: ApprovalSettings = field(default_factory=ApprovalSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    files: FileSettings = field(default_factory=FileSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    mcp: McpSettings = field(default_factory=McpSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    secrets: SecretSettings = field(default_factory=SecretSettings)
    terminal: TerminalSettings = field(default_factory=TerminalSettings)


def settings_path() -> Path:
    return paths.config_dir() / "config.toml"


def load_settings() -> Settings:
    try:
        return read_toml(settings_path(), Settings)
    except FileNotFoundError:
        return Settings()
