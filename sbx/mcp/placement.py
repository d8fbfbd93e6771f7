"""Checks a server's program and paths against the folders that guests can write."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sbx.errors import SbxError
from sbx.mcp.servers import ServerConfig

_SCRIPT = re.compile(r".*\.(py|pyz|[cm]?[jt]s|sh|rb|pl|php|jar|dll|go|whl|tgz)")
_INTERPRETER = re.compile(r"(python|pypy|node|nodejs|deno|bun|tsx|ruby|perl|php|sh|bash|dash|zsh)[\d.]*")
_MAX_LINKS = 40


def is_script(path: str) -> bool:
    return _SCRIPT.fullmatch(path) is not None


def is_plugin(folder: str | Path) -> bool:
    """One of Claude Code or Gemini, whose code they run on the host."""
    return any(
        Path(folder, name).is_file() for name in (".claude-plugin/plugin.json", "gemini-extension.json")
    )


def writer_of(path: str | Path, writable: Sequence[Path]) -> Path | None:
    """The guest-writable folder that contains `path`, or that a symlink on the way to it passes through."""
    here, ahead, links = Path("/"), list(reversed(Path(path).parts[1:])), 0
    while ahead and links <= _MAX_LINKS:
        step = ahead.pop()
        here = here.parent if step == ".." else here / step
        if inside := [folder for folder in writable if here.is_relative_to(folder)]:
            return min(inside)
        if os.path.islink(here):
            ahead += reversed((here.parent / os.readlink(here)).parts[1:])
            here, links = Path("/"), links + 1
    return None


def named_paths(server: ServerConfig) -> Iterator[str]:
    """The absolute paths in the arguments and variables, also as `--flag=PATH`, in lists and in URLs."""
    for word in (*server.command[1:], *server.env.values()):
        parts = [word] if word.startswith("/") and os.path.lexists(word) else re.split(r"[=:,]", word)
        for part in parts:
            part = os.path.expanduser(part)
            # Two slashes alone start the host of a URL.
            if part.startswith("/") and not re.match(r"//[^/]", part):
                yield "/" + part.lstrip("/")


def pointed_at(server: ServerConfig, writable: Sequence[Path]) -> list[Path]:
    """The guest-writable folders that contain, or are inside, a path given to the server."""
    found = set()
    for path in (*named_paths(server), *(folder.path for folder in server.folders)):
        if folder := writer_of(path, writable):
            found.add(folder)
        else:
            found.update(each for each in writable if each.is_relative_to(os.path.realpath(path)))
    return sorted(found)


def interpreter_of(program: str, search_path: str) -> str | None:
    """What the program's `#!` line runs."""
    try:
        with open(program, "rb") as file:
            line = os.fsdecode(file.readline(256))
    except OSError:
        return None
    words = line[2:].split() if line.startswith("#!") else []
    if words and Path(words[0]).name == "env":
        name = next((word for word in words[1:] if not word.startswith("-") and "=" not in word), "")
        return shutil.which(name, path=search_path)
    return words[0] if words else None


def check_code(server: ServerConfig, writable: Sequence[Path], search_path: str) -> None:
    """Refuse a command that a guest could rewrite."""
    program, *arguments = server.command
    code = [program, *(path for path in named_paths(server) if _SCRIPT.fullmatch(path))]
    if _INTERPRETER.fullmatch(Path(program).name):
        code += [word for word in arguments if not word.startswith("-")][:1]
    if writer_of(program, writable) is None:
        code.append(interpreter_of(program, search_path) or "")
    for path in code:
        if os.path.isabs(path) and (folder := writer_of(path, writable)):
            raise SbxError(
                f"{path} would run on the host, and a sandbox can write to {folder}",
                "install the server outside that folder, or run it inside the sandbox",
            )


def anchored(command: Sequence[str], base: Path) -> list[str]:
    """Make the command's relative paths absolute, since a server starts in an empty folder."""
    word = os.path.expanduser(command[0])
    program = shutil.which(os.path.join(base, word) if "/" in word else word)
    if program is None:
        raise SbxError(f"{command[0]} is not an installed program", "install it, or give its full path")
    return [os.path.abspath(program), *(_anchored(argument, base) for argument in command[1:])]


def _anchored(word: str, base: Path) -> str:
    flag, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
    if value == "~" or value.startswith("~/"):
        value = os.path.expanduser(value)
    elif value.partition("/")[0] in (".", "..") or (
        # A module or package name can match a folder by chance; a script or a path does not.
        (_SCRIPT.fullmatch(value) or "/" in value[1:]) and os.path.lexists(base / value)
    ):
        value = os.path.abspath(base / value)
    return flag + sign + value
