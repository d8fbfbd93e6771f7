"""Reading the MCP settings of Claude, Codex, Gemini, Cursor and VS Code.

A file inside a project may have been written by a guest, so nothing here runs or stores anything.
"""

import io
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from dotenv.parser import parse_stream

from sbx.base import events
from sbx.base.errors import NotFoundError, SbxError
from sbx.base.text import some
from sbx.config import formats
from sbx.mcp.reach import anchored, is_plugin
from sbx.mcp.servers import ServerConfig, check_definition, is_credential

# The keys of a server's entry, in Codex, Gemini and others.
ONLY = ("enabled_tools", "includeTools", "allowedTools")
HIDDEN = ("disabled_tools", "excludeTools", "disabledTools")


class ToolLimits:
    """What another client's settings keep it from using: whole servers, or some of their tools."""

    def __init__(self, documents: Sequence[Any], project: Path) -> None:
        self._documents, self._project = documents, str(project)

    def _lists(self, *keys: str) -> Iterator[list[str]]:
        for document in self._documents:
            if (found := formats.at(document, *keys)) is not None:
                yield _names(found, keys[-1])

    def _all(self, *keys: str) -> list[str]:
        return [name for names in self._lists(*keys) for name in names]

    def apply(self, label: str, entry: dict[str, Any], server: ServerConfig) -> list[str]:
        """Returns notes for the user. Raises ValueError if the server is off, or a limit is unreadable."""
        off = [*self._all("mcp", "excluded"), *self._all("disabledMcpjsonServers")]
        for key in ("disabledMcpServers", "disabledMcpjsonServers"):
            off += self._all("projects", self._project, key)
        denied, prefix = self._all("permissions", "deny"), f"mcp__{label}__"
        is_allowed = all(label in each for each in self._lists("mcp", "allowed"))
        if label in off or f"mcp__{label}" in denied or not is_allowed:
            raise ValueError("it is disabled in that file")
        # Copilot's `tools` is a list. Codex has a table of that name, for something else.
        keys = (*ONLY, "tools") if isinstance(entry.get("tools"), list) else ONLY
        if lists := [_names(entry[key], key) for key in keys if entry.get(key) not in (None, ["*"])]:
            in_all = [name for name in lists[0] if all(name in each for each in lists)]
            # Gemini allows "name(arguments)".
            server.only_tools = [name.partition("(")[0] for name in in_all]
        server.hidden_tools = [name for key in HIDDEN for name in _names(entry.get(key) or [], key)]
        server.hidden_tools += [rule.removeprefix(prefix) for rule in denied if rule.startswith(prefix)]
        notes = []
        if server.only_tools is not None:
            notes.append(f"offers only: {some(server.only_tools, 20) or 'no tool'}")
        if server.hidden_tools:
            notes.append(f"never offers: {some(server.hidden_tools, 20)}")
        rules = self._all("permissions", "ask")
        if asking := [rule.removeprefix(prefix) for rule in rules if rule.startswith(prefix)]:
            notes.append(
                f"not carried over: asking before {some(asking, 20)}; `sbx mcp grant --ask-tool` does that"
            )
        return notes


def _names(value: Any, key: str) -> list[str]:
    try:
        return msgspec.convert([value] if isinstance(value, str) else value, list[str])
    except msgspec.ValidationError:
        raise ValueError(f"{key} is not a list of names") from None


_PROJECT_FILES = (
    ".mcp.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".cursor/mcp.json",
    ".vscode/mcp.json",
)

_MAX_FILE = 32 << 20  # ~/.claude.json holds history too
_REFERENCE = re.compile(r"\$\{([^}]*)(?:\}|\Z)|\$([A-Z_][A-Z0-9_]*)")
_Value = str | int | float | bool | None


class _NamedVariable(msgspec.Struct):
    name: str
    source: str = "local"


class _Entry(msgspec.Struct):
    """The keys of all five clients, which do not conflict."""

    command: str | list[str] | None = None
    args: list[_Value] | str | None = None
    env: dict[str, _Value] | None = None
    env_vars: list[str | _NamedVariable] = []
    env_file: str | None = msgspec.field(name="envFile", default=None)
    cwd: str | None = None
    type: str | None = None
    url: str | None = None
    http_url: str | None = msgspec.field(name="httpUrl", default=None)
    server_url: str | None = msgspec.field(name="serverUrl", default=None)
    headers: dict[str, _Value] | None = None
    http_headers: dict[str, _Value] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    enabled: bool = True
    disabled: bool = False


_KNOWN_KEYS = {*(each.encode_name for each in msgspec.structs.fields(_Entry)), *ONLY, *HIDDEN, "description"}


class Found(msgspec.Struct):
    name: str
    source: str
    server: ServerConfig | None = None
    # Why it cannot be imported, if it cannot.
    problem: str | None = None
    # The host's variables and files whose values it takes.
    reads: list[str] = []
    notes: list[str] = []


def _user_files() -> dict[str, list[Path]]:
    home = Path.home()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or home)
    return {
        "claude": [claude / ".claude.json", config / "Claude" / "claude_desktop_config.json"],
        "codex": [Path(os.environ.get("CODEX_HOME") or home / ".codex") / "config.toml"],
        "gemini": [home / ".gemini" / "settings.json"],
        "cursor": [home / ".cursor" / "mcp.json"],
        "vscode": [config / "Code" / "User" / name for name in ("mcp.json", "settings.json")],
    }


def read_sources(sources: Sequence[str], project: Path) -> list[Found]:
    """A project's own files are read only when named, since whoever works in it can write them."""
    known, found = _user_files(), []
    for source in sources or known:
        named = source not in known
        for path in [Path(source).expanduser().absolute()] if named else filter(Path.exists, known[source]):
            if not path.exists():
                raise NotFoundError(f"{path} does not exist", f"name a file, or one of {', '.join(known)}")
            try:
                found += read_file(path, project)
            except SbxError as error:
                if sources:
                    raise
                events.warn(error.message)
    for name in () if sources else _PROJECT_FILES:
        if (project / name).is_file():
            events.notice(f"This project has settings of its own: sbx mcp import {project / name}")
    return found


def read_file(path: Path, project: Path) -> list[Found]:
    document = _parse(path)
    found = _servers_in(document, path, project)
    if path.match(".claude-plugin/plugin.json") and isinstance(document, dict):
        named = document.get("mcpServers")
        names = [".mcp.json", *(named if isinstance(named, list) else [named])]
        files = dict.fromkeys(_plugin_root(path) / each for each in names if isinstance(each, str))
        for file in filter(Path.is_file, files):
            found += _servers_in(_parse(file), file, project)
    return found


def _servers_in(document: Any, path: Path, project: Path) -> list[Found]:
    found = []
    tool_limits = ToolLimits([document, *map(_parse, filter(Path.is_file, _settings_beside(path)))], project)
    for label, table in _tables(document, path, project):
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", label).strip("-_")[:63]
        notes = [f"renamed from {label!r}"] if name and name != label else []
        each = Found(name or label, str(path), notes=notes)
        try:
            each.server = _EntryConverter(each, project).server(msgspec.convert(table, _Entry, strict=False))
            each.notes += tool_limits.apply(label, table, each.server)
            known = _KNOWN_KEYS if isinstance(table.get("tools"), dict) else {*_KNOWN_KEYS, "tools"}
            if lost := [key for key in table if key not in known]:
                each.notes.append(f"not carried over: {some(lost, 20)}")
            if each.server.url and not any(map(is_credential, each.server.headers)):
                each.notes.append(f"no login is carried over; if it needs one: sbx mcp login {each.name}")
            check_definition(each.name, each.server)
        except (SbxError, ValueError) as error:
            each.server, each.problem = None, str(error)
        found.append(each)
    return found


def _settings_beside(path: Path) -> list[Path]:
    """Claude Code keeps what it may not use in other files than its servers."""
    if path.name not in (".claude.json", ".mcp.json"):
        return []
    folders = (path.parent / ".claude", Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude"))
    names = ("settings.json", "settings.local.json")
    return [folder / name for folder in dict.fromkeys(folders) for name in names]


def _text(path: Path, limit: int = _MAX_FILE) -> str:
    if path.exists() and not path.is_file():
        raise SbxError(f"{path} is not a file", "name a settings file")
    data = formats.read(path, limit)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise SbxError(f"{path} is not UTF-8", "save it as UTF-8") from None


def _parse(path: Path) -> Any:
    text = _text(path)
    try:
        if path.suffix.lower() == ".toml" or re.search(r"(?m)^[ \t]*+\[mcp_servers\b", text):
            return formats.parse_toml(text)
        return formats.parse_jsonc(text)
    except ValueError as error:
        raise SbxError(f"{path}: {error}", "correct the file") from None


def _tables(document: Any, path: Path, project: Path) -> Iterator[tuple[str, Any]]:
    places = (
        ("projects", str(project), "mcpServers"),
        ("mcpServers",),
        ("mcp_servers",),
        ("servers",),
        ("mcp", "servers"),
        ("mcp.servers",),
    )
    # A plugin's file may be the table of servers itself.
    is_bare = isinstance(document, dict) and not document.keys() & {place[0] for place in places}
    if is_bare and path.name != "plugin.json" and (path.match("*mcp.json") or is_plugin(_plugin_root(path))):
        for name, each in document.items():
            if isinstance(each, dict) and each.keys() & {"command", "url"}:
                yield name, each
    for place in places:
        if isinstance(table := formats.at(document, *place), dict):
            yield from table.items()


def _plugin_root(path: Path) -> Path:
    """The folder of the Claude Code plugin or Gemini extension that a file belongs to."""
    return next(filter(is_plugin, path.parents[:3]), path.parent)


class _EntryConverter:
    def __init__(self, found: Found, project: Path) -> None:
        self._found = found
        self._is_gemini = ".gemini" in Path(found.source).parts
        self._project = project
        self._known = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), str(project)),
            "workspaceFolderBasename": project.name,
            "userHome": str(Path.home()),
            **dict.fromkeys(("pathSeparator", "/"), "/"),
            **dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "extensionPath"), str(_plugin_root(Path(found.source)))),
        }

    def server(self, entry: _Entry) -> ServerConfig:
        if entry.disabled or not entry.enabled:
            raise ValueError("it is disabled in that file")
        if entry.command:
            return self._local(entry, entry.command)
        if url := entry.http_url or entry.url or entry.server_url:
            return self._remote(entry, self._expand(url))
        raise ValueError("it has neither a command nor a URL")

    def _local(self, entry: _Entry, command: str | list[str]) -> ServerConfig:
        if isinstance(command, str):
            # People write the whole line as the command, and some clients let them.
            whole = entry.args or "${" in command.partition(" ")[0] or shutil.which(command)
            command = [command] if whole else shlex.split(command)
        arguments = shlex.split(entry.args) if isinstance(entry.args, str) else entry.args or []
        words = [self._expand(word) for word in (*command, *arguments)]
        if not words:
            raise ValueError("its command is empty")
        env = self._env_file(entry.env_file) if entry.env_file else {}
        for each in entry.env_vars:
            named = _NamedVariable(each) if isinstance(each, str) else each
            if named.source != "local":
                self._found.notes.append(
                    f"not carried over: {named.name}, which Codex takes from another machine"
                )
            elif named.name in os.environ:
                env[named.name] = self._variable(named.name)
        base = self._project / os.path.expanduser(self._expand(entry.cwd or "."))
        if entry.cwd:
            self._found.notes.append("it will start in an empty folder, not in its cwd")
        return ServerConfig(command=anchored(words, base), env=env | self._expand_all(entry.env or {}))

    def _remote(self, entry: _Entry, url: str) -> ServerConfig:
        if entry.type in ("ws", "websocket"):
            raise ValueError("sbx does not speak MCP over WebSocket")
        headers = self._expand_all((entry.headers or {}) | entry.http_headers)
        headers |= {header: self._variable(name) for header, name in entry.env_http_headers.items()}
        if entry.bearer_token_env_var:
            headers["Authorization"] = f"Bearer {self._variable(entry.bearer_token_env_var)}"
        by_path = entry.type is None and url.partition("?")[0].rstrip("/").endswith("/sse")
        return ServerConfig(url=url, headers=headers, sse=entry.type == "sse" or by_path)

    def _env_file(self, name: str) -> dict[str, str]:
        path = self._project / os.path.expanduser(self._expand(name))
        self._found.reads.append(str(path))
        try:
            formats.check_env_file(text := _text(path, formats.MAX_SIZE))
            bindings = list(parse_stream(io.StringIO(text)))
        except OSError as error:
            raise ValueError(f"its envFile {path}: {error.strerror}") from None
        if bad := next((each for each in bindings if each.error), None):
            # The line itself may hold a secret.
            raise ValueError(f"line {bad.original.line} of its envFile {path} is not NAME=VALUE")
        return {each.key: each.value for each in bindings if each.key and each.value is not None}

    def _expand_all(self, table: Mapping[str, _Value]) -> dict[str, str]:
        return {key: self._expand(value) for key, value in table.items() if value is not None}

    def _expand(self, value: _Value) -> str:
        return _REFERENCE.sub(self._resolve, value) if isinstance(value, str) else json.dumps(value)

    def _resolve(self, match: re.Match[str]) -> str:
        if match[2]:
            # Only Gemini gives meaning to a bare $NAME.
            return self._variable(match[2]) if self._is_gemini else match[0]
        if not match[0].endswith("}"):
            return match[0]
        name, has_default, default = match[1].removeprefix("env:").partition(":-")
        if name in self._known:
            return self._known[name]
        if ":" in name:
            raise ValueError(f"only the editor can fill in {match[0]}; add it with `sbx mcp add --secret`")
        return default if has_default and not os.environ.get(name) else self._variable(name)

    def _variable(self, name: str) -> str:
        if name not in os.environ:
            raise ValueError(f"it needs the variable {name}, which is not set")
        self._found.reads.append(f"${name}")
        return os.environ[name]
