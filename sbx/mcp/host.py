"""What the gateway needs from the supervisor."""

from collections.abc import Callable
from typing import Any, Protocol

from sbx.config.settings import Settings
from sbx.mcp.launch import Launch
from sbx.mcp.servers import ServerConfig
from sbx.secrets.scrub import Scrubber


class GatewayHost(Protocol):
    scrubber: Scrubber

    @property
    def settings(self) -> Settings: ...

    @property
    def sandbox_name(self) -> str: ...

    @property
    def read_from(self) -> tuple[str, ...]:
        """The sensitive servers that the sandbox has read from."""

    def mark_read(self, server: str) -> None: ...

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append to the audit trail. Raises SbxError when that fails."""

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        """Ask the user. Returns why not, or None if they approve."""

    @property
    def holds_writes(self) -> bool: ...

    def propose(self, server: str, params: dict[str, Any], summary: str) -> str:
        """Keep a tool call for the user to send later. Returns its digest."""

    def approve_always(self, server: str, tool: str) -> None: ...

    async def launch(self, server: ServerConfig) -> Launch: ...
