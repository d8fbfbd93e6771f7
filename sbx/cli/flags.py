"""Flags that several commands have."""

import os
import re
from typing import Annotated

import typer

from sbx.errors import UsageError

Many = list[str] | None

Cpus = Annotated[int | None, typer.Option("--cpus", metavar="N", help="The number of CPUs.")]
Memory = Annotated[str | None, typer.Option("--memory", metavar="SIZE", help="The memory, like 4G.")]
Disk = Annotated[str | None, typer.Option("--disk", metavar="SIZE", help="The disk, like 40G.")]
Env = Annotated[
    Many, typer.Option("--env", "-e", metavar="K[=V]", help="Set a variable. K alone takes the host's value.")
]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", metavar="TIME", help="End the command after this long, with status 124."),
]
# For commands that scripts may expect to ask, though they lose nothing and so never do.
NeedlessYes = Annotated[bool, typer.Option("--yes", "-y", hidden=True, help="Nothing is asked in any case.")]


def variables(entries: Many) -> dict[str, str]:
    found = {}
    for entry in entries or ():
        name, given, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"{name!r} is not a variable name", "write -e NAME=VALUE, or -e NAME")
        if not given and name not in os.environ:
            raise UsageError(f"{name} is not set here", f"set it, or write -e {name}=VALUE")
        found[name] = value if given else os.environ[name]
        try:
            found[name].encode()
        except UnicodeEncodeError:
            raise UsageError(f"the value of {name} is not UTF-8", "pass it in a file or on stdin") from None
    return found


def time_limit(text: str | None) -> float | None:
    """Zero means none, as for timeout(1)."""
    from sbx.config.units import parse_duration

    return (float(parse_duration(text)) or None) if text is not None else None
