"""Generating a first sbx.toml from the files in a project. None of their text is copied into it here."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from sbx.project import devcontainer

_AGENTS = {
    "claude": ("CLAUDE.md", ".claude"),
    "gemini": ("GEMINI.md", ".gemini"),
    "opencode": ("opencode.json", ".opencode"),
    "codex": (".codex", "AGENTS.md"),
    "copilot": (".github/copilot-instructions.md",),
}
# For each language, the first file that is present decides: (file, Debian packages, commands).
_TOOLCHAINS: list[list[tuple[str, list[str], list[str]]]] = [
    [
        ("pnpm-lock.yaml", [], ["npm install -g pnpm", "pnpm install --frozen-lockfile"]),
        ("yarn.lock", [], ["npm install -g yarn", "yarn install"]),
        ("package-lock.json", [], ["npm ci"]),
        ("package.json", [], ["npm install"]),
    ],
    [
        ("uv.lock", [], ["uv sync"]),
        ("poetry.lock", [], ["pip install poetry", "poetry install"]),
        ("requirements.txt", [], ["pip install -r requirements.txt"]),
        ("pyproject.toml", [], ["pip install -e ."]),
    ],
    [("go.mod", ["golang-go"], ["go env -w GOTOOLCHAIN=auto", "go mod download"])],
    [("Cargo.toml", ["cargo"], ["cargo fetch"])],
    [("Gemfile", ["ruby-dev", "ruby-bundler"], [])],
    [
        ("pom.xml", ["default-jdk-headless", "maven"], []),
        ("build.gradle", ["default-jdk-headless"], []),
        ("build.gradle.kts", ["default-jdk-headless"], []),
    ],
    [("composer.json", ["composer"], [])],
    [("CMakeLists.txt", ["cmake"], [])],
]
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
# These replace a folder in the project, which is the host's own if dependency folders are shared.
_REPLACES = {"package.json": "node_modules", "uv.lock": ".venv", "poetry.lock": ".venv"}
_SERVERS = {
    "vite": 5173,
    "next": 3000,
    "nuxt": 3000,
    "astro": 4321,
    "react-scripts": 3000,
    "@angular/cli": 4200,
}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_COMPOSE_PORT = re.compile(r"""^\s*-\s*["']?(?:[0-9.]+:)?([0-9]{4,5}):[0-9]+""", re.MULTILINE)
_SENSITIVE = ("*.tfstate", "*.tfvars", "*.sqlite3", "*.kdbx", "secrets", "secrets.*")


def generate(
    root: Path, agent: str | None = None, shares_dependencies: bool = False, include: Sequence[str] = ()
) -> str:
    def has(name: str) -> bool:
        return os.path.lexists(root / name)

    agent = agent or next((name for name, signs in _AGENTS.items() if any(map(has, signs))), None)
    found = [next((each for each in language if has(each[0])), ("", [], [])) for language in _TOOLCHAINS]
    container = next(iter(devcontainer.candidates(root)), None)
    manager, managed = _version_manager(root)
    packages = [name for _, names, _ in found for name in names if name not in managed]
    setup = manager + [command for _, _, commands in found for command in commands]
    if container:  # it has its own toolchains and set-up
        manager, packages, setup = [], [], []
    ports = sorted({*_ports(root), *(devcontainer.forwarded_ports(root, container) if container else ())})
    replaced = [
        folder for sign, folder in _REPLACES.items() if shares_dependencies and has(sign) and has(folder)
    ]
    hide = [pattern for pattern in _SENSITIVE if any(root.glob(pattern))]
    large = any(map(has, (*_COMPOSE_FILES, "Cargo.toml", "pom.xml", "build.gradle", "build.gradle.kts")))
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
            _line(
                "publish", [port for port in ports if 1024 <= port < 65536], [3000], "on the host's loopback"
            ),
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


def _text(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1 << 20)


def _version_manager(root: Path) -> tuple[list[str], set[str]]:
    """The commands that install the versions which the project names, and the packages that this saves."""
    pinned = [
        tool for tool, names in _VERSION_FILES.items() if any((root / each).is_file() for each in names)
    ]
    lists = "\n".join(_text(root / name) for name in _TOOL_LISTS)
    if not (pinned or lists.strip()):
        return [], set()
    commands = ["npm install -g @jdxcode/mise-linux-$(node -p process.arch)"]
    commands += [f"mise settings set idiomatic_version_file_enable_tools {','.join(pinned)}"] * bool(pinned)
    # The project's file can run commands, which is no risk in the guest.
    commands += ["mise settings set trusted_config_paths /", "mise install"]
    named = "\n".join([lists, *(f"{tool} " for tool in pinned)])
    return commands, {
        package
        for package, words in _LISTED_AS.items()
        if re.search(rf"""^\s*["']?({words})["'\s=]""", named, re.M)
    }


def _ports(root: Path) -> set[int]:
    manifest = _text(root / "package.json")
    ports = {port for package, port in _SERVERS.items() if re.search(f'"{package}"\\s*:', manifest)}
    ports |= {8000} if (root / "manage.py").exists() else set()
    ports |= {int(port) for name in _COMPOSE_FILES for port in _COMPOSE_PORT.findall(_text(root / name))}
    return ports
