"""The [audit] table of the user's settings."""

from sbx.config.reader import Section


class AuditSettings(Section):
    pass
