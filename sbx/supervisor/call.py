"""One request on the control socket, as the supervisor sees it."""

import asyncio
import json
from typing import Any

import msgspec

from sbx.channel import packets


class Call:
    def __init__(
        self, args: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.args = args
        self.reader = reader
        self.writer = writer
        self.answered = False

    def send(self, kind: int, payload: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(packets.encode(kind, payload))

    def notice(self, text: str) -> None:
        self.send(packets.NOTICE, text.encode(errors="replace"))

    def answer(self, result: Any = None) -> None:
        """Send the result now. An operation that does so goes on to use `reader` and `writer` itself."""
        self.answered = True
        self.send(packets.RESULT, json.dumps(msgspec.to_builtins(result)).encode())
