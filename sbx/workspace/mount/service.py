"""The workspace service: the file server, its guard, and the guest's mounts."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.images import store
from sbx.sandbox.record import Mount
from sbx.tree.nofollow import below
from sbx.vm import status
from sbx.vm.records import Machine
from sbx.vm.service import Context, Service
from sbx.workspace import boot_settings, discovery, identity, mounts, scan
from sbx.workspace.mount import share
from sbx.workspace.record import Finding, shared_folders

if TYPE_CHECKING:
    from sbx.workspace.mount.guard import ShareGuard

log = logging.getLogger(__name__)

# Faster than any guest can look files up, per second.
_LOOKUP_RATE = 100_000
_PER_CALL = 500
_PAUSE, _MAX_PAUSE = 0.025, 0.5


class GuardService(Service):
    """Runs a `ShareGuard`, and ends the machine with the message FAILURE if that fails."""

    FAILURE: str
    _guard: "ShareGuard | None" = None

    def _attach(self, guard: "ShareGuard", loop: asyncio.AbstractEventLoop) -> None:
        self._guard = guard
        guard.on_finding = lambda finding: loop.call_soon_threadsafe(self._found, finding)
        guard.on_failure = lambda: loop.call_soon_threadsafe(self._failed)

    def _found(self, finding: Finding) -> None:
        self.context.notice(str(finding))
        self.context.audit.record("disarmed", path=finding.path, what=finding.what)

    def _failed(self) -> None:
        self.context.emit("fatal", message=self.FAILURE)

    async def flush(self, at_rest: bool = False) -> None:
        """Git hooks and config that the guest wrote are disabled before `sbx exec` returns."""
        if self._guard:
            await asyncio.to_thread(self._guard.flush)

    def _close_guard(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.close()

    async def stopped(self) -> None:
        await asyncio.to_thread(self._close_guard)


class WorkspaceService(GuardService):
    FAILURE = "the shared folders can no longer be guarded"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._folders: list[Mount] = []
        self._server: Process | None = None
        self._git_settings = self._git_ignore = ""
        self._edited = asyncio.Event()
        self._masked = asyncio.Event()

    async def sweep(self) -> None:
        if self._guard:
            await asyncio.to_thread(self._guard.sweep)

    async def prepare(self, adopting: bool) -> None:
        await asyncio.to_thread(self._prepare, adopting, asyncio.get_running_loop())

    def _prepare(self, adopting: bool, loop: asyncio.AbstractEventLoop) -> None:
        sandbox = self.context.sandbox
        self._folders = shared_folders(sandbox)
        if sandbox.is_live and not os.path.isdir(sandbox.project):
            raise SbxError(
                f"the project {sandbox.project} is gone",
                f"if you moved it, run `sbx relocate {sandbox.name}` in its new place",
            )
        if not adopting and sandbox.workspace == "mount":  # a file server that runs has its folder open
            discovery.check_mounted(sandbox)
        if not adopting and not Machine.of(sandbox).resume_from:
            boot_settings.decide(sandbox, self.context.settings)
        if self._folders:
            from sbx.workspace.mount.guard import ShareGuard

            self._close_guard()
            noted = sandbox.run_dir / status.SHARE_SERVER
            self._server = Process.noted(noted) if adopting else self._start_server()
            if self._server is None or not self._server.alive():
                raise SbxError("the file server of the shared folders is gone", "start the sandbox again")
            guard = ShareGuard(sandbox, self.context.settings.files, self._server)
            self._attach(guard, loop)
            guard.on_changes = lambda: loop.call_soon_threadsafe(self._edited.set)
            guard.on_masks = lambda: loop.call_soon_threadsafe(self._masked.set)
            guard.start(adopting)
            if guard.short_of_watches:
                loop.call_soon_threadsafe(self.context.notice, scan.SHORT_OF_WATCHES)
        self._git_settings, self._git_ignore = identity.for_guest(sandbox)

    def _start_server(self) -> Process:
        sandbox = self.context.sandbox
        status.end_share_server(sandbox.run_dir)
        for folder in self._folders:
            mounts.check_shareable(folder.host)
            mounts.check_case(folder.host)
        return share.serve(store.of(sandbox).tools, sandbox.run_dir, self._folders)

    async def bind(self) -> None:
        self._masked.clear()
        await self._mount()

    async def _mount(self) -> None:
        sandbox, guard = self.context.sandbox, self._guard
        masked = guard.hider.paths() if guard else []
        hidden = [inside for path in masked if (inside := below(path, sandbox.project))]
        own = sorted(guard.guest_only) if guard else []
        local = [sandbox.guest_root + path.removeprefix(sandbox.project) for path in own]
        await self.context.guest.call(
            "workspace",
            root=sandbox.guest_root,
            shared=[folder.guest for folder in self._folders],
            local=[sandbox.guest_root] if sandbox.workspace in ("clone", "sync") else local,
            git_settings=self._git_settings,
            git_ignore=self._git_ignore + identity.ignoring(hidden[:5000]),
        )

    async def opened(self) -> None:
        if self._guard and self._server:
            self.context.spawn(self._forward(self._guard))
            self.context.spawn(self._follow_masks())
            self.context.spawn(self._limit_file_handles(self._server))

    def _in_guest(self, path: str) -> list[str]:
        places = ((folder.guest, below(path, folder.host)) for folder in self._folders)
        return [f"{top}/{inside}".rstrip("/") for top, inside in places if inside is not None]

    async def _forward(self, guard: "ShareGuard") -> None:
        while True:
            if not guard.changes.waiting:
                await self._edited.wait()
            self._edited.clear()
            began = time.monotonic()
            batch = await asyncio.to_thread(guard.changes.take)
            stale = [place for path in batch.stale for place in self._in_guest(path)]
            edited = [(place, when) for path, when in batch.edited for place in self._in_guest(path)]
            while stale or edited:
                with _ignoring_guest_errors():
                    await self.context.guest.call("workspace_changed", stale=stale, edited=edited[:_PER_CALL])
                stale, edited = [], edited[_PER_CALL:]
            # Most edits are the guest's own, so limit the time that it spends on being told of them.
            await asyncio.sleep(min(max(4 * (time.monotonic() - began), _PAUSE), _MAX_PAUSE))

    async def _follow_masks(self) -> None:
        while True:
            await self._masked.wait()
            self._masked.clear()
            self.context.emit("covers-changed")
            with _ignoring_guest_errors():
                await self._mount()
            await asyncio.sleep(0.2)

    async def _limit_file_handles(self, server: Process) -> None:
        """virtiofsd keeps a handle on every file that the guest remembers, and a project can have more."""
        while handles := await asyncio.to_thread(share.handles, server):
            used, limit = handles
            if used > limit // 2:
                with _ignoring_guest_errors():
                    await self.context.guest.call("workspace_forget")
            await asyncio.sleep(max((limit - used) / _LOOKUP_RATE, 0.1))

    async def stopped(self) -> None:
        try:
            await asyncio.to_thread(status.end_share_server, self.context.sandbox.run_dir)
        finally:
            await super().stopped()


@contextlib.contextmanager
def _ignoring_guest_errors() -> Iterator[None]:
    """For calls that only keep the guest's view fresh. No protection depends on them."""
    try:
        yield
    except SbxError as error:
        log.info("the guest missed news of the workspace: %s", error.message)
