"""Taking a sandbox's name as a plain word, besides `-n NAME`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from sbx import api
from sbx.cli.flags import Name, Which, with_signature


def accept_everywhere(app: typer.Typer) -> None:
    """Give NAME to each command that has `-n` and takes no other word."""
    for command in app.registered_commands:
        assert command.callback
        parameters = list(inspect.signature(command.callback).parameters.values())
        described = [
            each for parameter in parameters for each in getattr(parameter.annotation, "__metadata__", ())
        ]
        has_words = any(isinstance(each, typer.models.ArgumentInfo) for each in described)
        if not has_words and any(each.annotation is Name for each in parameters):
            command.callback = _with_name(command.callback, parameters)
    for group in app.registered_groups:
        assert group.typer_instance
        accept_everywhere(group.typer_instance)


def _with_name(command: Callable[..., Any], parameters: list[inspect.Parameter]) -> Callable[..., Any]:
    @functools.wraps(command)
    def named(which: str | None = None, **given: Any) -> Any:
        return command(**given | {"name": which or given["name"]})

    word = inspect.Parameter("which", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Which)
    return with_signature(named, [word, *parameters])


def split(
    words: list[str] | None, name: str | None, is_own: Callable[[str], object]
) -> tuple[str | None, str | None]:
    """The sandbox and the word of `[NAME] [WORD]`. A lone word names a sandbox only if it is no WORD."""
    match words or []:
        case []:
            return name, None
        case [word]:
            return (
                (word, None) if word in api.sandboxes.names() and not _holds(is_own, word) else (name, word)
            )
        case [sandbox, word]:
            return sandbox, word
    raise api.UsageError("there are more than two words", "give the sandbox's name, then one more")


def _holds(test: Callable[[str], object], word: str) -> bool:
    try:
        return bool(test(word))
    except (api.NotFoundError, api.UsageError):
        return False


class WithTail(TyperCommand):
    """Keeps what follows `--` apart, since the parser cannot tell it from the words before."""

    TAIL = "ARGS"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["tail"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), f"[-- {self.TAIL}]"]


class WithPaths(WithTail):
    TAIL = "PATH..."
