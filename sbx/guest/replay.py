"""A terminal's recent output, kept to redraw the screen for a client that attaches."""

import re

# Programs set these once, at their start, so they must outlive the output that set them.
_MODE_SET = re.compile(rb"\x1b(?:\[\?([0-9;]{1,40})([hl])|\[([<>=])([0-9;]{0,8})u|\[>4(?:;[0-3]?)?m|[=>])")
_ALTERNATE_SCREENS = (b"47", b"1047", b"1049")
_MAX_MODES = 64


class Replay:
    def __init__(self, size: int = 256 * 1024) -> None:
        self._size = size
        self._output = bytearray()
        self.total = 0
        # The modes that discarded output left set, in order.
        self._modes: dict[bytes, bytes] = {}
        self._keyboard: dict[bool, list[bytes]] = {False: [], True: []}

    def add(self, data: bytes) -> None:
        self._output += data
        self.total += len(data)
        if len(self._output) < 2 * self._size:
            return
        cut = len(self._output) - self._size
        # Never in the middle of a sequence: cut before a line feed or an escape if one is near.
        boundary = re.compile(rb"[\n\x1b]").search(self._output, cut, cut + self._size // 2)
        cut = boundary.start() if boundary else cut
        for match in _MODE_SET.finditer(bytes(self._output[:cut])):
            self._remember(match)
        del self._output[:cut]

    def since(self, start: int) -> bytes:
        return bytes(self._output[max(len(self._output) - (self.total - start), 0) :])

    def contents(self) -> bytes:
        modes = [*self._keyboard[False], *self._modes.values()]
        return b"".join(modes + (self._keyboard[True] if b"screen" in self._modes else [])) + self._output

    def _remember(self, match: re.Match[bytes]) -> None:
        if match[1]:
            for number in match[1].split(b";"):
                key = b"screen" if number in _ALTERNATE_SCREENS else number
                self._modes.pop(key, None)
                if len(self._modes) < _MAX_MODES and (key != b"screen" or match[2] == b"h"):
                    self._modes[key] = b"\x1b[?" + number + match[2]
        elif match[3]:
            stack = self._keyboard[b"screen" in self._modes]
            if match[3] == b"<":
                del stack[-max(int(match[4].split(b";")[0] or 1), 1) :]
            else:
                stack.append(match[0])
                del stack[:-_MAX_MODES]
        else:
            self._modes[b"keypad" if len(match[0]) == 2 else b"other keys"] = match[0]
