"""Flags that several commands have, what Tab offers for them, and how a command reads its words.

A command annotates each parameter with a `Flag`, a `Word` or `Fields`, and `prepare` translates those for
typer. typer's own annotations serve for what these cannot say, such as a number's range.
"""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperOption

from sbx import api
from sbx.base import paths
from sbx.base.errors import NotFoundError, UsageError
from sbx.base.values import Duration, Flag, Size, parse_duration, parse_size


class Word(NamedTuple):
    """Annotates a parameter that is given as a plain word."""

    metavar: str
    help: str
    # What Tab offers, if `metavar` does not say. For a "NEW" name it offers none.
    takes: str = ""


class Fields(NamedTuple):
    """Annotates a parameter that stands for several flags, such as the fields of a rule."""

    flags: Mapping[str, Flag]
    # Makes its value from those that were given.
    build: Callable[..., object]


def rule_ids(ctx: typer.Context) -> list[str]:
    found = api.policy.stored_rules(ctx.params.get("name"), everywhere=bool(ctx.params.get("everywhere")))
    return sorted({word for rule in found for word in (rule.id, rule.target)})


def man_pages() -> list[str]:
    return sorted(page.stem.removeprefix("sbx-") for page in paths.shipped("man").glob("sbx-*.1"))


# What Tab offers, by what the help calls a value. typer keeps those that start with what was typed.
_COMPLETIONS: dict[str | None, Callable[..., list[str]]] = {
    "AGENT": lambda: api.agents.names(),
    "CONTEXT": lambda: api.remote.names(),
    "ID|RULE": rule_ids,
    "IMAGE": lambda: api.images.names(),
    "LABEL": lambda ctx: api.snapshots.labels(ctx.params.get("name")),
    "MANUAL": man_pages,
    "PRESET": lambda: api.policy.preset_names(),
    "PUBLISHED": lambda ctx: [str(port.host_port) for port in api.ports.list_all(ctx.params.get("name"))],
    "REQUEST": lambda: [each.item.id for each in api.policy.activity(timeout=1).requests],
    "SANDBOX": lambda: api.listing.names(),
    "SECRET": lambda: api.secrets.names(),
    "SERVER": lambda: api.mcp.server_names(),
    "SERVICE": lambda: api.secrets.names(with_known_services=True),
    "SETTING": lambda: api.settings.keys(),
    "TASK": lambda: api.tasks.names(),
}
# For the flags whose help calls the value something else.
_TAKES = {"--name": "SANDBOX", "--client-secret": "SECRET", "--mcp": "SERVER"}

Many = list[str] | None

Name = Annotated[
    str | None,
    Flag("The sandbox. Default: this project's.", "NAME", "-n", name="--name", variable="SBX_NAME"),
]
# Without SBX_NAME, which would hide the other sandboxes from every listing in that shell.
Only = Annotated[str | None, Flag("Only this sandbox.", "NAME", "-n", name="--name")]
Server = Annotated[str, Word("SERVER", "The server.")]
Json = Annotated[bool, Flag("Print JSON.", name="--json")]
Yes = Annotated[bool, Flag("Answer yes instead of asking.", short="-y", name="--yes")]
Env = Annotated[
    dict[str, str] | None,
    Flag("Set a variable. Without =V, it gets the host's value.", "K[=V]", "-e", name="--env"),
]
# Zero means none, as for timeout(1).
Timeout = Annotated[
    Duration | None, Flag("End the command after this long, with status 124.", "TIME", name="--timeout")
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


def comma_separated(texts: Many) -> list[str]:
    return [word.strip() for text in texts or () for word in text.split(",") if word.strip()]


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
            kind = get_args(declared[each.name].annotation)[0]
            kinds = (kind, *get_args(kind))
            choices = [word for one in kinds if get_origin(one) is Literal for word in get_args(one)]
            if choices and value not in (None, *choices) and not ctx.resilient_parsing:
                what = each.metavar or each.opts[0]
                raise UsageError(f"{what} cannot be {value!r}", f"choose from {', '.join(choices)}")
            is_text = choices or str in kinds or list[str] in kinds
            if is_missing or not (is_text or value is None or isinstance(value, bool)):
                each.handle_parse_result(ctx, given, [])
            else:
                ctx.params[each.name] = value
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for each in self.params:
            # The names of the presets are read only when the help is shown.
            if isinstance(each, TyperOption) and each.opts == ["--preset"]:
                each.help = f"{each.help} Choose from {', '.join(sorted(api.policy.preset_names()))}."
        for heading, kind in (("Arguments", "argument"), ("Options", "option")):
            parameters = [each for each in self.get_params(ctx) if each.param_type_name == kind]
            if rows := help_rows(parameters, ctx):
                with formatter.section(heading):
                    formatter.write_dl(rows)


def help_rows(parameters: list[Any], context: typer.Context) -> list[tuple[str, str]]:
    """typer would put an argument's Python type after its name, as in "RULE <list[str]>"."""
    return [
        (each.metavar if each.param_type_name == "argument" else row[0], row[1])
        for each in parameters
        if (row := each.get_help_record(context))
    ]


def split(
    words: list[str] | None, name: str | None, is_own: Callable[[str], object]
) -> tuple[str | None, str | None]:
    """The sandbox and the word of `[NAME] [WORD]`. A lone word names a sandbox only if it is no WORD."""
    match words or []:
        case []:
            return name, None
        case [word]:
            is_sandbox = word in api.listing.names()
            with contextlib.suppress(NotFoundError, UsageError):
                is_sandbox = is_sandbox and not is_own(word)
            return (word, None) if is_sandbox else (name, word)
        case [sandbox, word]:
            return sandbox, word
    raise UsageError("too many arguments", "give at most two, with the sandbox's name first")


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


# Translating a command's parameters for typer.

# By a parameter's type: the type that typer reads, and what makes the parameter's value from that.
_CONVERSIONS: dict[Any, tuple[Any, Callable[[Any], Any]]] = {
    dict[str, str] | None: (Many, variables),
    Size | None: (str | None, parse_size),
    Duration | None: (str | None, parse_duration),
}
_NAME_WORD = Word("NAME", "The sandbox, as with --name.", "SANDBOX")


def prepare(app: typer.Typer) -> None:
    for command in app.registered_commands:
        assert command.callback
        command.callback = _translated(inspect.unwrap(command.callback))
        if command.cls in (None, TyperCommand):
            command.cls = Command
    for group in app.registered_groups:
        assert group.typer_instance
        prepare(group.typer_instance)


def _translated(command: Callable[..., Any]) -> Callable[..., Any]:
    """A command that has `-n` and takes no other word also gets the word NAME."""
    # By parameter: its type, its annotation and its default.
    declared: dict[str, tuple[Any, Any, Any]] = {}
    grouped: dict[str, Fields] = {}
    own = inspect.signature(command).parameters
    for key, each in own.items():
        kind, mark = get_args(each.annotation) or (each.annotation, None)
        if isinstance(mark, Fields):
            grouped[key] = mark
            for field, flag in mark.flags.items():
                given_as = Word("AGENT", flag.help) if field == "agent" else flag
                declared[field] = flag.kind | None, given_as, None
        else:
            declared[key] = kind, mark, each.default
    parameters = [_parameter(key, *each) for key, each in declared.items()]
    has_words = any(isinstance(mark, Word) for _, mark, _ in declared.values())
    if not has_words and any(each.annotation in (Name, Only) for each in own.values()):
        parameters.insert(0, _parameter("name_word", str | None, _NAME_WORD, None))

    @functools.wraps(command)
    def call(name_word: str | None = None, **given: Any) -> Any:
        if name_word:
            given["name"] = name_word
        for key, (kind, _, _) in declared.items():
            if kind in _CONVERSIONS and given[key] is not None:
                given[key] = _CONVERSIONS[kind][1](given[key])
        for key, fields in grouped.items():
            values = {}
            for field, flag in fields.flags.items():
                if (value := given.pop(field)) is not None:
                    values[field] = not value if flag.name.startswith("--no-") else value
            given[key] = fields.build(**values)
        return command(**given)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _parameter(key: str, kind: Any, mark: Any, default: Any) -> inspect.Parameter:
    if isinstance(mark, Word):
        complete = _COMPLETIONS.get(mark.takes or mark.metavar)
        mark = typer.Argument(metavar=mark.metavar, help=mark.help, autocompletion=complete)
    elif isinstance(mark, Flag):
        name = mark.name or "--" + key.replace("_", "-")
        complete = _COMPLETIONS.get(_TAKES.get(name, key.upper())) or _COMPLETIONS.get(mark.metavar)
        spellings = filter(None, (name, mark.short))
        mark = typer.Option(
            *spellings, metavar=mark.metavar, help=mark.help, envvar=mark.variable, autocompletion=complete
        )
    kind = _CONVERSIONS[kind][0] if kind in _CONVERSIONS else kind
    annotation = Annotated[kind, mark] if mark else kind
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
