"""How a command reads its words. A sandbox's name may be a plain word, besides `-n NAME`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from sbx import api
from sbx.cli.flags import Name, Only, Which, with_signature


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Plain text skips typer's check of values, which imports pydantic and adds half to `sbx ls`."""
        given, extra, _ = self.make_parser(ctx).parse_args(list(args))
        if extra or "help" in given:
            return super().parse_args(ctx, args)
        assert self.callback
        declared = inspect.signature(self.callback).parameters
        for each in self.params:
            value, _ = each.consume_value(ctx, given)
            is_missing = each.required and not value and not ctx.resilient_parsing
            if is_missing or each.callback or _needs_check(value, declared[each.name].annotation):
                each.handle_parse_result(ctx, given, [])
            else:
                ctx.params[each.name] = value
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, kind in (("Arguments", "argument"), ("Options", "option")):
            if rows := help_rows(
                [each for each in self.get_params(ctx) if each.param_type_name == kind], ctx
            ):
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _needs_check(value: object, annotation: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    kind = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    return not any(
        each in (str, list[str]) or (get_origin(each) is Literal and value in get_args(each))
        for each in (kind, *get_args(kind))
    )


def help_rows(parameters: list[Any], context: typer.Context) -> list[tuple[str, str]]:
    """typer would put an argument's Python type after its name, as in "RULE <list[str]>"."""
    return [
        (each.metavar if each.param_type_name == "argument" else row[0], row[1])
        for each in parameters
        if (row := each.get_help_record(context))
    ]


def prepare(app: typer.Typer) -> None:
    """Make each command a `Command`, and give NAME to those that have `-n` and take no other word."""
    for command in app.registered_commands:
        assert command.callback
        if command.cls in (None, TyperCommand):
            command.cls = Command
        parameters = list(inspect.signature(command.callback).parameters.values())
        described = [
            each for parameter in parameters for each in getattr(parameter.annotation, "__metadata__", ())
        ]
        has_words = any(isinstance(each, typer.models.ArgumentInfo) for each in described)
        if not has_words and any(each.annotation in (Name, Only) for each in parameters):
            command.callback = _with_name(command.callback, parameters)
    for group in app.registered_groups:
        assert group.typer_instance
        prepare(group.typer_instance)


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
    raise api.UsageError("too many arguments", "give at most two, with the sandbox's name first")


def _holds(test: Callable[[str], object], word: str) -> bool:
    try:
        return bool(test(word))
    except (api.NotFoundError, api.UsageError):
        return False


class WithTail(Command):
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
