"""The command line as plain data, read off its typer definition."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import typer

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


def outline(app: typer.Typer, sandbox_names: Callable[..., list[str]]) -> Command:
    def parameter(found: Any) -> Parameter:
        completer = found.type_descriptor.parameter_info.autocompletion
        choices = [str(getattr(each, "value", each)) for each in found.type_descriptor.choices or ()]
        source = " ".join(choices) or (FILES if takes_paths(found) else "")
        if completer:
            source = SANDBOXES if completer is sandbox_names else ASK
        is_option = found.param_type_name == "option"
        metavar = found.metavar or "|".join(choices) or found.name.upper()
        return Parameter(
            flags=sorted([*found.opts, *found.secondary_opts], key=len) if is_option else [],
            metavar="" if is_option and (found.is_flag or found.count) else metavar,
            help=" ".join((found.help or "").split()),
            source=source,
        )

    def command(found: Any, path: tuple[str, ...]) -> Command:
        parameters = [parameter(each) for each in found.params if not each.hidden]
        children = getattr(found, "commands", {})
        return Command(
            path=path,
            help=inspect.cleandoc(found.help or ""),
            example=found.epilog or "",
            options=[
                *(each for each in parameters if each.flags),
                Parameter(["-h", "--help"], "", "Show help.", ""),
            ],
            arguments=[each for each in parameters if not each.flags],
            children=[command(each, (*path, name)) for name, each in children.items() if not each.hidden],
        )

    return command(typer.main.get_command(app), ("sbx",))
