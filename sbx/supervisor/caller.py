"""A client's connection to the control socket, as the supervisor sees it."""

import asyncio

from sbx.channel import packets
from sbx.control import messages


class ControlCaller:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self._replied = False

    def send(self, kind: int, payload: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(packets.encode(kind, payload))

    def notice(self, text: str) -> None:
        self.send(packets.NOTICE, text.encode(errors="replace"))

    def reply(self, value: object) -> None:
        """Only the first reply is sent, so a handler can reply early and then stream."""
        if not self._replied:
            self._replied = True
            self.send(packets.RESULT, messages.encode(value))
