"""The [mcp] table of the user's settings."""

from sbx.config.reader import Section


class McpSettings(Section):
    pass
