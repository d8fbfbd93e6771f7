"""Man pages: one for sbx, and one for each command with its subcommands."""

import re
from collections.abc import Iterator

from sbx.manual.outline import Command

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


def pages(root: Command) -> dict[str, str]:
    written = {"sbx.1": _overview(root)} | {f"sbx-{each.path[-1]}.1": _page(each) for each in root.children}
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in written.items()}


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


def _heading(command: Command) -> Iterator[str]:
    title = "-".join(command.path)
    yield r".\" Written by scripts/manuals."
    yield from (f'.TH {title.upper()} 1 "" sbx "sbx manual"', ".nh", ".ad l", ".SH NAME")
    yield rf"{_text(title)} \- {_text(command.summary)}"
    yield from (".SH SYNOPSIS", _synopsis(command), ".SH DESCRIPTION")
    yield from _paragraphs(command)


def _synopsis(command: Command) -> str:
    return rf"\fB{_text(command.name)}\fR {_text(command.usage)}"


def _paragraphs(command: Command) -> Iterator[str]:
    for number, paragraph in enumerate(command.help.split("\n\n")):
        yield from [".PP"] * bool(number)
        yield _text(paragraph)


def _parameters(command: Command) -> Iterator[str]:
    for each in (*command.arguments, *command.options):
        flags = ", ".join(rf"\fB{_text(flag)}\fR" for flag in each.flags)
        value = rf"\fI{_text(each.metavar)}\fR" if each.metavar else ""
        yield from (".TP", f"{flags} {value}".strip(), _text(each.help) or r"\&")


def _example(command: Command) -> Iterator[str]:
    yield from (".PP", _text(command.example))


def _page(command: Command) -> Iterator[str]:
    yield from _heading(command)
    yield from _example(command)
    yield ".SH OPTIONS"
    yield from _parameters(command)
    if command.children:
        yield ".SH COMMANDS"
    for each in list(command.walk())[1:]:
        yield from (f".SS {_text(each.name)}", _synopsis(each), ".PP")
        yield from _paragraphs(each)
        yield from _parameters(each._replace(options=each.options[:-1]))
        yield from _example(each)
    yield from (".SH SEE ALSO", r"\fBsbx\fR(1)")


def _overview(root: Command) -> Iterator[str]:
    yield from _heading(root)
    yield from _example(root)
    yield ".SH OPTIONS"
    yield from _parameters(root)
    yield ".SH COMMANDS"
    for each in root.children:
        yield from (".TP", rf"\fBsbx\-{_text(each.path[-1])}\fR(1)", _text(f"{each.summary}."))
    for section, entries in _OVERVIEW.items():
        yield f".SH {section}"
        for name, text in entries.items():
            yield from (".TP", rf"\fB{_text(name)}\fR", _text(text))
