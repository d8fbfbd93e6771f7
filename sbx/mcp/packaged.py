"""Servers that `npx` or `uvx` would download.

A jail has neither the user's package settings nor, often, a network. So the package is installed first,
outside, by the user's own client, and the jail runs the installed program.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from sbx import process
from sbx.errors import SbxError

_HINT = "install the server yourself, and add its program by path"
# Names from a registry only: a path or URL could be a guest's.
_NPM_PACKAGE = re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(@[\w.^~-]+)?")
_PYTHON_PACKAGE = re.compile(r"(\w[\w.-]*)((@|==)[\w.]+)?")


def installed(command: list[str], env: Mapping[str, str], cwd: Path, timeout: float) -> list[str]:
    """The command with a plain `npx PACKAGE` or `uvx PACKAGE` replaced by the program that it would run."""
    client, words = Path(command[0]).name, command[1:]
    while words and words[0] in ("-y", "--yes", "-q", "--quiet"):
        words = words[1:]
    first = words[0] if words else ""

    def ask(*arguments: str) -> str:
        done = process.run([command[0], *arguments], hint=_HINT, env=env, cwd=cwd, timeout=timeout)
        return os.fsdecode(done.stdout).strip().rpartition("\n")[2]

    if client == "npx" and (named := _NPM_PACKAGE.fullmatch(first)):
        search_path = ask("--yes", f"--package={first}", "--call", 'echo "$PATH"')
        return [_npm_program(named[1], search_path), *words[1:]]
    if client == "uvx" and (named := _PYTHON_PACKAGE.fullmatch(first)):
        prefix = ask("--from", first, "python", "-c", "import sys; print(sys.prefix)")
        return [f"{prefix}/bin/{named[1]}", *words[1:]]
    return command


def _npm_program(package: str, search_path: str) -> str:
    for entry in search_path.split(os.pathsep):
        folder = Path(entry).parent / package
        if "_npx" in folder.parts and (folder / "package.json").is_file():
            programs = json.loads((folder / "package.json").read_bytes()).get("bin") or {}
            if isinstance(programs, str):
                return str(folder / programs)
            if program := programs.get(folder.name) or next(iter(programs.values()), None):
                return str(folder / program)
    raise SbxError(f"npx did not say where it installed {package}", _HINT)
