"""The user's terminal, while a program in the guest has it."""

import contextlib
import os
import select
import termios
import tty
from typing import Any, Self

from sbx.api.terminal import TerminalSettings, parse_keys
from sbx.cli.terminal.detach import DetachWatcher
from sbx.cli.terminal.escapes import EscapeFilter

_STDIN, _STDOUT = 0, 1
_SAVE_TITLE, _RESTORE_TITLE = b"\x1b[22;0t", b"\x1b[23;0t"


class Terminal:
    """Raw mode inside the `with` block; afterwards the terminal is as it was, whatever the guest did."""

    def __init__(self, settings: TerminalSettings) -> None:
        keys = parse_keys(settings.detach_key)
        # For messages. Empty if detaching is switched off.
        self.detach_key = " ".join(f"Ctrl-{key.upper()}" if ctrl else key for key, ctrl in keys)
        self._filter = EscapeFilter(settings)
        self._watcher = DetachWatcher(settings.detach_key)
        self._saved: list[Any] | None = None
        self._keeps_title = settings.title or settings.passthrough
        self._title_saved = False
        self._styled = False

    def __enter__(self) -> Self:
        if os.isatty(_STDIN):
            self._saved = termios.tcgetattr(_STDIN)
            # Not TCSAFLUSH: what was typed ahead is meant for the program.
            tty.setraw(_STDIN, termios.TCSADRAIN)
        return self

    def __exit__(self, *_: object) -> None:
        # Both fail when the window is gone, and then there is nothing to restore.
        try:
            with contextlib.suppress(OSError):
                if self._styled:
                    _write(self._filter.modes.undo() + (_RESTORE_TITLE if self._title_saved else b""))
        finally:
            with contextlib.suppress(termios.error):
                if self._saved is not None:
                    # Unread mouse reports and answers to the guest's queries must not reach the shell.
                    termios.tcsetattr(_STDIN, termios.TCSAFLUSH, self._saved)

    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        for handle in (_STDOUT, _STDIN):
            with contextlib.suppress(OSError):
                columns, rows = os.get_terminal_size(handle)
                if rows and columns:
                    return rows, columns
        return 24, 80

    def show(self, data: bytes, replay: bool = False) -> None:
        """Raises OSError when the window is gone."""
        shown = self._filter.feed(data, replay)
        self._styled = self._styled or b"\x1b" in shown or b"\x0e" in shown
        if self._keeps_title and not self._title_saved and any(b"\x1b]%d;" % n in shown for n in range(3)):
            self._title_saved = True
            shown = _SAVE_TITLE + shown
        _write(shown)

    def typed(self, data: bytes) -> tuple[bytes, bool]:
        """What to send to the program, and whether the detach key came after it."""
        return self._watcher.feed(data)


def _write(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(_STDOUT, rest) :]
        except BlockingIOError:
            select.select([], [_STDOUT], [])
