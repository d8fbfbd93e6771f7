"""The [agents] table of the user's settings."""

from sbx.config.reader import Section


class AgentSettings(Section):
    pass
