"""Finding the files that a project's container and set-up are made from, and their digests.

The files are hostile, and only the guest obeys them.
"""

import contextlib
import fnmatch
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sbx.base.errors import SbxError, UsageError
from sbx.base.text import some
from sbx.sandbox import remotes
from sbx.sandbox.setup import Source
from sbx.tree import nofollow

_USUAL = (".devcontainer/devcontainer.json", ".devcontainer.json")
_IMAGE = re.compile(r"[a-z0-9][a-zA-Z0-9._/:@-]{0,500}")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
# The files that a set-up is likely to read.
_MANIFEST_NAMES = (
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
)
_MANIFESTS = re.compile("|".join(map(fnmatch.translate, _MANIFEST_NAMES)))
_SKIPPED = {".git", "node_modules", ".venv", "venv", ".tox", ".nox", "__pycache__", "target", "vendor"}
_MAX_DEPTH, _MAX_FOLDERS, _MAX_FILES = 4, 20_000, 5000
_MAX_READ, _MAX_TEXT, _MAX_WORDS = 64 << 20, 256 << 10, 20_000
_WORD = re.compile(r"[\w./-]{1,200}")


def candidates(root: Path) -> list[str]:
    """The usual file, or else those in folders of their own."""
    usual = [name for name in _USUAL if (root / name).is_file()]
    others = sorted(str(each.relative_to(root)) for each in root.glob(".devcontainer/*/devcontainer.json"))
    return usual[:1] or list(filter(nofollow.is_utf8, others))


def find(root: Path) -> Source:
    found = candidates(root)
    if not found:
        raise SbxError(f"{root} has no {_USUAL[0]}", "add one, or name an image with --from")
    if found[1:]:
        raise UsageError(f"the project has several devcontainers: {some(found)}", "choose one with --from")
    return Source("devcontainer", found[0])


def source_of(given: str, root: Path) -> Source:
    """What `--from` names. A relative path starts at the top of the project."""
    path = os.path.normpath(root / os.path.expanduser(given))
    is_archive = given.lower().endswith(_ARCHIVES)
    if not os.path.isfile(path):
        if is_archive or given.endswith(".json") or not _IMAGE.fullmatch(given):
            raise UsageError(
                f"{given!r} is neither a file nor the name of an image",
                "give an image like python:3.13, a Dockerfile, a devcontainer.json or a saved image's .tar",
            )
        return Source("image", given)
    inside = nofollow.below(path, str(root))
    if is_archive:
        return Source("archive", path if inside else os.path.realpath(path))
    if not inside:
        raise UsageError(
            f"{path} is outside the project, and the guest builds from its own copy", "move it there"
        )
    return Source("devcontainer" if inside.endswith(".json") else "dockerfile", inside)


def lock_file(source: Source) -> str | None:
    """Where the Dev Containers tool looks for the pins of Features, from the top of the project."""
    if source.kind != "devcontainer":
        return None
    folder, name = os.path.split(source.name)
    dot = "." if name.startswith(".") else ""
    return os.path.join(folder, f"{dot}devcontainer-lock.json")


def lock_files(root: Path) -> list[str]:
    found = (lock_file(Source("devcontainer", name)) for name in candidates(root))
    return [each for each in found if each and os.path.lexists(root / each)]


def has_lock(root: str, lock: str) -> bool:
    """Whether the user's own folder has it, which may be on another machine."""
    client = remotes.origin_of(root)
    return os.path.lexists(f"{root}/{lock}") or bool(client and lock in client.locks)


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
    lock = lock_file(source)
    locks = [lock] if lock and os.path.lexists(f"{root}/{lock}") else []
    return _with_named(root, [source.name, *beside, *locks])


def container_inputs(root: str, source: Source) -> str:
    each = [(path, _digest(root, path)) for path in sorted(_of_container(root, source))]
    return hashlib.sha256(ascii(each).encode()).hexdigest()


def set_up_inputs(
    root: str, commands: Iterable[str], source: Source | None, unseen: Collection[str] = ()
) -> dict[str, str]:
    """A digest by path. `unseen` are the files and folders that the guest does not get."""
    manifests = {path for path in _files_below(root, "") if _MANIFESTS.match(os.path.basename(path))}
    named = _with_named(root, _named_in(" ".join(commands), root, ""))
    seen = {path for path in manifests | named if not nofollow.is_within(path, unseen)}
    return {path: _digest(root, path) for path in sorted(seen | _of_container(root, source))}
