"""The workspace's part in a sandbox's life: the file server, its guards, and the guest's mounts."""

import asyncio
import json
from pathlib import Path

from sbx.process import Process
from sbx.state.files import write_atomic
from sbx.state.sandbox import Mount
from sbx.supervisor.service import Service
from sbx.workspace import share


class WorkspaceService(Service):
    @property
    def _server_path(self) -> Path:
        return self.context.sandbox.run_dir / "share.pid"

    def _folders(self) -> list[Mount]:
        sandbox = self.context.sandbox
        project = [Mount(sandbox.project, sandbox.project)] if sandbox.workspace == "mount" else []
        return project + sandbox.mounts

    def _end_server(self) -> None:
        if self._server_path.exists():
            Process(*json.loads(self._server_path.read_bytes())).end()
            self._server_path.unlink()

    def _start_server(self) -> None:
        from sbx.image import store

        sandbox = self.context.sandbox
        self._end_server()
        server = share.serve(store.of(sandbox).tools, sandbox.run_dir / "share.sock", self._folders())
        write_atomic(self._server_path, json.dumps(server).encode())

    async def prepare(self, adopting: bool) -> None:
        if self.context.sandbox.shares_folders and not adopting:
            await asyncio.to_thread(self._start_server)

    async def bind(self) -> None:
        await self.context.guest.call(
            "workspace",
            root=self.context.sandbox.guest_root,
            shared=[folder.guest for folder in self._folders()],
            local=[],
            git_settings="[safe]\n\tdirectory = *\n",
        )

    async def stopped(self) -> None:
        await asyncio.to_thread(self._end_server)
