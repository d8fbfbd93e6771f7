"""Writes the reference from the code: man/, docs/commands.md and docs/settings.md."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import typer

from sbx.base.values import Duration, Size, show_duration, show_size
from sbx.cli import commands, flags
from sbx.config import schema
from sbx.config.options import flags_of
from sbx.config.settings import Defaults, Settings
from sbx.policy.rules import RuleSpec
from sbx.project.file import ProjectFile
from sbx.sandbox.record import SandboxRecord

_GENERATED = "<!-- Written by scripts/manuals from the code. Do not edit. -->"
_OVERVIEW = {
    "ENVIRONMENT": {
        "SBX_NAME": "The sandbox to act on, as with --name. ls, df, top and trust ignore it.",
        "SBX_HOST": "The machine to act on, as with --host.",
        "SBX_RUNTIME_DIR": "A short path for sockets. By default /tmp/sbx-UID.",
        "XDG_CONFIG_HOME, XDG_DATA_HOME, XDG_STATE_HOME, XDG_CACHE_HOME": "Move the folders below.",
        "NO_COLOR": "Turns colours off.",
    },
    "FILES": {
        "sbx.toml": "The project's settings. They take effect after `sbx trust`.",
        "~/.config/sbx/": "Your settings in config.toml, and your hooks and profiles.",
        "~/.local/share/sbx/": "Sandboxes.",
        "~/.local/state/sbx/": "Audit trails and logs.",
        "~/.cache/sbx/": "Images and templates.",
    },
    "EXIT STATUS": {
        "run, exec, attach": "The command's status; 128+N for signal N; 124 on --timeout; 125 if sbx failed.",
        "other commands": "0 for success, 1 for failure, 2 for a wrong command line.",
    },
}


def pages() -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    root = commands.build()
    written = {f"man/sbx-{name}.1": _page(f"sbx {name}", each) for name, each in _visible(root).items()}
    written["man/sbx.1"] = _overview(root)
    written["docs/commands.md"] = _commands(root)
    written["docs/settings.md"] = _settings()
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in written.items()}


def _visible(command: Any) -> dict[str, Any]:
    return {name: each for name, each in getattr(command, "commands", {}).items() if not each.hidden}


def _text(text: str) -> str:
    """Text that roff prints as it is, with `this` in bold."""
    text = (
        " ".join(text.replace("\b", "").split())
        .replace("\\", r"\e")
        .replace("-", r"\-")
        .replace("'", r"\(aq")
    )
    text = re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text).replace("~", r"\(ti").replace('"', r"\(dq")
    text = re.sub(r"[^\x00-\x7f]", lambda match: rf"\[u{ord(match[0]):04X}]", text)
    return rf"\&{text}" if text.startswith(".") else text


def _usage(command: Any) -> str:
    return " ".join(command.collect_usage_pieces(typer.Context(command)))


def _synopsis(name: str, command: Any) -> str:
    return rf"\fB{_text(name)}\fR {_text(_usage(command))}"


def _description(command: Any) -> Iterator[str]:
    yield "\n.PP\n".join(map(_text, [*command.help.split("\n\n"), command.epilog]))


def _parameters(command: Any) -> Iterator[str]:
    for term, text in flags.help_rows(command.params, typer.Context(command)):
        yield from (".TP", rf"\fB{_text(term)}\fR", _text(text) or r"\&")


def _start(name: str, command: Any) -> Iterator[str]:
    title = name.replace(" ", "-")
    yield r".\" Written by scripts/manuals."
    yield from (f'.TH {title.upper()} 1 "" sbx "sbx manual"', ".nh", ".ad l", ".SH NAME")
    yield rf"{_text(title)} \- {_text(command.short_help.rstrip('.'))}"
    yield from (".SH SYNOPSIS", _synopsis(name, command), ".SH DESCRIPTION", *_description(command))
    yield from [".SH OPTIONS"] * bool(command.params)
    yield from _parameters(command)
    yield from [".SH COMMANDS"] * bool(_visible(command))


def _page(name: str, command: Any) -> Iterator[str]:
    yield from _start(name, command)
    for word, each in _visible(command).items():
        yield from (f".SS {_text(f'{name} {word}')}", _synopsis(f"{name} {word}", each), ".PP")
        yield from (*_description(each), *_parameters(each))
    yield from (".SH SEE ALSO", r"\fBsbx\fR(1)")


def _overview(root: Any) -> Iterator[str]:
    yield from _start("sbx", root)
    for name, each in _visible(root).items():
        yield from (".TP", rf"\fBsbx\-{_text(name)}\fR(1)", _text(each.short_help))
    for section, entries in _OVERVIEW.items():
        yield f".SH {section}"
        for name, text in entries.items():
            yield from (".TP", rf"\fB{_text(name)}\fR", _text(text))


def _markdown(text: str) -> str:
    """Text on one line, with Markdown's signs escaped outside `code`."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*_<~])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _table(headings: list[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield from ("", f"| {' | '.join(headings)} |", "|---" * len(headings) + "|")
    for row in rows:
        yield "| " + " | ".join(_markdown(cell).replace("|", r"\|") for cell in row) + " |"


def _command(path: str, command: Any) -> Iterator[str]:
    for paragraph in command.help.split("\n\n"):
        yield from ("", _markdown(paragraph))
    yield from ("", "```text", f"Usage:   {path} {_usage(command)}", command.epilog.lstrip("\b\n"), "```")
    if rows := flags.help_rows(command.params, typer.Context(command)):
        yield from _table(["Argument or flag", "Meaning"], ((f"`{term}`", text) for term, text in rows))


def _commands(root: Any) -> Iterator[str]:
    visible = _visible(root)
    groups = {title: [name for name in names if name in visible] for title, names in commands.GROUPS.items()}
    yield from ("# Commands", "", _GENERATED, "")
    yield "`sbx help COMMAND` prints the same text. For the keys of the files, see [Settings](settings.md)."
    links = (
        (title, ", ".join(f"[{name}](#sbx-{name})" for name in names)) for title, names in groups.items()
    )
    yield from _table(["Group", "Commands"], links)
    yield from ("", "## sbx", *_command("sbx", root))
    for title, names in groups.items():
        yield from ("", f"## {title}")
        for name in names:
            for path, command in commands.walk(visible[name], f"sbx {name}"):
                yield from ("", f"{'###' if command is visible[name] else '####'} {path}")
                yield from _command(path, command)
    for section, entries in _OVERVIEW.items():
        yield from ("", f"## {section.capitalize()}", *_table(["Name", "Meaning"], entries.items()))


def meanings(section: type) -> dict[str, str]:
    """What each field means: the comment above it, or else the help of its flag."""
    found = {name: flag.help for name, flag in flags_of(section).items()}
    for each in reversed(section.__mro__):
        if schema.is_section(each) and each is not msgspec.Struct:
            for comment, name in re.findall(r"^((?:    # .*\n)+)    (\w+):", inspect.getsource(each), re.M):
                found[name] = re.sub(r"(?m)^    # ", "", comment)
    return found


def _default(value: Any) -> str:
    if value is None or value is msgspec.NODEFAULT or value in ([], {}):
        return ""
    if isinstance(value, Size | Duration):
        value = show_size(value) if isinstance(value, Size) else show_duration(value)
    return f"`{json.dumps(value)}`"


def _keys(section: type, names: Iterable[str], built_in: dict[str, str] | None = None) -> Iterator[str]:
    kinds, meaning = schema.fields_of(section), meanings(section)
    rows = (
        (
            f"`{field.encode_name}`",
            schema.describe(kinds[field.encode_name]),
            (built_in or {}).get(field.name) or _default(field.default),
            meaning.get(field.name, ""),
        )
        for field in msgspec.structs.fields(section)
        if field.name in names
    )
    return _table(["Key", "Value", "Default", "Meaning"], rows)


def _settings() -> Iterator[str]:
    shared, new = set(Defaults.__struct_fields__), SandboxRecord(id="", name="", project="")
    tables = {name: kind for name, kind in schema.fields_of(Settings).items() if schema.is_section(kind)}
    built_in = {key: _default(getattr(new, key)) for key in ("git", "image", "auth")} | {
        "disk": _default(Size(new.disk)),
        "workspace": _default("sync"),
        "preset": _default(["packages"]),
        "cpus": "half the host's, up to 4",
        "memory": "half the host's, up to 4G",
    }
    yield from ("# Settings", "", _GENERATED, "")
    yield "These are all the keys of a project's `sbx.toml` and of your `~/.config/sbx/config.toml`."
    yield "[Configuration](configuration.md) explains how the two files and the flags combine."
    yield from ("", "## In both files", "", "A key that takes a list also takes a single value.")
    yield from _keys(Defaults, shared, built_in)
    yield from ("", "## Only in sbx.toml", *_keys(ProjectFile, set(ProjectFile.__struct_fields__) - shared))
    yield from ("", "### `[[rule]]`", *_keys(RuleSpec, RuleSpec.__struct_fields__))
    yield from ("", "## Only in config.toml", "", "To change one: `sbx config set limits.idle_suspend 1h`.")
    yield from _keys(Settings, set(Settings.__struct_fields__) - shared - set(tables))
    for name, kind in sorted(tables.items()):
        yield from ("", f"### `[{name}]`", *_keys(kind, kind.__struct_fields__))


if __name__ == "__main__":
    fresh = pages()
    for stale in Path("man").iterdir():
        stale.unlink()
    for name, text in fresh.items():
        Path(name).write_text(text)
