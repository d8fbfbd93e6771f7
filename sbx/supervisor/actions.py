"""Sending a held action that the user has approved, at most once."""

import asyncio

from sbx.audit.actions import Ledger
from sbx.errors import SbxError
from sbx.supervisor.egress import EgressService
from sbx.supervisor.mcp import McpService
from sbx.supervisor.service import Context

_TIMEOUT = 600


async def send(context: Context, digest: str) -> None:
    """After an error, the ledger says whether anything was sent."""
    ledger = Ledger(context.sandbox)
    action, body = await asyncio.to_thread(ledger.open, digest)
    sender = context.service(EgressService) if action.kind == "http" else context.service(McpService)
    with body:
        try:
            async with asyncio.timeout(_TIMEOUT):
                succeeded, detail = await sender.send(action, body, lambda: ledger.begin(digest))
        except TimeoutError:
            raise SbxError(f"there was no answer within {_TIMEOUT} s", "see `sbx log`") from None
    ledger.finish(digest, succeeded, detail)
    context.audit.record("action", digest=digest, outcome="done" if succeeded else "failed")
