"""The supervisor's services that stay on this machine: published ports and the MCP gateway."""

import asyncio
from collections.abc import Callable
from typing import Any

from sbx.channel.mux import Stream
from sbx.control.ports import dial_port
from sbx.mcp.calls import ask_approval, mark_sensitive
from sbx.remote.link.far import FarSupervisor
from sbx.supervisor.mcp import McpService
from sbx.supervisor.ports import PortService
from sbx.supervisor.service import Context


class Ports(PortService):
    def __init__(self, context: Context, far: FarSupervisor) -> None:
        super().__init__(context)
        self._far = far

    async def dial(self, port: int) -> Stream:
        return (await self._far.ask(dial_port, port))[1]


class Gateway(McpService):
    """It checks the grants here, so the other machine can do no more with a server than the guest may."""

    def __init__(self, context: Context, far: FarSupervisor) -> None:
        super().__init__(context)
        self._far = far
        self.marked: list[str] = []
        self.recorded = asyncio.Event()

    @property
    def read_from(self) -> tuple[str, ...]:
        return tuple(self.marked)

    def mark_read(self, server: str) -> None:
        # Every time, since the mark may have been cleared there.
        self._far.tell(mark_sensitive, server)
        self.marked = sorted({*self.marked, server})

    def record(self, kind: str, /, **fields: Any) -> int:
        self.recorded.set()
        return super().record(kind, **fields)

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        (refusal, is_always), stream = await self._far.ask(ask_approval, summary, action, bool(always))
        stream.close()
        if is_always and always:
            always()
        return refusal
