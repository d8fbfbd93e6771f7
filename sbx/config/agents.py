"""The [agents] table of the user's settings."""

from sbx.config.reader import Section


class AgentSettings(Section):
    # Whether the user's own instructions, skills, commands and settings are copied into sandboxes.
    personal: bool = True
