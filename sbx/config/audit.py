"""The [audit] table of the user's settings."""

from sbx.config.reader import Section
from sbx.config.units import Size


class AuditSettings(Section):
    # For each sandbox. Beyond it the oldest records are condensed.
    max_size: Size = Size(256 << 20)

    def __post_init__(self) -> None:
        if self.max_size < 1 << 20:
            raise ValueError("max_size must be at least 1M")
