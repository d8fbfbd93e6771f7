"""Making flags from the fields of a sandbox's options, or of a rule."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx import api
from sbx.cli import flags, names
from sbx.cli.flags import Many, Result

if TYPE_CHECKING:
    from sbx.api.lifecycle import Flag

# By a field's type: the type that typer reads, and what makes the field's value from that.
_CONVERSIONS: dict[Any, tuple[Any, Callable[[Any], Any]]] = {
    list[str]: (Many, list),
    dict[str, str]: (Many, flags.variables),
    api.Size | None: (str | None, api.parse_size),
    api.Duration | None: (str | None, api.parse_duration),
}
_COMPLETIONS = {
    "--preset": names.presets,
    "--secret": names.secrets,
    "--mcp": names.servers,
    "--image": names.images,
}


def option(flag: "Flag") -> Any:
    if flag.name == "--agent":  # given as a plain word
        return typer.Argument(metavar="AGENT", help=flag.help, autocompletion=names.agents)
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

    return flags.with_signature(parsed, parameters)


def _parameter(field: tuple[str, "Flag"]) -> inspect.Parameter:
    key, flag = field
    kind = _CONVERSIONS[flag.kind][0] if flag.kind in _CONVERSIONS else flag.kind | None
    annotation = Annotated[kind, option(flag)]  # type: ignore[valid-type]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
