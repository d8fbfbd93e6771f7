"""The [terminal] table of the user's settings."""

from sbx.config.reader import Section


class TerminalSettings(Section):
    pass
