"""The lines of the screen, for any size. Text becomes a `Text` only in `plain`, so it is never markup."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

from rich.console import Console
from rich.text import Text

from sbx.base.text import counted, one_line
from sbx.base.values import show_size
from sbx.cli import attempts, output, policy
from sbx.cli.dashboard.board import AttemptRow, RequestRow, SandboxRow, Snapshot, TaskRow
from sbx.cli.dashboard.jobs import Job
from sbx.policy.approvals import HELD_FILE

Choice = TaskRow | RequestRow | AttemptRow | Job

SANDBOXES = ("NAME", "STATE", "MEMORY", "ALLOWED", "DENIED", "HELD", "SENT", "RECEIVED", "NOW", "AGENT")
ATTEMPTS = ("TRIAL", *attempts.HEADINGS)
TASKS = ("TASK", "AGENT", "STATE", "FOR", "LINES", "TOKENS", "DENIED", "HELD", "PAGE", "LAST OUTPUT")
# The states that need the user, the most urgent first.
_NEEDING = ("waiting", "failed", "interrupted", "done")
_ORDER = (*_NEEDING, "working", "starting", "unknown", "stopped", "landed")
_STYLES = {
    "waiting": "bold yellow",
    "held": "bold yellow",
    "failed": "bold red",
    "interrupted": "bold red",
    "no answer": "bold red",
    "done": "bold green",
    "working": "cyan",
    "starting": "cyan",
    "stopped": "dim",
    "landed": "dim",
}
_ALWAYS = "a allows it from now on, where that is possible"
# From this width on, a task's page and output fit beside its numbers.
_WIDE = 140
_MEASURING = Console()


def plain(value: object, style: str = "") -> Text:
    return Text(one_line("-" if value is None else str(value)), style, end="")


def _state(name: str) -> Text:
    return plain(name, _STYLES.get(name, ""))


def fitted(text: Text, width: int) -> Text:
    made = Text(end="").append_text(text)
    made.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return made


def wrapped(text: Text, width: int, most: int | None = None) -> list[Text]:
    """If it takes more than `most` lines, the last is too long, so that it is shown as cut off."""
    lines = list(text.wrap(_MEASURING, max(width, 2))) if text else []
    return (
        lines
        if most is None or len(lines) <= most
        else [*lines[: most - 1], Text(" ").join(lines[most - 1 :])]
    )


def _short(number: int | None) -> str:
    for size, unit in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if number and number >= size:
            return f"{number / size:.{int(number < 10 * size)}f}{unit}"
    return str(number or "-")


def _needs_user(task: TaskRow) -> bool:
    return bool(task.held) or task.state in _NEEDING


def _last_line(task: TaskRow) -> Text:
    if task.info.problem:
        return plain(task.info.problem, "red")
    lines = (task.info.last_output or "").strip().split("\n")
    return plain(lines[-1].strip(), "dim")


def task_cells(task: TaskRow, with_project: bool) -> dict[str, Text]:
    info = task.info
    name = plain(info.name, "bold" if _needs_user(task) else "")
    lines = Text.assemble((f"+{info.added}", "green"), " ", (f"-{info.removed}", "red"))
    cells = (
        plain(f"{Path(info.project).name[:10]}/", "dim") + name if with_project else name,
        plain(info.agent),
        _state(task.state),
        plain(output.age(info.since) if info.since else None),
        lines if info.added is not None else plain(None),
        plain(_short(info.tokens)),
        plain(_short(info.denials)),
        plain(task.held or None, _STYLES["held"] if task.held else ""),
        plain(
            info.pages[0].url + (f" +{len(info.pages) - 1}" if info.pages[1:] else "") if info.pages else ""
        ),
        _last_line(task),
    )
    return dict(zip(TASKS, cells, strict=True))


def sandbox_cells(row: SandboxRow) -> dict[str, Text]:
    it, agent = row.traffic, row.agent
    doing = _state(agent.state) if agent and agent.state else plain(None)
    if agent and agent.state:
        doing = Text.assemble(
            plain(agent.agent), " ", doing, f" {output.age(agent.since)}" if agent.since else ""
        )
    numbers = show_size(it.memory), it.allowed, it.denied, it.held, show_size(it.sent), show_size(it.received)
    cells = plain(it.name), _state(it.state), *map(plain, numbers), plain(f"{show_size(row.rate)}/s"), doing
    return dict(zip(SANDBOXES, cells, strict=True))


def attempt_cells(row: AttemptRow) -> dict[str, Text]:
    return dict(zip(ATTEMPTS, map(plain, (row.trial.id, *attempts.cells(*row))), strict=True))


def _request_cells(row: RequestRow) -> dict[str, Text]:
    cells = dict(zip(policy.REQUEST_HEADINGS, map(plain, policy.request_cells(row.pending)), strict=True))
    return cells | {"STATE": _state(row.pending.item.state)}


def _job_cells(job: Job) -> dict[str, Text]:
    return {
        "COMMAND": plain(job.command.title),
        "STATE": _state(job.state),
        "AGE": plain(output.age(job.started)),
        "OUTCOME": plain(job.outcome),
    }


@dataclass
class _Row:
    cells: dict[str, Text]
    item: Choice | None = None
    needs_user: bool = False
    below: Text | None = None


@dataclass
class _Table:
    rows: list[_Row]
    # The columns that a narrow screen does without, the least useful first.
    optional: Sequence[str] = ()
    # How many rows are shown.
    room: int = 0

    def _widths(self, width: int) -> tuple[dict[str, int], int]:
        """Also returns the gap between columns. The last column takes what is left."""
        rows = [each.cells for each in self.rows]
        *fixed, last = widths = {
            key: max(len(key), *(each[key].cell_len for each in rows)) for key in rows[0]
        }
        for key in fixed:
            widths[key] = min(widths[key], max(width // (4 if key == "PAGE" else 5), 8))
        widths[last] = min(widths[last], 24)
        for key in self.optional:
            if sum(widths.values()) + len(widths) + 3 > width:
                widths.pop(key, None)
        gap = 2 if sum(widths.values()) + 2 * len(widths) + 2 <= width else 1
        widths[last] = width - 4 - sum(size + gap for key, size in widths.items() if key != last)
        return widths, gap

    def lines(self, width: int, chosen: Hashable, first: int) -> list[Text]:
        (widths, gap), shown = self._widths(width), self.rows[first : first + self.room]

        def joined(cells: dict[str, Text]) -> Text:
            (name, room), *rest = widths.items()
            # Names often differ only at their end.
            start = (
                cells[name]
                if cells[name].cell_len <= room
                else cells[name][: room - 6] + "…" + cells[name][-5:]
            )
            return Text(" " * gap).join(
                [fitted(start, room), *(fitted(cells[key], size) for key, size in rest)]
            )

        heading = Text("   ") + joined({key: plain(key, "bold") for key in widths})
        after = len(self.rows) - first - len(shown)
        if more := " ".join(f"{sign}{n}" for sign, n in (("↑", first), ("↓", after)) if n):
            heading.truncate(max(width - len(more) - 6, 0), overflow="crop", pad=True)
            heading += plain(f" {more} more", "bold cyan")
        lines = [heading]
        for row in shown:
            is_chosen = row.item is not None and row.item.id == chosen
            mark = Text.assemble(">" if is_chosen else " ", ("! " if row.needs_user else "  ", "bold yellow"))
            line = fitted(mark + joined(row.cells), width)
            lines.append(Text(line.plain, "reverse bold") if is_chosen else line)
            lines += [] if row.below is None else [row.below]
        return lines


def _tasks(tasks: list[TaskRow], width: int, has_room: bool) -> _Table:
    with_project, rows = len({each.info.project for each in tasks}) > 1, []
    for task in tasks:
        row = _Row(task_cells(task, with_project), task, _needs_user(task))
        if width < _WIDE and has_room:
            page, said = row.cells.pop("PAGE"), row.cells.pop("LAST OUTPUT")
            page = fitted(page, min(page.cell_len, width * 2 // 3))
            row.below = Text("     ") + fitted(said, width - page.cell_len - 7) + " " + page
        elif not any(each.info.pages for each in tasks):
            del row.cells["PAGE"]
        elif width < _WIDE:
            row.cells["PAGE"] = plain(f":{task.info.pages[0].port}" if task.info.pages else "")
        rows.append(row)
    return _Table(rows, ("AGENT", "PAGE"))


def _others(found: Snapshot) -> _Table:
    of_tasks, rows = {each.info.sandbox_id for each in found.tasks}, []
    for each in sorted(found.sandboxes, key=lambda each: each.traffic.state != "running"):
        if each.traffic.id not in of_tasks:
            cells = sandbox_cells(each)
            is_waiting = bool(each.traffic.held or (each.agent and each.agent.state == "waiting"))
            rows.append(_Row({"SANDBOX": cells.pop("NAME")} | cells, needs_user=is_waiting))
    rows.sort(key=lambda each: not each.needs_user)
    return _Table(rows, ("SENT", "RECEIVED", "ALLOWED", "NOW", "MEMORY"))


def groups(found: Snapshot, jobs: Sequence[Job]) -> list[Sequence[Choice]]:
    """What can be chosen, as it is ordered on the screen."""
    tasks = sorted(
        found.tasks, key=lambda it: (not it.held, _ORDER.index(it.state) if it.state in _ORDER else 9)
    )
    return [tasks, found.requests, found.attempts, jobs[::-1]]


def _summary(found: Snapshot) -> Text:
    states = Counter(each.state for each in found.tasks)
    held = sum(each.pending.item.state == "held" for each in found.requests)
    parts = [plain("sbx top", "bold"), plain(counted(len(found.tasks), "task"))]
    parts += [plain(f"{held} to approve", _STYLES["held"])] if held else []
    parts += [plain(f"{states[each]} {each}", _STYLES.get(each, "")) for each in _ORDER if states[each]]
    return Text(" ") + Text("  ").join(parts)


def details(item: Choice, width: int, most: int) -> tuple[str, list[Text]]:
    """A title, and lines. No text takes more than `most` of them."""
    if isinstance(item, TaskRow):
        info = item.info
        facts = [f"{info.branch} → {info.target}" if info.target else info.branch]
        facts += [info.reason] if info.reason else []
        facts += [] if info.commits is None else [counted(info.commits, "commit")]
        facts += [f"machine {info.machine}", *([] if info.host == "local" else [info.host])]
        said = info.last_output.strip("\n").split("\n")[-3:] if info.last_output else []
        lines = wrapped(plain(info.problem, "red"), width, most) if info.problem else []
        if info.prompt:
            lines += wrapped(plain(" ".join(info.prompt[:2000].split()), "bold"), width, max(most - 1, 1))
        if info.pages:
            lines += wrapped(plain("  ".join(each.url for each in info.pages)), width, max(most - 1, 1))
        lines += [plain("│ ", "dim") + plain(each) for each in said]
        return f"{Path(info.project).name}: {', '.join(facts)}", lines
    if isinstance(item, RequestRow):
        it = item.pending.item
        otherwise = it.hint if it.state == "denied" else "" if it.kind == HELD_FILE else _ALWAYS
        # What `a` does comes before the reason, so that a long request cannot push it off the screen.
        notes = plain(it.summary, "bold"), plain(f"a adds: {it.remedy}" if it.remedy else otherwise)
        lines = [line for note in (*notes, plain(it.reason)) for line in wrapped(note, width, most)]
        return f"request {it.id} of {item.pending.sandbox}", lines
    if isinstance(item, AttemptRow):
        notes = plain(" ".join(item.trial.task[:2000].split()), "bold"), attempt_cells(item)[ATTEMPTS[-1]]
        lines = [line for note in notes for line in wrapped(note, width, most)]
        return f"attempt {item.attempt.number} of trial {item.trial.id}", lines
    return f"sbx {item.command.title}", list(map(plain, item.lines[-2 * most - 1 :]))


def key_line(keys: dict[str, str]) -> Text:
    return Text(" ") + Text("  ").join(
        Text.assemble((key, "bold cyan"), " ", does) for key, does in keys.items()
    )


def _keys(item: Choice | None) -> Text:
    if isinstance(item, TaskRow):
        own = {"t": "attach", "v": "diff", "u": "undo", "l": "land"}
    elif isinstance(item, RequestRow):
        own = {"o": "allow once", "a": "allow always", "d": "deny", "v": "view"}
    elif isinstance(item, AttemptRow):
        own = {"t": "attach", "v": "diff", "y": "accept"}
    else:
        own = {"v": "view"} if item else {}
    usual = {"↑↓": "choose", "tab": "next list"} if len(own) < 2 else {"tab": "next list"}
    return key_line(own | usual | {"n": "new task", "q": "quit"})


def _share(tables: list[_Table], height: int) -> None:
    """Each table gets rows in turn, and the first gets three at a time."""
    height -= len(tables)
    while height > 0 and (wanting := [each for each in tables if each.room < len(each.rows)]):
        for table in wanting:
            wanted = 3 if table is tables[0] and table.room else 1
            table.room += (given := max(min(wanted, height, len(table.rows) - table.room), 0))
            height -= given


@dataclass
class View:
    """What the screen remembers, also while another command has the terminal."""

    # By id and never by place, and only by a key: the guest decides what appears in the lists, and when.
    chosen: Hashable = None
    message: Text = field(default_factory=Text)
    jobs: list[Job] = field(default_factory=list)
    answering: Thread | None = None
    # For each table, its first row on the screen.
    _scrolled: dict[str, int] = field(default_factory=dict)

    def item(self, found: Snapshot) -> Choice | None:
        return next((it for group in groups(found, self.jobs) for it in group if it.id == self.chosen), None)

    def lines(self, found: Snapshot, width: int, height: int) -> list[Text]:
        item, most = self.item(found), 2 if height < 40 else 4
        foot: list[Text] = []
        if height >= 20:
            title, about = details(item, width - 2, most) if item else ("", [])
            rule = plain("─", "dim") + plain(f" {title} " if title else "") + plain("─" * width, "dim")
            rule.truncate(width, overflow="crop")
            foot = [rule, *(Text(" ") + each for each in about), *[Text()] * (2 * most + 1)][: 2 * most + 2]
        elif isinstance(item, RequestRow):
            foot = details(item, width, 1)[1]
        foot += [Text(" ") + each for each in wrapped(self.message, width - 2, 3) or [Text()]]
        foot.append(_keys(item))
        problems = found.problems[:2]
        if found.problems[2:]:
            problems[1] = f"and {len(found.problems) - 1} more problems: `sbx top --once` lists them"
        head = [_summary(found), *(plain(f" {each}", "red") for each in problems)]
        room = height - len(head) - len(foot)
        body = [*self._lists(found, width, room), *[Text()] * room][: max(room, 0)]
        return [fitted(each, width) for each in (*head, *body, *foot)]

    def _lists(self, found: Snapshot, width: int, height: int) -> list[Text]:
        others = {
            "sandboxes": _others(found),
            "requests": _Table(
                [_Row(_request_cells(it), it, it.pending.item.state == "held") for it in found.requests],
                ("COUNT", "ID"),
            ),
            "attempts": _Table(
                [_Row(attempt_cells(it), it) for it in found.attempts], ("COMMIT", "TOKENS", "DENIED", "TIME")
            ),
            "jobs": _Table([_Row(_job_cells(it), it, bool(it.status)) for it in self.jobs[::-1]]),
        }
        tables, lines = {key: each for key, each in others.items() if each.rows}, []
        if tasks := [each for each in groups(found, ())[0] if isinstance(each, TaskRow)]:
            needed = 1 + 2 * len(tasks) + sum(1 + min(len(each.rows), 2) for each in tables.values())
            tables = {"tasks": _tasks(tasks, width, needed <= height)} | tables
        else:
            lines = [
                Text(),
                plain("   Loading…" if found.is_loading else "   There is no task. Press n to start one."),
            ]
        below = sum(row.below is not None for each in tables.values() for row in each.rows)
        spare = height - len(lines) - below - sum(1 + len(each.rows) for each in tables.values())
        # Blank lines between the tables, where that hides nothing or there are many lines anyway.
        gaps = len(tables) if height > 30 else min(max(spare, 0), len(tables))
        if below:
            tables["tasks"].room = len(tasks)
        _share(list(tables.values()), height - len(lines) - 2 * below - gaps)
        for at, (key, table) in enumerate(tables.items()):
            lines += [Text()] if at >= len(tables) - gaps else []
            lines += table.lines(width, self.chosen, self._first_row(key, table))
        return lines

    def _first_row(self, key: str, table: _Table) -> int:
        """A table without the choice shows its top, where the rows are that need the user."""
        at = next((n for n, row in enumerate(table.rows) if row.item and row.item.id == self.chosen), 0)
        first = min(self._scrolled.get(key, 0), at, len(table.rows) - table.room)
        self._scrolled[key] = first = max(first, at - max(table.room, 1) + 1)
        return first
