"""Flags that several commands have."""

import inspect
import os
import re
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from sbx import api
from sbx.cli import names

Result = TypeVar("Result")
Many = list[str] | None

Name = Annotated[
    str | None,
    typer.Option(
        "--name",
        "-n",
        envvar="SBX_NAME",
        metavar="NAME",
        help="The sandbox. Default: this project's.",
        autocompletion=names.sandboxes,
    ),
]
# Without SBX_NAME, which would hide the other sandboxes from every listing in that shell.
Only = Annotated[
    str | None,
    typer.Option("--name", "-n", metavar="NAME", help="Only this sandbox.", autocompletion=names.sandboxes),
]
# For commands that take no other argument.
Which = Annotated[
    str | None,
    typer.Argument(metavar="NAME", help="The sandbox, as with --name.", autocompletion=names.sandboxes),
]
Server = Annotated[str, typer.Argument(metavar="SERVER", help="The server.", autocompletion=names.servers)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer yes instead of asking.")]
Env = Annotated[
    Many,
    typer.Option(
        "--env", "-e", metavar="K[=V]", help="Set a variable. Without =V, it gets the host's value."
    ),
]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", metavar="TIME", help="End the command after this long, with status 124."),
]


def add_group(app: typer.Typer, name: str, help: str, example: str) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True)
    app.add_typer(group, name=name, help=help, epilog=f"Example: {example}")
    return group


def variables(entries: Many) -> dict[str, str]:
    found = {}
    for entry in entries or ():
        name, given, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise api.UsageError(f"{name!r} is not a variable name", "write -e NAME=VALUE, or -e NAME")
        if not given and name not in os.environ:
            raise api.UsageError(f"{name} is not set here", f"set it, or write -e {name}=VALUE")
        found[name] = value if given else os.environ[name]
        try:
            found[name].encode()
        except UnicodeEncodeError:
            raise api.UsageError(
                f"the value of {name} is not UTF-8", "pass it in a file or on stdin"
            ) from None
    return found


def size(text: str | None) -> api.Size | None:
    return None if text is None else api.parse_size(text)


def duration(text: str | None) -> api.Duration | None:
    return None if text is None else api.parse_duration(text)


def time_limit(text: str | None) -> float | None:
    """Zero means none, as for timeout(1)."""
    return float(duration(text) or 0) or None


def comma_separated(texts: Many) -> list[str]:
    return [word.strip() for text in texts or () for word in text.split(",") if word.strip()]


def with_signature(
    command: Callable[..., Result], parameters: list[inspect.Parameter]
) -> Callable[..., Result]:
    """Makes typer see these parameters on a wrapper that takes them all by keyword."""
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
