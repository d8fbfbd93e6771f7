"""The screens that open in place of the lists: a question, the form for a task, and text that scrolls."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import chop_cells
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.geometry import Size
from textual.screen import Screen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Input, Static, TextArea

from sbx.base.errors import SbxError
from sbx.cli.dashboard.jobs import Job
from sbx.cli.dashboard.layout import key_line, plain, wrapped
from sbx.tasks import creation, record

# Seconds before a question takes a yes. A word that is typed into the wrong window is over sooner.
_READING_TIME = 0.5
_PATCH_STYLES = {"diff ": "bold", "+": "green", "-": "red", "@@": "cyan"}
_OUTPUT_STYLES = {"error: ": "bold red", "warning: ": "yellow", "hint: ": "cyan"}


class Question(Screen[str | None]):
    """It ends with a key of `answers`. Any other key declines."""

    def __init__(self, question: str, notes: Sequence[str], answers: dict[str, str]) -> None:
        super().__init__()
        self._text = Text("\n").join([plain(question, "bold"), Text(), *map(plain, notes), Text()])
        self._answers, self._open_since = answers, math.inf

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(self._text)
            yield Static(" ", id="keys")

    def on_mount(self) -> None:
        self.set_timer(_READING_TIME, self._open)

    def _open(self) -> None:
        self._open_since = time.monotonic()
        self.query_one("#keys", Static).update(key_line(self._answers | {"n": "cancel"})[1:])

    def on_key(self, event: events.Key) -> None:
        event.stop()
        if self.is_current:
            self.dismiss(event.key if event.key in self._answers and event.time > self._open_since else None)


class Wanted(NamedTuple):
    name: str
    prompt: str
    agent: str


class TaskForm(Screen[Wanted | None]):
    AUTO_FOCUS = "#name"
    BINDINGS = [
        Binding("escape", "dismiss", priority=True),
        Binding("enter", "go_on", priority=True),
        Binding("ctrl+j,shift+enter", "break_line", priority=True),
    ]

    def __init__(self, project: str, agent: str, taken: Sequence[str]) -> None:
        super().__init__()
        self._project, self._agent, self._taken = project, agent, taken

    def compose(self) -> ComposeResult:
        fields = {
            "Name": Input(id="name"),
            "Prompt": TextArea(highlight_cursor_line=False),
            "Agent": Input(self._agent, placeholder="the project's", id="agent"),
        }
        with Vertical(classes="dialog"):
            yield Static(plain(f"New task in {self._project}", "bold"))
            for title, widget in fields.items():
                widget.border_title = title
                yield widget
            yield Static(id="problem")
            keys = {"enter": "start", "tab": "next field", "ctrl+j": "new line", "esc": "cancel"}
            yield Static(key_line(keys))

    def action_break_line(self) -> None:
        if isinstance(self.focused, TextArea):
            self.focused.insert("\n")

    def action_go_on(self) -> None:
        name, agent = (self.query_one(each, Input) for each in ("#name", "#agent"))
        prompt = self.query_one(TextArea)
        try:
            if record.checked_name(name.value.strip()) in self._taken:
                raise SbxError(f'there is a task "{name.value.strip()}" already', "choose another name")
            if prompt.text.strip():
                creation.check_prompt(prompt.text)
        except SbxError as error:
            self.query_one("#problem", Static).update(plain(f"{error.message}; {error.hint}", "red"))
            return
        self.query_one("#problem", Static).update("")
        if self.focused is name and not prompt.text:
            self.set_focus(prompt)
        else:
            self.dismiss(Wanted(name.value.strip(), prompt.text.strip(), agent.value.strip()))


class _Lines(ScrollView, can_focus=True):
    """Long lines are wrapped, so that nothing can hide beyond the edge."""

    BINDINGS = [
        Binding("j", "scroll_down"),
        Binding("k", "scroll_up"),
        Binding("space", "page_down"),
        Binding("b", "page_up"),
        Binding("g", "scroll_home"),
        Binding("G", "scroll_end"),
    ]

    def __init__(self, lines: Sequence[str], is_patch: bool) -> None:
        super().__init__()
        self._source, self._is_patch = lines, is_patch
        self._rows: list[tuple[str, str]] = []
        self._taken = self._width = 0

    def catch_up(self) -> None:
        if (width := self.scrollable_content_region.width) != self._width:
            self._rows, self._taken, self._width = [], 0, width
        if width < 8 or not (new := self._source[self._taken : self._taken + 5000]):
            return
        styles = _OUTPUT_STYLES | (_PATCH_STYLES if self._is_patch else {})
        follows = not self._is_patch and self.is_vertical_scroll_end
        for line in new:
            style = next((style for start, style in styles.items() if line.startswith(start)), "none")
            if self._is_patch or len(line) < width // 2:
                pieces = chop_cells(line.expandtabs(4), width - 2)
            else:
                pieces = [each.plain for each in wrapped(Text(line), width - 2)]
            self._rows += [(f"↪ {piece}" if at else piece, style) for at, piece in enumerate(pieces or [""])]
        self._taken += len(new)
        self.virtual_size = Size(width, len(self._rows))
        self.refresh()
        if follows:
            self.scroll_end(animate=False)

    def render_line(self, y: int) -> Strip:
        at = self.scroll_offset.y + y
        text, style = self._rows[at] if at < len(self._rows) else ("", "none")
        return Strip([Segment(text, Style.parse(style))]).adjust_cell_length(self.size.width, Style())


class Pager(Screen[None]):
    """`lines` are safe to show, and may grow while a job runs."""

    BINDINGS = [Binding("escape,q", "dismiss")]

    def __init__(
        self, title: str, lines: Sequence[str], job: Job | None = None, is_patch: bool = False
    ) -> None:
        super().__init__()
        self._heading, self._job, self._lines = title, job, _Lines(lines, is_patch)
        self._shown: str | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="title")
        yield self._lines
        yield Static(key_line({"↑↓": "scroll", "space": "next page", "end": "last page", "q": "back"}))

    def on_mount(self) -> None:
        self._update()
        self.set_interval(0.1, self._update)

    def _update(self) -> None:
        state = self._job.state if self._job else ""
        self._lines.catch_up()
        if state != self._shown:
            self._shown = state
            self.query_one("#title", Static).update(plain(f" {self._heading}{state and ': '}{state} "))
