"""Carries a WebSocket, once the server has agreed to it. A model's gets only messages that were checked."""

import asyncio
import contextlib

from sbx.egress import frames
from sbx.egress.bodies import refusing_unreadable
from sbx.egress.checker import DeniedError
from sbx.egress.gate import Transfer
from sbx.egress.model_check import UNREADABLE_HINT, ModelCheck
from sbx.egress.model_requests import MAX_BODY
from sbx.egress.refusals import websocket_refusal
from sbx.egress.screening import Screening
from sbx.egress.scrubbing import WebSocketScrubber
from sbx.http.limits import LARGEST_CHUNK
from sbx.http.pipes import Pipe, finish, splice
from sbx.policy.decision import Decision

_CLOSE_TIMEOUT = 1


async def carry(
    transfer: Transfer, screening: Screening, guest: tuple[Pipe, bytes], server: tuple[Pipe, bytes]
) -> None:
    """Each side comes with what has been read of it."""
    scrubber = WebSocketScrubber(transfer.gate.vault.scrubber) if screening.injection.scrubbed else None

    def inward(data: bytes) -> bytes:
        return transfer.count_received(scrubber.feed(data) if scrubber else data)

    if screening.model is None:
        return await splice(transfer.gate.budget, guest, server, transfer.count_sent, inward)
    assert transfer.decision is not None
    checked = _CheckedGuest(*guest, screening.model, transfer.decision)
    try:
        await splice(transfer.gate.budget, (checked, b""), server, transfer.count_sent, inward)
    except DeniedError as error:
        transfer.denied(error.decision)
        await checked.refuse(error.decision)
    return None


class _CheckedGuest:
    """The guest's end as a pipe, from which nothing of a message can be read until all of it has passed."""

    def __init__(self, pipe: Pipe, first: bytes, check: ModelCheck, decision: Decision) -> None:
        self._pipe = pipe
        self._check = check
        self._decision = decision
        self._messages = frames.MessageReader(MAX_BODY)
        self._messages.feed(first)
        self._gaps = frames.MessageGaps()
        self._writing = False

    async def read(self, limit: int = LARGEST_CHUNK, /) -> bytes:
        with refusing_unreadable(self._decision, UNREADABLE_HINT):
            # What was returned last has been sent by now, so it no longer counts.
            while True:
                self._check.hold(self._decision, self._messages.held)
                if message := self._messages.take():
                    break
                if not (data := await self._pipe.read(limit)):
                    return b""
                self._messages.feed(data)
            if not message.is_control:
                await self._check.check_message(self._decision, message.frames)
        return b"".join(message.frames)

    async def write(self, data: bytes, /) -> None:
        self._gaps.feed(data)
        self._writing = True
        await self._pipe.write(data)
        self._writing = False

    def write_eof(self) -> None:
        self._pipe.write_eof()

    async def send_close_notify(self) -> None:
        if notify := getattr(self._pipe, "send_close_notify", None):
            await notify()

    def abort(self) -> None:
        self._pipe.abort()

    async def refuse(self, refusal: Decision) -> None:
        """In the middle of a server's message there is no place for the reason, which is in the log."""
        if self._writing or not self._gaps.at_gap:
            return
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._pipe.write(websocket_refusal(refusal))
                await finish(self._pipe)
                # Closing with unread input would reset the connection, and the client would lose the reason.
                while await self._pipe.read():
                    pass
