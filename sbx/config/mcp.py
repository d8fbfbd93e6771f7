"""The [mcp] table of the user's settings."""

from typing import Annotated

from msgspec import Meta

from sbx.config.reader import Section
from sbx.config.units import Duration, Size


class McpSettings(Section):
    # Long enough for `npx` to download a server.
    start_timeout: Duration = Duration(120)
    call_timeout: Duration = Duration(10 * 60)
    max_request: Size = Size(4 << 20)
    max_result: Size = Size(16 << 20)
    # For each server of a sandbox.
    max_calls: Annotated[int, Meta(ge=1)] = 16

    def __post_init__(self) -> None:
        for name in ("start_timeout", "call_timeout", "max_request", "max_result"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be more than zero")
