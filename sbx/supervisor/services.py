"""The order of the subjects' services, and the two services that span several subjects."""

import asyncio
import contextlib
from typing import Any

from sbx.agents.service import AgentService
from sbx.audit.actions import Ledger
from sbx.base.errors import SbxError
from sbx.channel.mux import Stream, relay
from sbx.environment.service import ContainerService, HookService
from sbx.mcp.grants import HOST, accept_mcp, ask_approval
from sbx.mcp.service import JailGuardService, McpService
from sbx.policy.approvals import send_action
from sbx.policy.service import PolicyService
from sbx.ports.record import dial_port
from sbx.ports.service import PortService
from sbx.proxy.service import ProxyService
from sbx.sandbox import client, origin
from sbx.sandbox.server import ControlCaller, answers
from sbx.secrets.service import SecretService, SigningService
from sbx.vm.service import Context, Service
from sbx.workspace.mount.service import WorkspaceService

_ACTION_TIMEOUT = 600
_WAIT_FOR_CLIENT = 20
_NO_CLIENT = b"sbx: the MCP servers run on the user's machine, which is not connected\n"
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: %d\r\n\r\n%s" % (len(_NO_CLIENT), _NO_CLIENT)


class RemoteClientService(Service):
    """Gives a client on another machine the guest's ports and its MCP connections."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: list[asyncio.Future[Stream]] = []
        self._arrived = asyncio.Event()
        self._finished: dict[Stream, asyncio.Future[None]] = {}

    def claims(self, host: str, port: int) -> bool:
        is_gateway = port == 80 and host.lower().removesuffix(".") == HOST
        return is_gateway and origin.client_folder(self.context.sandbox.project) is not None

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        try:
            async with asyncio.timeout(_WAIT_FOR_CLIENT):
                while not self._waiting:
                    self._arrived.clear()
                    await self._arrived.wait()
        except TimeoutError:
            await stream.write(_REFUSAL)
            return
        # The latest, since an earlier one may be of a connection that is dead.
        taken = self._waiting.pop()
        taken.set_result(stream)
        await asyncio.shield(self._finished.setdefault(stream, asyncio.get_running_loop().create_future()))

    async def release(self) -> None:
        while self._waiting:
            self._waiting.pop().set_exception(client.not_running(self.context.sandbox))

    @answers(accept_mcp)
    async def accept(self, caller: ControlCaller) -> None:
        self._waiting.append(taken := asyncio.get_running_loop().create_future())
        self._arrived.set()
        leaving = asyncio.ensure_future(caller.reader.read(1))
        await asyncio.wait((taken, leaving), return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if not taken.done():
            self._waiting.remove(taken)
            return
        stream = taken.result()
        try:
            with contextlib.suppress(asyncio.CancelledError, OSError):
                await leaving
            caller.reply(self.context.service(PolicyService).sensitive)
            await relay(stream, caller.reader, caller.writer)
        finally:
            self._finished.pop(stream).set_result(None)

    @answers(dial_port)
    async def dial(self, port: int, caller: ControlCaller) -> None:
        stream = await self.context.guest.dial(port)
        caller.reply(None)
        await relay(stream, caller.reader, caller.writer)

    @answers(ask_approval)
    async def ask(self, summary: str, action: dict[str, Any], may_be_always: bool) -> tuple[str | None, bool]:
        always = asyncio.Event()
        answer = await self.context.service(PolicyService).ask(
            "mcp", summary, action, always.set if may_be_always else None
        )
        return None if answer.approved else answer.reason, always.is_set()


class ActionService(Service):
    """Sends a held action that the user has approved, at most once."""

    @answers(send_action)
    async def send(self, digest: str) -> None:
        """After an error, the ledger says whether anything was sent."""
        ledger = Ledger(self.context.sandbox)
        action, body = await asyncio.to_thread(ledger.open, digest)
        sender = (
            self.context.service(ProxyService) if action.kind == "http" else self.context.service(McpService)
        )
        with body:
            try:
                async with asyncio.timeout(_ACTION_TIMEOUT):
                    succeeded, detail = await sender.send(action, body, lambda: ledger.begin(digest))
            except TimeoutError:
                raise SbxError(f"there was no answer within {_ACTION_TIMEOUT} s", "see `sbx log`") from None
        ledger.finish(digest, succeeded, detail)
        self.context.audit.record("action", digest=digest, outcome="done" if succeeded else "failed")


# The proxy claims every destination, so it comes after those that claim some.
SERVICES = (
    ContainerService,
    HookService,
    WorkspaceService,
    PolicyService,
    SecretService,
    SigningService,
    JailGuardService,
    RemoteClientService,
    McpService,
    AgentService,
    PortService,
    ActionService,
    ProxyService,
)
