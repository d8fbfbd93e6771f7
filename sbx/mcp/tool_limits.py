"""What another client's settings keep it from using: whole servers, or some of their tools."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sbx.mcp.servers import ServerConfig
from sbx.text import some

# The keys of a server's entry, in Codex, Gemini and others.
ONLY = ("enabled_tools", "includeTools", "allowedTools")
HIDDEN = ("disabled_tools", "excludeTools", "disabledTools")


class ToolLimits:
    def __init__(self, documents: Sequence[Any], project: Path) -> None:
        self._documents, self._project = documents, str(project)

    def _lists(self, *keys: str) -> Iterator[list[str]]:
        for found in self._documents:
            for key in keys:
                found = found.get(key) if isinstance(found, dict) else None
            if found is not None:
                yield _names(found, keys[-1])

    def _all(self, *keys: str) -> list[str]:
        return [name for names in self._lists(*keys) for name in names]

    def apply(self, label: str, entry: dict[str, Any], server: ServerConfig) -> list[str]:
        """Returns notes for the user. Raises ValueError if the server is off, or a limit is unreadable."""
        off = [*self._all("mcp", "excluded"), *self._all("disabledMcpjsonServers")]
        for key in ("disabledMcpServers", "disabledMcpjsonServers"):
            off += self._all("projects", self._project, key)
        denied, prefix = self._all("permissions", "deny"), f"mcp__{label}__"
        if (
            label in off
            or f"mcp__{label}" in denied
            or any(label not in each for each in self._lists("mcp", "allowed"))
        ):
            raise ValueError("it is disabled in that file")
        # Copilot's `tools` is a list. Codex has a table of that name, for something else.
        keys = (*ONLY, *["tools"] * isinstance(entry.get("tools"), list))
        if lists := [_names(entry[key], key) for key in keys if entry.get(key) not in (None, ["*"])]:
            # Gemini allows "name(arguments)".
            server.only_tools = [
                name.partition("(")[0] for name in lists[0] if all(name in each for each in lists)
            ]
        server.hidden_tools = [name for key in HIDDEN for name in _names(entry.get(key) or [], key)]
        server.hidden_tools += [rule.removeprefix(prefix) for rule in denied if rule.startswith(prefix)]
        notes = (
            [] if server.only_tools is None else [f"offers only: {some(server.only_tools, 20) or 'no tool'}"]
        )
        notes += [f"never offers: {some(server.hidden_tools, 20)}"] * bool(server.hidden_tools)
        if asking := [
            rule.removeprefix(prefix) for rule in self._all("permissions", "ask") if rule.startswith(prefix)
        ]:
            notes.append(
                f"not carried over: asking before {some(asking, 20)}; `sbx mcp grant --ask-tool` does that"
            )
        return notes


def _names(value: Any, key: str) -> list[str]:
    try:
        return msgspec.convert([value] if isinstance(value, str) else value, list[str])
    except msgspec.ValidationError:
        raise ValueError(f"{key} is not a list of names") from None
