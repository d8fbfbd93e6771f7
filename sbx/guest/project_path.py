"""The folders that hold the programs of a project's dependencies."""

import os
from pathlib import Path

# With these beside it, a .venv may be made while the program runs.
_PYTHON_FILES = ("pyproject.toml", "requirements.txt", "setup.py", "Pipfile")
# What sbx's wrappers for `setup`, `start` and checks run by name, and the login profile that they read.
_RESERVED = ("sh", "bash", "env", "id", "tail", "sbx-mcp", "sbx-sign")


def folders(cwd: Path) -> list[str]:
    """For the PATH, the nearest first. One that would replace a program that sbx runs is left out."""
    found = []
    for folder in (cwd, *cwd.parents)[:-1]:
        if _has(folder, "package.json"):
            found.append(folder / "node_modules/.bin")
        found += [folder / name / "bin" for name in (".venv", "venv") if _is_environment(folder, name)]
    return [str(each) for each in found if ":" not in str(each) and not _has(each, *_RESERVED)]


def _has(folder: Path, *names: str) -> bool:
    return any(os.path.exists(folder / name) for name in names)


def _is_environment(folder: Path, name: str) -> bool:
    if _has(folder / name, "pyvenv.cfg"):
        return _has(folder / name, "bin/python")  # one that the host made may lack its Python
    return name == ".venv" and _has(folder, *_PYTHON_FILES)
