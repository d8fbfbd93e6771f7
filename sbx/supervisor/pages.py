"""The supervisor's part in a sandbox's pages. A request for one can wake the machine, but never boot it."""

import asyncio
from typing import TYPE_CHECKING

from sbx.base.errors import SbxError, explain
from sbx.channel.mux import Stream, relay
from sbx.ports import pages
from sbx.ports.pages import Pages, Site
from sbx.sandbox import remotes
from sbx.sandbox.server import ControlCaller, answers
from sbx.supervisor.lifecycle import Lifecycle
from sbx.supervisor.monitor import Monitor
from sbx.vm.service import Service
from sbx.vm.status import MachineError, state_of

if TYPE_CHECKING:
    from sbx.ports.page_server import PageServer


class PageService(Service):
    def __init__(self, lifecycle: Lifecycle, monitor: Monitor) -> None:
        super().__init__(lifecycle.context)
        self._lifecycle, self._monitor = lifecycle, monitor
        self._server: PageServer | None = None
        self._site: Site | None = None

    @property
    def awaits_visit(self) -> bool:
        """Whether the supervisor must stay, though its machine is down."""
        if not self._server or self._lifecycle.closed:
            return False
        try:
            return state_of(self.context.sandbox) == "suspended"
        except SbxError:
            return False

    async def listen(self, only_again: bool = False) -> None:
        """`only_again`: not for the first time, which waits until the sandbox has been made."""
        sandbox = self.context.sandbox
        if self._server or not (name := pages.wanted_name(sandbox.task)):
            return
        try:
            self._site = before = Pages.of(sandbox).site
            if remotes.client_folder(sandbox.project) or (only_again and not before):
                return
            from sbx.ports.page_server import PageServer

            await (server := PageServer(sandbox, self)).listen(name)
        except (SbxError, OSError) as error:  # no reason to keep the sandbox down
            self.context.notice(f"warning: its pages cannot be opened: {explain(error) or error}")
            return
        self._server, self._site = server, server.site

    async def prepare(self, adopting: bool) -> None:
        await self.listen()

    async def opened(self) -> None:
        if self._server:
            self.context.spawn(self._server.watch())

    def environment(self) -> dict[str, str]:
        return {pages.VARIABLE: self._site.url()} if self._site else {}

    def busy(self) -> bool:
        return bool(self._server and self._server.awaited)

    @answers(pages.announce_site)
    def announce(self, site: Site) -> None:
        if site != self._site:
            Pages(site=site).store(self.context.sandbox)
            self._site = site

    @answers(pages.note_visit)
    def touch(self) -> None:
        self._monitor.touch()

    @answers(pages.await_servers)
    async def servers(self, known: list[int] | None) -> pages.Servers:
        return await self.context.guest.ask(
            pages.Servers, "await_servers", timeout=None, quiet=True, known=known, most=pages.MAX_PAGES
        )

    @answers(pages.dial_page)
    async def carry(self, port: int, wake: bool, caller: ControlCaller) -> None:
        stream = await self.dial(port, wake)
        caller.reply(None)
        await relay(stream, caller.reader, caller.writer)

    async def dial(self, port: int, wake: bool) -> Stream:
        lifecycle, name = self._lifecycle, self.context.sandbox.name
        if lifecycle.changing:
            await lifecycle.wait_for_transition()
        if wake and not lifecycle.running:
            await asyncio.shield(self._wake())  # the browser may leave, but a resume must not be cut short
        if not lifecycle.running:
            raise pages.is_down(self.context.sandbox, state_of(self.context.sandbox) == "suspended")
        if self._monitor.paused:
            raise self._monitor.paused
        try:
            return await self.context.guest.dial(port, quiet=True)
        except MachineError:
            raise
        except SbxError:
            raise SbxError(
                f'nothing listens on port {port} of "{name}" yet', "reload the page once its server runs"
            ) from None

    async def _wake(self) -> None:
        async with self._lifecycle.transition():
            if self._lifecycle.machine.resume_from and not self._lifecycle.running:
                self._lifecycle.record("lifecycle", event="wake", reason="its page was opened")
                await self._lifecycle.start()
