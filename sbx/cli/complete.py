"""`sbx __complete WORDS... CURRENT`: names for the completion scripts. Without words, those of sandboxes."""

import re
from typing import Any

# Some names come from a guest or a server, and bash puts a candidate on the command line unquoted.
_PLAIN = re.compile(r"[\w.,:/+=%@-]+")


def complete(words: list[str]) -> int:
    for value in _candidates(words) if words else _sandbox_names():
        if _PLAIN.fullmatch(value):
            print(value)
    return 0


def _sandbox_names() -> list[str]:
    from sbx.state import store

    return [each.name for each in store.sandboxes()]


def _candidates(words: list[str]) -> list[str]:
    from typer._click.shell_completion import _resolve_context, _resolve_incomplete

    from sbx.cli.main import build, command_words
    from sbx.cli.parser import parser_for
    from sbx.manual.outline import FILES, takes_paths

    before, current = command_words(words[:-1]), words[-1]
    top = parser_for(build(before[0] if before else None), before)
    context = _resolve_context(top, {}, "sbx", before)
    target: Any = _resolve_incomplete(context, before, current)[0]
    if not hasattr(target, "type_descriptor"):
        return []
    return [each.value for each in target.shell_complete(context, current)] + [FILES] * takes_paths(target)
