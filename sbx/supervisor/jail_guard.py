"""A jailed MCP server that writes to a synced project passes the sync's rules, and needs a mount's guard.

The guard cannot tell the user's new git settings from planted ones, so a server that only reads gets none.
"""

import asyncio
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sbx.mcp.grants import load_grants
from sbx.mcp.reach import jail_of
from sbx.mcp.servers import load_servers
from sbx.supervisor.jail_masks import writes_to
from sbx.supervisor.mcp_launch import surroundings
from sbx.supervisor.service import Context, Service
from sbx.workspace.record import Finding, JailGuardState

if TYPE_CHECKING:
    from sbx.workspace.guard import ShareGuard


class JailGuardService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._guard: ShareGuard | None = None

    def _is_needed(self) -> bool:
        sandbox = self.context.sandbox
        if sandbox.workspace != "sync":
            return False
        granted = load_grants(sandbox)
        servers = [each for name, each in load_servers().items() if name in granted] if granted else []
        jails = filter(None, (jail_of(each, surroundings(sandbox)) for each in servers))
        return any(writes_to(each, sandbox.project) for each in jails) or JailGuardState.of(sandbox).armed

    async def prepare(self, adopting: bool) -> None:
        await self.reload()

    async def reload(self) -> None:
        if self._guard or not self._is_needed():
            return
        from sbx.workspace.guard import ShareGuard

        context, later = self.context, asyncio.get_running_loop().call_soon_threadsafe
        as_mounted = replace(context.sandbox, workspace="mount", mounts=[])
        guard = self._guard = ShareGuard(as_mounted, context.settings.files, for_jails=True)
        guard.on_finding = lambda finding: later(self._found, finding)
        guard.on_masks = lambda: later(context.emit, "covers-changed")
        guard.on_failure = lambda: later(self._failed)
        try:
            await asyncio.to_thread(guard.start)
        except Exception:
            self._failed()
            raise

    def _failed(self) -> None:
        self.context.emit("fatal", message="the project can no longer be guarded from its MCP servers")

    def _found(self, finding: Finding) -> None:
        self.context.notice(str(finding))
        self.context.audit.record("disarmed", path=finding.path, what=finding.what)

    async def settle(self, at_rest: bool = False) -> None:
        if self._guard:
            await asyncio.to_thread(self._guard.settle)

    async def stopped(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            await asyncio.to_thread(guard.close)
