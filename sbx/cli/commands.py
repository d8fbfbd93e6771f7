"""The tree of commands. Only the module of the one that was typed is loaded."""

import contextlib
import importlib
import inspect
import io
import os
import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperArgument, TyperGroup

from sbx import api
from sbx.cli import naming

# By heading in --help. Each module has an `app` that holds these commands.
SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Run programs": {
        "run": ("run", "create", "acp"),
        "programs": ("exec", "shell", "attach", "ps", "logs", "kill"),
        "attempts": ("try",),
    },
    "Manage sandboxes": {
        "listing": ("ls", "inspect"),
        "lifecycle": ("start", "stop", "restart", "rm", "resize", "upgrade", "rename", "relocate", "fork"),
        "snapshot": ("snapshot", "suspend", "resume"),
        "storage": ("df", "prune"),
    },
    "Files and ports": {
        "work": ("diff", "pull", "sync"),
        "undo": ("undo",),
        "sharing": ("mount", "hide", "include"),
        "cp": ("cp",),
        "port": ("port",),
        "ssh": ("ssh", "ssh-config", "ssh-proxy"),
    },
    "What a sandbox may do": {
        name: (name,) for name in ("policy", "approve", "secret", "sign", "mcp", "log", "top")
    },
    "Set up": {
        "login": ("login", "logout"),
        "image": ("image",),
        "profile": ("profile",),
        "project": ("init", "trust"),
        "config": ("config",),
        "context": ("context", "serve"),
        "hook": ("hook",),
        "manual": ("completion", "man"),
        "host": ("doctor", "verify"),
    },
}
MODULES = {module: names for section in SECTIONS.values() for module, names in section.items()}
_HELP = ["-h", "--help"]


class _Root(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, modules in SECTIONS.items():
            commands = [self.commands[name] for names in modules.values() for name in names]
            with formatter.section(heading):
                formatter.write_dl([(each.name, each.short_help) for each in commands if not each.hidden])


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sbx {api.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="Act on another machine: a context, ssh://HOST or k8s://CONTEXT/NS."
        ),
    ] = None,
) -> None:
    """Run a coding agent with full permissions in a per-project microVM."""


def build(command: str | None = None) -> TyperGroup:
    """The whole tree, or only the part that holds `command`."""
    app = typer.Typer(
        name="sbx",
        cls=_Root,
        callback=_root,
        epilog="Example: sbx run claude",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": _HELP, "max_content_width": 100},
    )
    for module in [name for name, commands in MODULES.items() if command in commands] or MODULES:
        app.add_typer(importlib.import_module(f"sbx.cli.{module}").app)
    naming.accept_everywhere(app)
    root = typer.main.get_group(app)
    for _, each in walk(root):
        each.short_help = re.split(r"(?<=\.)\s", each.help)[0].replace("\n", " ")
        each.epilog = f"\b\n{each.epilog}"  # not wrapped, so that it can be pasted
        for parameter in each.get_params(typer.Context(each, help_option_names=_HELP)):
            _skip_needless_validation(parameter, each.callback)
            if isinstance(parameter, TyperArgument):
                _hide_python_type(parameter)
    return root


def walk(command: Any, path: str = "sbx") -> Iterator[tuple[str, Any]]:
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{path} {name}")


def _hide_python_type(argument: Any) -> None:
    """Help would say "RULE <list[str]>". A choice of words is still shown."""
    argument.display_type_rich = lambda ctx: shown if "|" in (shown := argument.display_type(ctx)) else None


def _skip_needless_validation(parameter: Any, function: Any) -> None:
    """typer imports pydantic even to check that a string is one, which adds half to `sbx ls`."""
    validate = parameter.process_value

    def process_value(ctx: Any, value: Any) -> Any:
        if parameter.required and not value and not ctx.resilient_parsing:
            return validate(ctx, value)
        if value is None or isinstance(value, bool):
            return parameter.callback(ctx, parameter, value) if parameter.callback else value
        kind = inspect.signature(function).parameters[parameter.name].annotation
        kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
        for each in (kind, *get_args(kind)):
            if each in (str, list[str]) or (get_origin(each) is Literal and value in get_args(each)):
                return value
        return validate(ctx, value)

    parameter.process_value = process_value


def complete(words: list[str]) -> list[str]:
    """What typer offers for the last word. The scripts in completions/ call this.

    typer's own scripts split words at : and =, and have zsh evaluate what the program prints.
    """
    from typer import completion

    completion.get_completion_inspect_parameters()  # registers the shells
    os.environ.update(COMP_WORDS=shlex.join(["sbx", *words]), COMP_CWORD=str(len(words)))
    with contextlib.redirect_stdout(io.StringIO()) as offered:
        completion.shell_complete(build(words[0] if words[1:] else None), {}, "sbx", "", "complete_bash")
    # Some names come from a guest or a server, and bash puts a candidate on the command line unquoted.
    plain = [line for line in offered.getvalue().splitlines() if re.fullmatch(r"[\w.,:/+=%@-]+", line)]
    return plain or ["@files"]
