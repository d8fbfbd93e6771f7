"""The commands that fill a project's .venv, with its own manager, and leave its files alone."""

import re
import shlex
from typing import Any

from sbx.project.listing import Listing, above, at, run_in
from sbx.project.ports import COMPOSE_FILES

# Of several, the first counts.
_LOCKS = {
    "uv.lock": "uv sync --frozen",
    "poetry.lock": "poetry install",
    "pdm.lock": "pdm sync",
    "Pipfile.lock": "PIPENV_VENV_IN_PROJECT=1 pipenv sync --dev",
}
_PIPFILE = "PIPENV_VENV_IN_PROJECT=1 pipenv install --dev --skip-lock"
# With pip in it, so that a later `pip install` goes there too.
_NEW_VENV = "uv venv --seed --allow-existing"
_FOR_TESTS = ("dev", "test", "tests", "testing")
_REQUIREMENTS_FOR_TESTS = [
    form.format(word)
    for word in (*_FOR_TESTS, "local", "development")
    for form in ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
]
# Earlier ones do not run on the image's Python, and this one reads their lock files.
_OLDEST_POETRY = (1, 8, 5)
# Common drivers that come only as source, and what their build needs.
_HEADERS = {"psycopg2": "libpq-dev", "psycopg-c": "libpq-dev", "mysqlclient": "default-libmysqlclient-dev"}
_RANGE = re.compile(r"(?:[<>=!~]{1,2} ?[0-9][0-9.*]{0,20},? ?){1,4}")


def folders(files: Listing) -> list[str]:
    """Those that need an environment of their own."""
    found: list[str] = []
    for folder in files.folders:
        is_inside = any(each in found for each in above(folder))
        # Its requirements suit the Python and the libraries of its own image.
        is_service = folder and files.first(folder, "Dockerfile") and files.first("", *COMPOSE_FILES)
        if files.first(folder, *_LOCKS) or (not is_inside and not is_service and _install(files, folder)):
            found.append(folder)
    return found


def commands(files: Listing, chosen: list[str]) -> list[str]:
    tools: dict[str, list[str]] = {}
    for folder in chosen:
        if tool := _tool(files, folder):
            name, wanted = tool
            settings = ["poetry config virtualenvs.in-project true"] * (name == "poetry")
            tools.setdefault(name, [f"uv tool install {shlex.quote(name + wanted)}", *settings])
    installs = [run_in(folder, _install(files, folder)) for folder in chosen]
    return [command for each in tools.values() for command in each] + installs


def packages(files: Listing, chosen: list[str]) -> list[str]:
    """From Debian."""
    names = ("requirements.txt", "requirements/base.txt", "pyproject.toml", "Pipfile")
    text = "\n".join(files.text(folder, name) for folder in chosen for name in names)
    return [
        package
        for driver, package in _HEADERS.items()
        if re.search(rf"""(^|["']){driver}(?![\w-])""", text, re.MULTILINE)
    ]


def _range(value: Any) -> str:
    text = f"=={value}" if isinstance(value, str) and value[:1].isdigit() else value
    return text if isinstance(text, str) and _RANGE.fullmatch(text) else ""


def _tool(files: Listing, folder: str) -> tuple[str, str] | None:
    """The manager and its versions, unless the image has it."""
    settings = at(files.parsed(folder, "pyproject.toml"), "tool")
    match files.first(folder, *_LOCKS, "Pipfile"):
        case "poetry.lock":
            found = re.search(
                r"by Poetry (\d{1,3})\.(\d{1,3})\.(\d{1,3}) ", files.head(folder, "poetry.lock")
            )
            writer = found and ".".join(map(str, max(tuple(map(int, found.groups())), _OLDEST_POETRY)))
            return "poetry", _range(at(settings, "poetry", "requires-poetry")) or _range(writer)
        case "pdm.lock":
            return "pdm[locked]", ""  # with the versions of its dependencies that it was released with
        case "Pipfile.lock" | "Pipfile":
            return "pipenv", ""
    own = at(files.parsed(folder, "uv.toml"), "required-version") or at(settings, "uv", "required-version")
    return ("uv", wanted) if (wanted := _range(own)) else None


def _install(files: Listing, folder: str) -> str:
    """Empty if the folder has nothing to install."""
    if found := files.first(folder, *_LOCKS, "Pipfile"):
        return _LOCKS.get(found, _PIPFILE)
    # The other managers would write a lock file.
    words = _arguments(files, folder)
    return f"{_NEW_VENV} && uv pip install {shlex.join(words)}" if words else ""


def _arguments(files: Listing, folder: str) -> list[str]:
    if files.first(folder, "pylock.toml"):
        return ["-r", "pylock.toml"]
    lists = files.first(folder, "requirements.txt"), files.first(folder, *_REQUIREMENTS_FOR_TESTS)
    words = [word for name in lists if name for word in ("-r", name)]
    manifest = files.parsed(folder, "pyproject.toml")
    project, tool = at(manifest, "project"), at(manifest, "tool")
    extra = _for_tests(at(project, "optional-dependencies"))
    is_package = files.first(folder, "setup.py") or at(manifest, "build-system")
    if is_package and False not in (at(tool, "poetry", "package-mode"), at(tool, "uv", "package")):
        words += ["-e", f".[{extra}]" if extra else "."]
    elif project:
        words += ["-r", "pyproject.toml", *(["--extra", extra] if extra else [])]
    if group := _for_tests(at(manifest, "dependency-groups")):
        words += ["--group", group]
    return words


def _for_tests(table: Any) -> str | None:
    return next((name for name in _FOR_TESTS if at(table, name)), None)
