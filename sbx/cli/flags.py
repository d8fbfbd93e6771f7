"""Flags that several commands have, what Tab offers for them, and how a command reads its words."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from typer.core import TyperCommand

from sbx import api
from sbx.base import paths
from sbx.base.errors import NotFoundError, UsageError
from sbx.base.values import Duration, Size, parse_duration, parse_size

if TYPE_CHECKING:
    from sbx.config.options import Flag

# What Tab offers. typer keeps those that start with what was typed.


def sandbox_names() -> list[str]:
    return api.listing.names()


def snapshot_names(ctx: typer.Context) -> list[str]:
    return api.snapshots.labels(ctx.params.get("name"))


def secret_names() -> list[str]:
    return api.secrets.names()


def secrets_and_services() -> list[str]:
    return api.secrets.names(with_known_services=True)


def server_names() -> list[str]:
    return api.mcp.server_names()


def preset_names() -> list[str]:
    return api.policy.preset_names()


def rule_ids(ctx: typer.Context) -> list[str]:
    found = api.policy.stored_rules(ctx.params.get("name"), everywhere=bool(ctx.params.get("everywhere")))
    return sorted({word for rule in found for word in (rule.id, rule.target)})


def port_names(ctx: typer.Context) -> list[str]:
    return [str(port.host_port) for port in api.ports.list_all(ctx.params.get("name"))]


def agent_names() -> list[str]:
    return api.agents.names()


def image_names() -> list[str]:
    return api.images.names()


def man_pages() -> list[str]:
    return sorted(page.stem.removeprefix("sbx-") for page in paths.shipped("man").glob("sbx-*.1"))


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
        autocompletion=sandbox_names,
    ),
]
# Without SBX_NAME, which would hide the other sandboxes from every listing in that shell.
Only = Annotated[
    str | None,
    typer.Option("--name", "-n", metavar="NAME", help="Only this sandbox.", autocompletion=sandbox_names),
]
# For commands that take no other argument.
_NameWord = Annotated[
    str | None,
    typer.Argument(metavar="NAME", help="The sandbox, as with --name.", autocompletion=sandbox_names),
]
Server = Annotated[str, typer.Argument(metavar="SERVER", help="The server.", autocompletion=server_names)]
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
            raise UsageError(f"{name!r} is not a variable name", "write -e NAME=VALUE, or -e NAME")
        if not given and name not in os.environ:
            raise UsageError(f"{name} is not set here", f"set it, or write -e {name}=VALUE")
        found[name] = value if given else os.environ[name]
        try:
            found[name].encode()
        except UnicodeEncodeError:
            raise UsageError(f"the value of {name} is not UTF-8", "pass it in a file or on stdin") from None
    return found


def size(text: str | None) -> Size | None:
    return None if text is None else parse_size(text)


def duration(text: str | None) -> Duration | None:
    return None if text is None else parse_duration(text)


def time_limit(text: str | None) -> float | None:
    """Zero means none, as for timeout(1)."""
    return float(duration(text) or 0) or None


def comma_separated(texts: Many) -> list[str]:
    return [word.strip() for text in texts or () for word in text.split(",") if word.strip()]


def _with_signature(
    command: Callable[..., Result], parameters: list[inspect.Parameter]
) -> Callable[..., Result]:
    """Makes typer see these parameters on a wrapper that takes them all by keyword."""
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


# How a command reads its words. A sandbox's name may be a plain word, besides `-n NAME`.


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

    word = inspect.Parameter("which", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_NameWord)
    return _with_signature(named, [word, *parameters])


def split(
    words: list[str] | None, name: str | None, is_own: Callable[[str], object]
) -> tuple[str | None, str | None]:
    """The sandbox and the word of `[NAME] [WORD]`. A lone word names a sandbox only if it is no WORD."""
    match words or []:
        case []:
            return name, None
        case [word]:
            return (
                (word, None) if word in api.listing.names() and not _matches(is_own, word) else (name, word)
            )
        case [sandbox, word]:
            return sandbox, word
    raise UsageError("too many arguments", "give at most two, with the sandbox's name first")


def _matches(test: Callable[[str], object], word: str) -> bool:
    try:
        return bool(test(word))
    except (NotFoundError, UsageError):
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


# Making flags from the fields of a sandbox's options, or of a rule.

# By a field's type: the type that typer reads, and what makes the field's value from that.
_CONVERSIONS: dict[Any, tuple[Any, Callable[[Any], Any]]] = {
    list[str]: (Many, list),
    dict[str, str]: (Many, variables),
    Size | None: (str | None, parse_size),
    Duration | None: (str | None, parse_duration),
}
_COMPLETIONS = {
    "--preset": preset_names,
    "--secret": secret_names,
    "--mcp": server_names,
    "--image": image_names,
}


def option(flag: "Flag") -> Any:
    if flag.name == "--agent":  # given as a plain word
        return typer.Argument(metavar="AGENT", help=flag.help, autocompletion=agent_names)
    spellings = filter(None, (flag.name, flag.short))
    return typer.Option(
        *spellings, metavar=flag.metavar, help=flag.help, autocompletion=_COMPLETIONS.get(flag.name)
    )


def expand(
    command: Callable[..., Result], target: str, declared: Mapping[str, "Flag"], build: Callable[..., object]
) -> Callable[..., Result]:
    """Gives a command these flags in place of its parameter `target`.

    That receives the result of `build`, which is called with the value of each flag that was given.
    """
    parameters = [
        parameter
        for own in inspect.signature(command).parameters.values()
        for parameter in (map(_parameter, declared.items()) if own.name == target else [own])
    ]

    @functools.wraps(command)
    def parsed(**given: Any) -> Result:
        values = {}
        for key, flag in declared.items():
            if (value := given.pop(key)) is not None:
                value = _CONVERSIONS[flag.kind][1](value) if flag.kind in _CONVERSIONS else value
                values[key] = not value if flag.name.startswith("--no-") else value
        return command(**given, **{target: build(**values)})

    return _with_signature(parsed, parameters)


def _parameter(field: tuple[str, "Flag"]) -> inspect.Parameter:
    key, flag = field
    kind = _CONVERSIONS[flag.kind][0] if flag.kind in _CONVERSIONS else flag.kind | None
    annotation = Annotated[kind, option(flag)]  # type: ignore[valid-type]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
