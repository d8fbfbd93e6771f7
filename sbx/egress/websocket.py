"""Carries a WebSocket, once the server has agreed to it."""

from sbx.egress.gate import Transfer
from sbx.egress.screening import Screening
from sbx.egress.scrubbing import WebSocketScrubber
from sbx.http.pipes import Pipe, splice


async def carry(
    transfer: Transfer, screening: Screening, guest: tuple[Pipe, bytes], server: tuple[Pipe, bytes]
) -> None:
    """Each side comes with what has been read of it."""
    frames = WebSocketScrubber(transfer.gate.vault.scrubber) if screening.injection.scrubbed else None

    def inward(data: bytes) -> bytes:
        return transfer.count_received(frames.feed(data) if frames else data)

    await splice(transfer.gate.budget, guest, server, transfer.count_sent, inward)
