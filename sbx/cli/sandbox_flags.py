"""The flags that say what a sandbox is to be, which `run`, `create`, `acp` and `try` share."""

import os
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer.core import TyperOption

from sbx import api
from sbx.cli import flags
from sbx.cli.flags import Result, expand, option
from sbx.lifecycle.operations import OPTION_FLAGS, Flag, Options

_CLONE = Flag("Short for --workspace clone.", name="--clone", kind=bool)

Image = Annotated[str | None, option(OPTION_FLAGS["image"])]
Devcontainer = Annotated[bool | None, option(OPTION_FLAGS["devcontainer"])]
From = Annotated[str | None, option(OPTION_FLAGS["from_"])]


class WithPresets(flags.Command):
    """Reads the names of the presets only when its help is shown."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for each in self.params:
            if isinstance(each, TyperOption) and each.name == "preset":
                known = ", ".join(sorted(api.policy.preset_names()))
                each.help = f"{OPTION_FLAGS['preset'].help} Choose from {known}."
        super().format_help(ctx, formatter)


class WithPresetsAndTail(WithPresets, flags.WithTail):
    pass


def container_source(source: str | None, devcontainer: bool | None) -> str | None:
    if source and devcontainer:
        raise api.UsageError("--from contradicts --devcontainer", "keep one of the two")
    return os.path.abspath(source) if source and os.path.isfile(source) else source


def _options(clone: bool = False, **given: Any) -> Options:
    if clone and given.setdefault("workspace", "clone") != "clone":
        raise api.UsageError("--clone contradicts --workspace", "keep one of the two")
    options = Options(**given)
    if options.cpus is not None and options.cpus < 1:
        raise api.UsageError("a sandbox needs at least one CPU", "pass --cpus 1 or more")
    options.from_ = container_source(options.from_, options.devcontainer)
    options.env_file = [os.path.abspath(each) for each in options.env_file]
    return options


def with_options(command: Callable[..., Result], but: Collection[str] = ()) -> Callable[..., Result]:
    """Gives a command these flags in place of its parameter `options`, which receives what they say."""
    offered = {key: flag for key, flag in ({"clone": _CLONE} | OPTION_FLAGS).items() if key not in but}
    return expand(command, "options", offered, _options)
