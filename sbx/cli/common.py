"""Flags that many commands share."""

from typing import Annotated

import typer

from sbx.state import store


def sandbox_names(incomplete: str) -> list[str]:
    return [each.name for each in store.sandboxes() if each.name.startswith(incomplete)]


Name = Annotated[
    str | None,
    typer.Option(
        "--name",
        "-n",
        envvar="SBX_NAME",
        metavar="NAME",
        help="The sandbox, if not this project's.",
        autocompletion=sandbox_names,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer yes instead of asking.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new records.")]
