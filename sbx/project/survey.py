"""Generating a first sbx.toml from the files in a project.

Of their text, only versions, ports and the quoted names of folders are copied into it here.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import tomli_w

from sbx import events
from sbx.project import devcontainer, node, ports, python
from sbx.project.listing import Listing, above, run_in
from sbx.text import some

_AGENTS = {
    "claude": ("CLAUDE.md", ".claude"),
    "gemini": ("GEMINI.md", ".gemini"),
    "opencode": ("opencode.json", ".opencode"),
    "codex": (".codex", "AGENTS.md"),
    "copilot": (".github/copilot-instructions.md",),
}
# Besides Node and Python: the files that show a language, and its Debian packages.
_TOOLCHAINS = [
    (["go.mod"], ["golang-go"]),
    (["Cargo.toml"], ["cargo"]),
    (["Gemfile"], ["ruby-dev", "ruby-bundler"]),
    (["pom.xml"], ["default-jdk-headless", "maven"]),
    (["build.gradle", "build.gradle.kts"], ["default-jdk-headless"]),
    (["composer.json"], ["composer"]),
    (["CMakeLists.txt"], ["cmake"]),
]
# For each language.
_MAX_FOLDERS = 12
# The files that name a version of one tool, and those in which mise finds any tool's.
_VERSION_FILES = {
    "node": (".nvmrc", ".node-version"),
    "python": (".python-version",),
    "rust": ("rust-toolchain.toml",),
    "go": (".go-version",),
}
_TOOL_LISTS = (".tool-versions", "mise.toml", ".mise.toml", ".config/mise.toml")
# By the Debian package that they take the place of, the names that those lists have for a tool.
_LISTED_AS = {"golang-go": "go|golang", "cargo": "rust"}
_SENSITIVE = ("*.tfstate", "*.tfvars", "*.sqlite3", "*.kdbx", "secrets", "secrets.*")


def generate(
    root: Path,
    ignored: Callable[[list[str]], Iterable[str]],
    agent: str | None = None,
    shares_dependencies: bool = False,
    include: Sequence[str] = (),
) -> str:
    """`ignored` picks, of some paths in the project, those that a guest would lack."""

    def has(name: str) -> bool:
        return os.path.lexists(root / name)

    files = Listing(root, ignored)
    agent = agent or next((name for name, signs in _AGENTS.items() if any(map(has, signs))), None)
    container = next(iter(devcontainer.candidates(root)), None)
    # A container has its own toolchains and set-up.
    manager, managed = ([], set[str]()) if container else _version_manager(files)
    packages, setup, filled = ([], [], []) if container else _dependencies(files)
    packages, setup = [name for name in packages if name not in managed], manager + setup
    # Those folders are the host's own if dependency folders are shared.
    replaced = [folder for folder in filled if shares_dependencies and has(folder)]
    hide = [pattern for pattern in _SENSITIVE if any(root.glob(pattern))]
    large = any(map(has, (*ports.COMPOSE_FILES, "Cargo.toml", "pom.xml", "build.gradle", "build.gradle.kts")))
    setup_note = f"in mount mode this would replace your {replaced[0]}" if replaced else "once, in the guest"
    sections = [
        [
            _line("agent", agent, "claude", "what `sbx run` starts"),
            _line("workspace", "sync", "sync", '"clone" keeps the agent off your files until `sbx pull`'),
            _line("devcontainer", len(devcontainer.candidates(root)) == 1, True, "run programs in it")
            if container
            else "",
            _line("cpus", None, 2),
            _line("memory", "8G" if large else None, "4G"),
            _line("disk", None, "40G"),
        ],
        [
            _line("allow", None, ["api.example.com"], "besides package registries and the agent's model"),
            _line("preset", ["packages", "toolchains"], None) if manager else "",
            _line("secret", None, ["github"], "names from `sbx secret ls`; never a value"),
            _line("mcp", None, ["files"], "names from `sbx mcp ls`"),
            _line("publish", ports.offered(files, container), [3000], "on the host's loopback"),
            _line("hide", hide, ["*.sqlite3"], "besides untracked .env and key files"),
            _line("include", list(include), ["fixtures/"], "synced even if git ignores it"),
            _line("guest_only", None, ["build"], "besides node_modules, .venv and target"),
        ],
        [
            _line("packages", packages, ["postgresql-client"], "from Debian"),
            _line("setup", None if replaced else setup, setup or ["make deps"], setup_note),
            _line("start", None, ["docker compose up -d"], "at each boot"),
        ],
    ]
    heading = "# This project's sandbox. Keys are spelled as the flags of `sbx run` are.\n"
    heading += "# The file takes effect after `sbx trust`, and again after each change.\n"
    return "\n".join([heading, *("".join(lines) for lines in sections)])


def _line(key: str, value: object, example: object, note: str = "") -> str:
    """The setting, or else a commented-out example. That must fit on one line, and tomli-w breaks lists."""
    text = tomli_w.dumps({key: value}) if value else f"# {key} = {json.dumps(example)}\n"
    first, _, rest = text.partition("\n")
    return f"{first:<35}  # {note}\n{rest}" if note else text


def _dependencies(files: Listing) -> tuple[list[str], list[str], list[str]]:
    """Debian's packages, the commands, and the folders in the project that those fill."""
    for_node, for_python = _few(node.folders(files)), _few(python.folders(files))
    setup = node.commands(files, for_node) + python.commands(files, for_python)
    if modules := _few(_outermost(files, "go.mod")):
        setup += ["go env -w GOTOOLCHAIN=auto", *(run_in(each, "go mod download") for each in modules)]
    # Without a lock file, Cargo would write one.
    setup += [run_in(each, "cargo fetch --locked") for each in _few(_outermost(files, "Cargo.lock"))]
    packages = [name for signs, names in _TOOLCHAINS if _outermost(files, *signs) for name in names]
    packages += python.packages(files, for_python)
    filled = [os.path.join(each, "node_modules") for each in for_node]
    filled += [os.path.join(each, ".venv") for each in for_python]
    return list(dict.fromkeys(packages)), setup, filled


def _outermost(files: Listing, *names: str) -> list[str]:
    found = {folder: None for folder in files.folders if files.first(folder, *names)}
    return [folder for folder in found if not any(each in found for each in above(folder))]


def _few(folders: list[str]) -> list[str]:
    if rest := folders[_MAX_FOLDERS:]:
        events.warn(f"`setup` installs nothing in {some(rest)}; add the commands that you need")
    return folders[:_MAX_FOLDERS]


def _version_manager(files: Listing) -> tuple[list[str], set[str]]:
    """The commands that install the versions which the project names, and the packages that this saves."""
    pinned = [tool for tool, names in _VERSION_FILES.items() if files.first("", *names)]
    lists = "\n".join(files.text("", name) for name in _TOOL_LISTS)
    named = "\n".join([lists, *(f"{tool} " for tool in pinned)])

    def is_named(words: str) -> bool:
        return bool(re.search(rf"""^[ \t]*["']?({words})["'\s=]""", named, re.M))

    newer = None if is_named("node|nodejs") else node.newer_node(files, node.folders(files)[:_MAX_FOLDERS])
    if not (named.strip() or newer):
        return [], set()
    commands = ["npm install -g @jdxcode/mise-linux-$(node -p process.arch)"]
    commands += [f"mise settings set idiomatic_version_file_enable_tools {','.join(pinned)}"] * bool(pinned)
    # The project's file can run commands, which is no risk in the guest.
    commands += ["mise settings set trusted_config_paths /", "mise install"]
    commands += [f"mise use --global node@{newer}"] * bool(newer)
    return commands, {package for package, words in _LISTED_AS.items() if is_named(words)}
