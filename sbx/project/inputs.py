"""Digests of the files that a project's set-up and its container are likely to read."""

import contextlib
import fnmatch
import hashlib
import os
import re
from collections.abc import Iterable, Iterator

from sbx.project import devcontainer
from sbx.state.container import Source
from sbx.tree import nofollow

_MANIFESTS = re.compile(
    "|".join(
        map(
            fnmatch.translate,
            [
                "*.lock",
                "*-lock.*",
                "*.lockb",
                "*.lockfile",
                "package.json",
                "npm-shrinkwrap.json",
                "pnpm-workspace.yaml",
                ".npmrc",
                ".yarnrc*",
                "pyproject.toml",
                "setup.py",
                "setup.cfg",
                "*requirements*.txt",
                "constraints*.txt",
                "Pipfile",
                "uv.toml",
                "environment.y*ml",
                "go.mod",
                "go.sum",
                "go.work",
                "Cargo.toml",
                "Gemfile",
                "*.gemspec",
                "composer.json",
                "pom.xml",
                "*.gradle",
                "*.gradle.kts",
                "*.versions.toml",
                "*.csproj",
                "*.props",
                "global.json",
                "mix.exs",
                "pubspec.yaml",
                "CMakeLists.txt",
                "Makefile",
                "justfile",
                ".tool-versions",
                "*mise*.toml",
                ".nvmrc",
                ".*-version",
                "rust-toolchain*",
                "*Dockerfile*",
                "Containerfile",
                "*compose*.y*ml",
                ".gitmodules",
                ".pre-commit-config.yaml",
            ],
        )
    )
)
_SKIPPED = {".git", "node_modules", ".venv", "venv", ".tox", ".nox", "__pycache__", "target", "vendor"}
_MAX_DEPTH, _MAX_FOLDERS, _MAX_FILES = 4, 20_000, 5000
_MAX_READ, _MAX_TEXT, _MAX_WORDS = 64 << 20, 256 << 10, 20_000
_WORD = re.compile(r"[\w./-]{1,200}")


def _files_below(root: str, top: str) -> Iterator[str]:
    for count, (folder, folders, names) in enumerate(os.walk(os.path.join(root, top))):
        inside = os.path.relpath(folder, root)
        is_deep = count > _MAX_FOLDERS or inside.count("/") + 1 >= _MAX_DEPTH
        folders[:] = [] if is_deep else sorted(set(folders) - _SKIPPED)
        yield from (os.path.normpath(f"{inside}/{name}") for name in sorted(names))


def _named_in(text: str, root: str, folder: str) -> Iterator[str]:
    for word in list(dict.fromkeys(_WORD.findall(text)))[:_MAX_WORDS]:
        for path in {os.path.normpath(f"{start}/{word}") for start in (".", folder or ".")}:
            if not path.startswith("../") and os.path.isfile(f"{root}/{path}"):
                yield path


def _with_named(root: str, paths: Iterable[str]) -> set[str]:
    """These files, those that they name, and so on: a Dockerfile may name a script, say."""
    found, waiting = set[str](), list(paths)
    while waiting and len(found) < _MAX_FILES:
        if (path := waiting.pop()) not in found:
            found.add(path)
            is_recipe = re.search(r"(devcontainer.*\.json|\.ya?ml|\.sh|(Docker|Container)file[^/]*)\Z", path)
            text = (is_recipe and nofollow.read(f"{root}/{path}", _MAX_TEXT)) or b""
            waiting += _named_in(text.decode(errors="replace"), root, os.path.dirname(path))
    return found


def _digest(root: str, path: str) -> str:
    with contextlib.suppress(OSError), nofollow.opened(os.path.join(root, path)) as file:
        found = os.fstat(file.fileno())
        if found.st_size > _MAX_READ:
            return f"{found.st_size} {found.st_mtime_ns}"
        return hashlib.sha256(file.read(_MAX_READ)).hexdigest()
    return ""


def _of_container(root: str, source: Source | None) -> set[str]:
    if source is None or source.kind == "image":
        return set()
    if source.kind == "archive":
        return {source.name}
    beside = _files_below(root, ".devcontainer") if source.kind == "devcontainer" else ()
    lock = devcontainer.lock_file(source)
    locks = [lock] if lock and os.path.lexists(f"{root}/{lock}") else []
    return _with_named(root, [source.name, *beside, *locks])


def of_container(root: str, source: Source) -> str:
    each = [(path, _digest(root, path)) for path in sorted(_of_container(root, source))]
    return hashlib.sha256(ascii(each).encode()).hexdigest()


def of_set_up(root: str, commands: Iterable[str], source: Source | None) -> dict[str, str]:
    """A digest by path."""
    manifests = {path for path in _files_below(root, "") if _MANIFESTS.match(os.path.basename(path))}
    named = _with_named(root, _named_in(" ".join(commands), root, ""))
    return {path: _digest(root, path) for path in sorted(manifests | named | _of_container(root, source))}
