"""The user's settings for a terminal that shows a guest's output."""

from sbx.config.settings import load_settings
from sbx.config.tables import TerminalSettings, parse_keys

__all__ = ["TerminalSettings", "parse_keys", "settings"]


def settings() -> TerminalSettings:
    return load_settings().terminal
