"""The terminal under the screen. Textual's own driver cannot tell typed keys from pasted ones."""

import codecs
import contextlib
import os
import select
import signal
import termios
import time

from textual import events
from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

from sbx.base.text import visible
from sbx.cli import output

_LONGEST_BURST = 1 << 18


class Burst(Message):
    """Keys that arrived together. They were pasted, typed ahead, or meant for another program."""

    def __init__(self, keys: list[events.Key]) -> None:
        super().__init__()
        self.keys = keys


class Terminal(LinuxDriver):
    def write(self, data: str) -> None:
        """Textual's writer would wait for ever on a terminal that was closed."""
        with contextlib.suppress(OSError):
            output.write_all(1, data.encode(errors="replace"))

    def run_input_thread(self) -> None:
        parser, decode = XTermParser(), codecs.getincrementaldecoder("utf-8")("replace").decode
        try:
            while not self.exit_event.is_set():
                data = self._read()
                self._deliver([*(parser.feed(text) if (text := decode(data)) else ()), *parser.tick()])
        except (OSError, EOFError):
            os.kill(os.getpid(), signal.SIGHUP)

    def start_application_mode(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcflush(self.fileno, termios.TCIFLUSH)
        super().start_application_mode()  # type: ignore[no-untyped-call]

    def _read(self) -> bytes:
        data = b""
        while len(data) < _LONGEST_BURST and select.select([self.fileno], [], [], 0.01 if data else 0.1)[0]:
            if not (piece := os.read(self.fileno, 4096)):
                raise EOFError
            data += piece
        return data

    def _deliver(self, messages: list[Message]) -> None:
        keys = [each for each in messages if isinstance(each, events.Key)]
        # What follows a paste at once may be a part of it, after a forged end mark.
        is_burst = len(keys) > 1 or any(isinstance(each, events.Paste) for each in messages)
        for each in messages:
            each.time = time.monotonic()
            if isinstance(each, events.Paste):
                each.text = visible(each.text.replace("\r\n", "\n").replace("\r", "\n"))
            if not (is_burst and isinstance(each, events.Key)):
                self.process_message(each)
        if is_burst and keys:
            self.process_message(Burst(keys))
