"""The [approvals] table of the user's settings."""

from sbx.config.reader import Section


class ApprovalSettings(Section):
    pass
