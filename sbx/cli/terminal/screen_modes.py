"""What a program has changed in the terminal, and the sequences that change it back. No I/O."""

import re

_ALTERNATE_SCREENS = (47, 1047, 1049)
_MOUSE = (9, 1000, 1002, 1003, 1005, 1006, 1007, 1015, 1016)
# The private modes that a guest may set, each with whether it is on in a terminal at rest.
DEC_DEFAULTS = dict.fromkeys(
    (1, 4, 5, 6, 12, 45, 66, 69, 1004, 1048, 2004, 2026, 2027, 2031, 2048, *_ALTERNATE_SCREENS, *_MOUSE),
    False,
) | {7: True, 25: True}

_MODES = re.compile(r"\[\?([0-9;]+)([hl])")
_KEYBOARD = re.compile(r"\[([<>=])([0-9]*)[0-9;]*u")
_TITLE_STACK = re.compile(r"\[2([23])(?:;[0-9;]*)?t")
_MAX_DEPTH = 64
# A sequence, without its ESC, and what undoes it.
_UNDO = [
    (re.compile(pattern), undo)
    for pattern, undo in (
        (r"\[[0-9;]*[0-9][0-9;]*r", "\x1b7\x1b[r\x1b8"),
        (r"\[4h", "\x1b[4l"),
        (r"=", "\x1b>"),
        (r"[()][0A]|\x0e", "\x0f\x1b(B\x1b)B"),
        (r"\[[0-9]* q", "\x1b[0 q"),
        (r"\[1\"q", '\x1b[0"q'),
        (r"\[>4;[1-3]m", "\x1b[>4m"),
        (r"H|\[[0-9;]*g", "\x1b7\x1b[3g\r" + "\x1b[8C\x1bH" * 40 + "\x1b8"),
        (r"\]4;[^?]*", "\x1b]104\x1b\\"),
        (r"\]10;[^?]*", "\x1b]110\x1b\\"),
        (r"\]11;[^?]*", "\x1b]111\x1b\\"),
        (r"\]12;[^?]*", "\x1b]112\x1b\\"),
        (r"\]8;.*", "\x1b]8;;\x1b\\"),
        (r"\]9;4;.*", "\x1b]9;4;0\x1b\\"),
    )
]


class ScreenModes:
    def __init__(self) -> None:
        self._changed: set[int] = set()
        self._undo: dict[str, None] = {}
        self._alternate: int | None = None
        # The main and the alternate screen each have a stack of keyboard modes.
        self._keyboard_depth = [0, 0]
        self._keyboard_base_changed = [False, False]
        self._title_depth = 0

    def note(self, body: str) -> bool:
        """Record a sequence, less its ESC and terminator. False if it would undo the host's own state."""
        if modes := _MODES.fullmatch(body):
            for number in filter(None, modes[1].split(";")):
                self._set(int(number), modes[2] == "h")
        elif keyboard := _KEYBOARD.fullmatch(body):
            return self._keyboard(keyboard[1], int(keyboard[2] or 1))
        elif title := _TITLE_STACK.fullmatch(body):
            depth = self._title_depth + (1 if title[1] == "2" else -1)
            if not 0 <= depth <= _MAX_DEPTH:
                return False
            self._title_depth = depth
        else:
            self._undo.update((undo, None) for pattern, undo in _UNDO if pattern.fullmatch(body))
        return True

    def _set(self, mode: int, on: bool) -> None:
        if mode in _ALTERNATE_SCREENS:
            self._alternate = mode if on else None
        elif on == DEC_DEFAULTS.get(mode, False):
            self._changed.discard(mode)
        elif mode != 1048 and mode < 10000:
            self._changed.add(mode)

    def _keyboard(self, action: str, count: int) -> bool:
        screen = int(self._alternate is not None)
        depth = self._keyboard_depth[screen] + {">": 1, "<": -max(count, 1), "=": 0}[action]
        if depth > _MAX_DEPTH:
            return False
        if depth < 0 and self._keyboard_depth[screen] == 0 and not self._keyboard_base_changed[screen]:
            return False
        self._keyboard_depth[screen] = max(depth, 0)
        self._keyboard_base_changed[screen] |= action == "=" and depth == 0
        return True

    def _leave_keyboard(self, screen: int) -> str:
        depth = self._keyboard_depth[screen]
        return (f"\x1b[<{depth}u" if depth else "") + (
            "\x1b[=0u" if self._keyboard_base_changed[screen] else ""
        )

    def undo(self) -> bytes:
        steps = [f"\x1b[?{mode}{'h' if DEC_DEFAULTS.get(mode) else 'l'}" for mode in sorted(self._changed)]
        if self._alternate is not None:
            steps += [self._leave_keyboard(1), f"\x1b[?{self._alternate}l"]
        steps += [self._leave_keyboard(0), *self._undo, "\x1b[23;0t" * self._title_depth, "\x1b[0m"]
        return "".join(steps).encode()
