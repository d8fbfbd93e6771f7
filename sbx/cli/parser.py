"""From typer's definitions to the parser for one command line."""

import copy
from typing import Any

import typer
from typer._click import Command, Context


class _HelpContext(Context):
    def get_help(self) -> str:
        import shutil

        from sbx.manual.help import help_text
        from sbx.manual.outline import outline

        return help_text(outline(self.command, self.command_path), shutil.get_terminal_size().columns)


def parser_for(app: typer.Typer, words: list[str]) -> Command:
    top = typer.main.get_command(_narrowed(app, words))
    waiting: list[Any] = [top]
    for command in waiting:
        command.context_class = _HelpContext
        waiting += getattr(command, "commands", {}).values()
    return top


def _narrowed(app: typer.Typer, words: list[str]) -> typer.Typer:
    """Without the siblings of the command that `words` name: making their parsers is most of the cost."""
    if not words:
        return app
    narrow = copy.copy(app)
    typed = [
        each
        for each in app.registered_commands
        if words[0] == (each.name or getattr(each.callback, "__name__", "").replace("_", "-"))
    ]
    narrow.registered_commands = typed or app.registered_commands
    narrow.registered_groups = [] if typed else [copy.copy(group) for group in app.registered_groups]
    for group in narrow.registered_groups:
        named = isinstance(group.name, str)
        if group.typer_instance and (group.name == words[0] or not named):
            group.typer_instance = _narrowed(group.typer_instance, words[named:])
    return narrow
