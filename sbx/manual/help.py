"""The text of --help."""

import textwrap
from collections.abc import Iterator

from sbx.manual.outline import Command

_WIDEST = 100
_WIDEST_TERM = 28
# In the list of all commands, the heading that starts at each of these.
_SECTIONS = {
    "run": "Run programs",
    "ls": "Manage sandboxes",
    "diff": "Files and ways in",
    "policy": "What a sandbox may do",
    "image": "Set up",
}


def help_text(command: Command, columns: int) -> str:
    width = max(min(columns, _WIDEST), 50) - 1
    blocks = [f"Usage: {command.name} {command.usage}"]
    for paragraph in filter(None, command.help.replace("\b", "").split("\n\n")):
        blocks.append("\n".join(_wrapped(paragraph, width)))
    tables = {
        "Arguments": [(each.metavar, each.help) for each in command.arguments if each.help],
        "Options": [
            (f"{', '.join(each.flags)} {each.metavar}".strip(), each.help) for each in command.options
        ],
    }
    heading = "Commands"
    for child in command.children:
        heading = _SECTIONS.get(child.path[-1], heading) if len(command.path) == 1 else heading
        tables.setdefault(heading, []).append((child.path[-1], f"{child.summary}."))
    blocks += ["\n".join([f"{title}:", *_rows(rows, width)]) for title, rows in tables.items() if rows]
    # Never wrapped, so that it can be pasted.
    return "\n\n".join(filter(None, [*blocks, command.example]))


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False, break_long_words=False)


def _rows(rows: list[tuple[str, str]], width: int) -> Iterator[str]:
    indent = max((len(term) for term, _ in rows if len(term) <= _WIDEST_TERM), default=0) + 4
    for term, text in rows:
        lines = _wrapped(text, width - indent)
        fits = bool(lines) and len(term) + 4 <= indent
        yield f"  {term}".ljust(indent) + lines.pop(0) if fits else f"  {term}"
        yield from (" " * indent + line for line in lines)
