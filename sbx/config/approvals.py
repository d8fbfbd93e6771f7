"""The [approvals] table of the user's settings."""

from sbx.config.reader import Section
from sbx.config.units import Duration


class ApprovalSettings(Section):
    # How long a request is held for an answer.
    timeout: Duration = Duration(120)
    # How long an approval waits for its request to be sent again.
    valid_for: Duration = Duration(600)
    notify: bool = True
