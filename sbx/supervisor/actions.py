"""Sending a held action that the user has approved, at most once."""

import asyncio

from sbx.audit.actions import Ledger
from sbx.errors import SbxError
from sbx.policy.calls import send_action
from sbx.supervisor.egress import EgressService
from sbx.supervisor.mcp import McpService
from sbx.supervisor.server import answers
from sbx.supervisor.service import Service

_TIMEOUT = 600


class ActionService(Service):
    @answers(send_action)
    async def send(self, digest: str) -> None:
        """After an error, the ledger says whether anything was sent."""
        ledger = Ledger(self.context.sandbox)
        action, body = await asyncio.to_thread(ledger.open, digest)
        sender = (
            self.context.service(EgressService) if action.kind == "http" else self.context.service(McpService)
        )
        with body:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    succeeded, detail = await sender.send(action, body, lambda: ledger.begin(digest))
            except TimeoutError:
                raise SbxError(f"there was no answer within {_TIMEOUT} s", "see `sbx log`") from None
        ledger.finish(digest, succeeded, detail)
        self.context.audit.record("action", digest=digest, outcome="done" if succeeded else "failed")
