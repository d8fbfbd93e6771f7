"""Writes man/: one page for sbx, and one for each command with its subcommands."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from sbx.cli import commands, naming

_OVERVIEW = {
    "ENVIRONMENT": {
        "SBX_NAME": "The sandbox to act on, as with --name. Otherwise it is the current project's.",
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
    root = commands.build()
    written = {f"sbx-{name}.1": _page(f"sbx {name}", each) for name, each in _visible(root).items()}
    written["sbx.1"] = _overview(root)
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


def _synopsis(name: str, command: Any) -> str:
    return rf"\fB{_text(name)}\fR {_text(' '.join(command.collect_usage_pieces(typer.Context(command))))}"


def _description(command: Any) -> Iterator[str]:
    yield "\n.PP\n".join(map(_text, [*command.help.split("\n\n"), command.epilog]))


def _parameters(command: Any) -> Iterator[str]:
    for term, text in naming.help_rows(command.params, typer.Context(command)):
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


if __name__ == "__main__":
    fresh = pages()
    for stale in Path("man").iterdir():
        stale.unlink()
    for name, text in fresh.items():
        Path("man", name).write_text(text)
