"""The tree of commands. Only the module of the one that was typed is loaded."""

import importlib
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sbx.cli import flags
from sbx.cli.flags import Word

# The commands, by their heading in `sbx help` and then by the module whose `app` holds them.
_COMMANDS = {
    "Run agents and commands": {
        "run": "run create acp",
        "programs": "exec shell attach ps logs kill",
        "tasks": "task",
        "attempts": "try",
    },
    "Manage sandboxes": {
        "listing": "ls inspect",
        "lifecycle": "start stop restart rm resize upgrade rename relocate fork snapshot suspend resume",
        "images": "df prune",
    },
    "Files and ports": {
        "work": "diff pull push undo mount hide include cp",
        "ports": "port ssh ssh-config ssh-proxy",
    },
    "Permissions and activity": {
        "policy": "policy approve",
        "secret": "secret sign",
        "mcp": "mcp",
        "log": "log",
        "top": "top",
    },
    "Set up": {
        "run": "login logout profile",
        "images": "image",
        "config": "init trust config context serve hook",
        "host": "completion man doctor verify",
    },
}
GROUPS = {heading: " ".join(group.values()).split() for heading, group in _COMMANDS.items()}
MODULE_OF = {
    name: module for group in _COMMANDS.values() for module, names in group.items() for name in names.split()
}
_FIRST_WEEK = {
    "Work in a sandbox": ["run", "task", "exec", "ls", "stop", "rm"],
    "Review its changes": ["diff", "undo"],
    "Give it access": ["approve", "policy", "secret", "port"],
    "Get help": ["doctor", "help"],
}


def _list_commands(root: Any, formatter: Any, groups: dict[str, list[str]]) -> None:
    for heading, group in groups.items():
        commands = [root.commands[name] for name in group]
        with formatter.section(heading):
            formatter.write_dl([(each.name, each.short_help) for each in commands if not each.hidden])


class _Root(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _list_commands(self, formatter, _FIRST_WEEK)
        formatter.write_paragraph()
        formatter.write_text("There are more commands: `sbx help` lists them all.")


def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    host: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Use another machine: a context, ssh://HOST or k8s://CONTEXT/NS."),
    ] = None,
) -> None:
    """Declared for the help alone: `main` acts on these before typer is loaded."""


def _help(
    context: typer.Context,
    words: Annotated[list[str] | None, Word("COMMAND", "The command to explain.", "MANUAL")] = None,
) -> None:
    """List all commands, or explain one."""
    root = context.find_root()
    if words:
        root.command.main([*words, "--help"], prog_name="sbx", standalone_mode=False)
        return
    formatter = root.make_formatter()
    _list_commands(root.command, formatter, GROUPS)
    formatter.write_paragraph()
    formatter.write_text("`sbx help COMMAND` explains one.")
    print(formatter.getvalue(), end="")


def build(command: str | None = None) -> TyperGroup:
    """The whole tree, or only the part that holds `command`."""
    app = typer.Typer(
        name="sbx",
        cls=_Root,
        help="Run a coding agent with full permissions in a per-project microVM.",
        epilog="Example: sbx run claude",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    wanted = [command] if command in MODULE_OF else list(MODULE_OF)
    if command in ("--help", "-h"):
        wanted = [name for group in _FIRST_WEEK.values() for name in group if name in MODULE_OF]
    if command not in MODULE_OF:
        app.callback()(_options)
        app.command("help", epilog="Example: sbx help policy allow")(_help)
    for module in dict.fromkeys(MODULE_OF[name] for name in wanted):
        app.add_typer(importlib.import_module(f"sbx.cli.{module}").app)
    flags.prepare(app)
    root = typer.main.get_group(app)
    root.commands = dict(sorted(root.commands.items(), key=lambda each: [*MODULE_OF, "help"].index(each[0])))
    for _, each in walk(root):
        each.short_help = re.split(r"(?<=\.)\s", each.help)[0].replace("\n", " ")
        each.epilog = f"\b\n{each.epilog}"  # not wrapped, so that it can be pasted
        # Without a default for --help, typer imports pydantic to check that it was not given.
        each.context_settings = each.context_settings | {"default_map": {"help": False}}
    return root


def walk(command: Any, path: str = "sbx") -> Iterator[tuple[str, Any]]:
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{path} {name}")


def complete(words: list[str]) -> list[str]:
    """What could stand in place of the last word. The scripts in completions/ call this.

    typer's own scripts split words at : and =, and have zsh evaluate what the program prints.
    """
    *before, last = words
    command: Any = build(before[0] if before else None)
    while before and before[0] in getattr(command, "commands", {}):
        command = command.commands[before.pop(0)]
    if hasattr(command, "DEFAULT") and (before or last.startswith("-")):
        command = command.commands[command.DEFAULT]
    if last.startswith("--") and "=" in last:
        flag, _, last = last.partition("=")
        before.append(flag)
    offered = [word for word in _candidates(command, before, last) if word.startswith(last)]
    # Some names come from a guest or a server, and bash puts a candidate on the command line unquoted.
    return [word for word in offered if re.fullmatch(r"[\w.,:/+=%@-]+", word)] or ["@files"]


def _candidates(command: Any, before: list[str], last: str) -> list[str]:
    options = [each for each in command.params if each.param_type_name == "option" and not each.hidden]
    flags = {word: each for each in options for word in each.opts + each.secondary_opts}
    wanted = None
    if before and before[-1] in flags and not flags[before[-1]].is_flag:
        wanted = flags[before.pop()]
    elif last.startswith("-") and "--" not in before:
        return [*flags, "--help"]
    elif isinstance(command, TyperGroup):
        return [name for name, each in command.commands.items() if not each.hidden]
    context = command.make_context(command.name, before, resilient_parsing=True)
    arguments = (each for each in command.params if each.param_type_name == "argument")
    wanted = wanted or next(
        (each for each in arguments if each.nargs == -1 or not context.params[each.name]), None
    )
    return [each.value for each in wanted.shell_complete(context, last)] if wanted else []
