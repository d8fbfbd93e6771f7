"""From typer's definitions to the parser for one command line."""

import copy
from typing import Any, Literal, get_args, get_origin

import typer
from typer._click import Command, Context
from typer._coercion import TypeDescriptor, build_runtime_param


class _Context(Context):
    def __init__(self, command: Any, *args: Any, **how: Any) -> None:
        super().__init__(command, *args, **how)
        for parameter in command.get_params(self):
            parameter._runtime_param = _Shortcut(parameter.type_descriptor)

    def get_help(self) -> str:
        import shutil

        from sbx.manual.help import help_text
        from sbx.manual.outline import outline

        return help_text(outline(self.command, self.command_path), shutil.get_terminal_size().columns)


class _Shortcut:
    """Passes on the values that need no conversion, which are nearly all.

    typer would import pydantic even for those, and that takes longer than all the rest of `sbx ls`.
    """

    def __init__(self, kind: TypeDescriptor) -> None:
        self._kind = kind

    def coerce(self, value: Any, param: Any, ctx: Context) -> Any:
        kind = self._kind
        if value is None:
            return () if param.multiple or param.nargs == -1 else None
        if kind.parameter_info.parser is None and not kind.is_path:
            wanted: Any = kind.validation_annotation
            if type(value) is str and (wanted is str or value in _choices(wanted)):
                return value
            if (
                wanted == list[str]
                and type(value) in (list, tuple)
                and all(type(each) is str for each in value)
            ):
                return list(value)
            if wanted is int and type(value) is int and not kind.is_ranged:
                return value
        return build_runtime_param(kind).coerce(value, param, ctx)


def _choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def parser_for(app: typer.Typer, words: list[str]) -> Command:
    top = typer.main.get_command(_narrowed(app, words))
    waiting: list[Any] = [top]
    for command in waiting:
        command.context_class = _Context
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
