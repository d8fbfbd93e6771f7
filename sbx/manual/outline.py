"""The command line as plain data, read off its typer definition."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from typer._click import Context

# Where a value's candidates come from, when not from a fixed list of words.
FILES = "@files"
SANDBOXES = "@sandboxes"
ASK = "@ask"

_PATH_LIKE = re.compile(r"\b(DIR|FILE|PATH|SRC|DST)\b|^HOST\[:GUEST")


class Parameter(NamedTuple):
    # Empty for an argument.
    flags: list[str]
    # Empty for a flag that takes no value.
    metavar: str
    help: str
    # FILES, SANDBOXES, ASK, words with spaces between them, or nothing.
    source: str


class Command(NamedTuple):
    path: tuple[str, ...]
    help: str
    example: str
    # What follows the name on a command line.
    usage: str
    options: list[Parameter]
    arguments: list[Parameter]
    children: list["Command"]

    @property
    def name(self) -> str:
        return " ".join(self.path)

    @property
    def summary(self) -> str:
        return re.split(r"(?<=\.)\s|\n\n", self.help)[0].replace("\n", " ").rstrip(".")

    @property
    def argument_source(self) -> str:
        sources = {each.source for each in self.arguments}
        return ASK if len(sources) > 1 else next(iter(sources), "")

    def walk(self) -> Iterator["Command"]:
        yield self
        for child in self.children:
            yield from child.walk()


def takes_paths(parameter: Any) -> bool:
    return bool(parameter.type_descriptor.is_path or _PATH_LIKE.search(parameter.metavar or ""))


def outline(found: Any, name: str) -> Command:
    """`found` is a command that typer made, and `name` the words that lead to it."""
    parameters = [_parameter(each) for each in found.params if not each.hidden]
    children = getattr(found, "commands", {})
    arguments = [each for each in parameters if not each.flags]
    usage = ["[OPTIONS]", *(each.metavar for each in arguments), *["COMMAND"] * bool(children)]
    # A command may deal with what follows `--` by itself.
    usage += [each for each in found.collect_usage_pieces(Context(found)) if each.startswith("[-- ")]
    return Command(
        usage=" ".join(dict.fromkeys(usage)),
        path=tuple(name.split()),
        help=inspect.cleandoc(found.help or ""),
        example=found.epilog or "",
        options=[
            *(each for each in parameters if each.flags),
            Parameter(["-h", "--help"], "", "Show help.", ""),
        ],
        arguments=arguments,
        children=[outline(each, f"{name} {word}") for word, each in children.items() if not each.hidden],
    )


def _parameter(found: Any) -> Parameter:
    completer = found.type_descriptor.parameter_info.autocompletion
    choices = [str(getattr(each, "value", each)) for each in found.type_descriptor.choices or ()]
    source = " ".join(choices) or (FILES if takes_paths(found) else "")
    if completer:
        source = SANDBOXES if completer.__name__ == "sandbox_names" else ASK
    said = " ".join((found.help or "").split())
    if found.metavar and not all(choice in f"{said} {found.metavar}" for choice in choices):
        said = f"{said} One of {', '.join(choices)}.".strip()
    metavar = found.metavar or "|".join(choices) or found.name.upper()
    if found.param_type_name == "option":
        flags = sorted([*found.opts, *found.secondary_opts], key=len)
        return Parameter(flags, "" if found.is_flag or found.count else metavar, said, source)
    if not found.metavar:
        metavar += "..." * (found.nargs == -1)
        metavar = metavar if found.required else f"[{metavar}]"
    return Parameter([], metavar, said, source)
