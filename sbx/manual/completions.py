"""Completion scripts. They hold the commands and flags themselves, and start sbx only to ask for names."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sbx.manual.outline import Command

FILE_NAMES = {"bash": "sbx.bash", "zsh": "_sbx", "fish": "sbx.fish"}


def script(shell: str, root: "Command") -> str:
    table = {"bash": _bash, "zsh": _zsh, "fish": _fish}[shell](root)
    template = Path(__file__).with_name(f"template.{shell}").read_text()
    return template.replace("# TABLE\n", "".join(f"{line}\n" for line in table))


def _values(command: "Command") -> list[str]:
    """FLAG=SOURCE for each flag that takes a value."""
    return [f"{flag}={each.source}" for each in command.options if each.metavar for flag in each.flags]


def _described(command: "Command", separator: str) -> tuple[list[str], list[str]]:
    children = [f"{each.path[-1]}{separator}{each.summary}" for each in command.children]
    flags = [f"{flag}{separator}{each.help.rstrip('.')}" for each in command.options for flag in each.flags]
    return children, flags


def _case(command: "Command", children: list[str], flags: list[str]) -> Iterator[str]:
    yield f"    {shlex.quote(command.name)})"
    for name, words in (("children", children), ("flags", flags), ("values", _values(command))):
        yield f"        {name}=({shlex.join(words)})"
    yield f"        arguments={shlex.quote(command.argument_source)} ;;"


def _bash(root: "Command") -> Iterator[str]:
    for command in root.walk():
        flags = [flag for each in command.options for flag in each.flags]
        yield from _case(command, [each.path[-1] for each in command.children], flags)


def _zsh(root: "Command") -> Iterator[str]:
    for command in root.walk():
        yield from _case(command, *_described(command, ":"))


def _fish(root: "Command") -> Iterator[str]:
    def quoted(*words: str) -> str:
        return " ".join("'" + word.replace("\\", "\\\\").replace("'", "\\'") + "'" for word in words)

    for command in root.walk():
        children, flags = _described(command, "::")
        yield f"        case {quoted(command.name)}"
        for name, words in (("children", children), ("flags", flags), ("values", _values(command))):
            yield f"            set {name} {quoted(*words)}".rstrip()
        yield f"            set arguments {quoted(command.argument_source)}"
