"""An agent's screen, as a terminal would draw it. The output is hostile, and only its text is kept."""

import codecs
import re
import time
import unicodedata
from collections import deque

import pyte

_MAX_ROWS, _MAX_COLUMNS = 150, 400
_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^X][^\a\x1b]*(?:\a|\x1b\\)?|[ -/]*[0-~])?|[\x80-\x9f]"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[ -?]{0,64}|[\]P_^X][^\a\x1b]{0,4096}\x1b?|[ -/])?\Z")
# Those that move the cursor or change the text. pyte misreads many others, and keeps some without limit.
_KEPT = re.compile(r"\x1b(?:\[\d{0,4}[@A-GLMPSTXd]|\[[0-2]?[JK]|\[\d{0,4}(?:;\d{0,4})?[Hfr]|[78DEM])")
_OTHER_SCREEN = re.compile(r"\x1b\[\?(?:47|1047|1049)[hl]")
# The processor time for one piece of output, in seconds, and how many characters go between two checks.
_BUDGET, _SLICE = 0.5, 64
# A blinking cursor alternates between two screens, and a spinner has more.
_REMEMBERED = 3
# Where agents take input, near the bottom. Below it are only their hints.
_INPUT = re.compile(r"[│┃ ]*[>\u276f\u203a](?: |\Z)")
_FOOTER, _LINES, _WIDTH = 8, 3, 200
# Unicode's categories of marks, controls and separators.
_INVISIBLE = ("Mn", "Mc", "Me", "Cf", "Cc", "Zl", "Zp")


class _Terminal(pyte.Screen):
    def draw(self, data: str) -> None:
        """A cell would hold any number of combining marks."""
        if not data.isascii():
            data = "".join(each for each in data if unicodedata.category(each) not in _INVISIBLE)
        super().draw(data)

    def save_cursor(self) -> None:
        self.savepoints.clear()
        super().save_cursor()

    def scroll_up(self, count: int) -> None:
        self._scroll(count, up=True)

    def scroll_down(self, count: int) -> None:
        self._scroll(count, up=False)

    def _scroll(self, count: int, up: bool) -> None:
        place = self.cursor.x, self.cursor.y
        self.cursor.y = self.margins.top if self.margins else 0
        (self.delete_lines if up else self.insert_lines)(count)
        self.cursor.x, self.cursor.y = place


class _Parser(pyte.Stream):
    csi = pyte.Stream.csi | {"S": "scroll_up", "T": "scroll_down"}
    events = pyte.Stream.events | {"scroll_up", "scroll_down"}


def _filtered(sequence: re.Match[str]) -> str:
    if _OTHER_SCREEN.fullmatch(sequence[0]):
        return "\x1b[2J\x1b[H"
    return sequence[0] if _KEPT.fullmatch(sequence[0]) else ""


class Screen:
    def __init__(self, is_terminal: bool) -> None:
        self._terminal = _Terminal(80, 24)
        if not is_terminal:
            self._terminal.set_mode(pyte.modes.LNM)
        self._parser = _Parser(self._terminal)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._screens: deque[str] = deque(maxlen=_REMEMBERED)
        self._words: deque[str] = deque(maxlen=_REMEMBERED)
        # Those that are not empty.
        self.lines: list[str] = []

    def feed(self, data: bytes, size: tuple[int, int] | None = None) -> tuple[bool, bool]:
        """Returns whether the screen now differs from the last few: at all, and in its letters and digits."""
        terminal = self._terminal
        if size and all(size):
            terminal.resize(min(size[0], _MAX_ROWS), min(size[1], _MAX_COLUMNS))
            terminal.ensure_vbounds()
        text = self._unfinished + self._decoder.decode(data)
        cut = found.start() if (found := _UNFINISHED.search(text)) else len(text)
        self._unfinished, text = text[cut:], _SEQUENCE.sub(_filtered, text[:cut])
        deadline = time.thread_time() + _BUDGET
        for start in range(0, len(text), _SLICE):
            self._parser.feed(text[start : start + _SLICE])
            if time.thread_time() > deadline:
                self._parser.feed("\x18")  # cancels a sequence that was begun
                break
        rows = (terminal.buffer[row] for row in range(terminal.lines))
        drawn = ("".join(row[at].data for at in range(terminal.columns)) for row in rows if row)
        self.lines = [" ".join(words) for line in drawn if (words := line.split())]
        whole = "\n".join(self.lines)
        return _is_new(whole, self._screens), _is_new(re.sub(r"[\W_]+", "", whole), self._words)

    def last_output(self) -> str:
        lines = self.lines
        inputs = [at for at, line in enumerate(lines) if at >= len(lines) - _FOOTER and _INPUT.match(line)]
        above = lines[: inputs[-1]] if inputs else lines
        worded = [line.strip("│┃ ")[:_WIDTH] for line in above or lines if re.search(r"[^\W_]", line)]
        return "\n".join(worded[-_LINES:])


def _is_new(text: str, recent: deque[str]) -> bool:
    if is_new := text not in recent:
        recent.append(text)
    return is_new
