"""`sbx __complete WORDS... CURRENT`: names for the completion scripts. Without words, those of sandboxes."""

import re
from typing import Any

import typer

from sbx.cli.common import sandbox_names

# Some names come from a guest or a server, and bash puts a candidate on the command line unquoted.
_PLAIN = re.compile(r"[\w.,:/+=%@-]+")


def complete(words: list[str]) -> None:
    for value in _candidates(words) if words else sandbox_names(""):
        if _PLAIN.fullmatch(value):
            print(value)


def _candidates(words: list[str]) -> list[str]:
    import os

    from typer._click.shell_completion import _resolve_context, _resolve_incomplete

    from sbx.cli.main import build
    from sbx.manual.outline import FILES, takes_paths

    *before, current = words
    if len(before) > 2 and before[0] in ("-n", "--name"):
        os.environ["SBX_NAME"], before = before[1], before[2:]
    app = build(before[0] if before else None)
    _prune(app, before)
    context = _resolve_context(typer.main.get_command(app), {}, "sbx", before)
    target: Any = _resolve_incomplete(context, before, current)[0]
    if not hasattr(target, "type_descriptor"):
        return []
    return [each.value for each in target.shell_complete(context, current)] + [FILES] * takes_paths(target)


def _prune(app: typer.Typer, words: list[str]) -> None:
    """Drop the siblings of the command being typed: turning them into parsers is most of the cost."""
    typed = [
        each
        for each in app.registered_commands
        if (each.name or getattr(each.callback, "__name__", "")) in words
    ]
    app.registered_commands = typed or app.registered_commands
    for group in app.registered_groups:
        if group.typer_instance:
            _prune(group.typer_instance, words)
