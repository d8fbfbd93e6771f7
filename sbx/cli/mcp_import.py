"""The parts of `sbx mcp import`: finding files, showing what they hold, and putting their keys away."""

import re
from pathlib import Path

from sbx.cli import output
from sbx.errors import SbxError
from sbx.mcp import importing
from sbx.mcp.importing import Found
from sbx.mcp.servers import ServerConfig, is_credential
from sbx.secrets import store as secrets
from sbx.secrets.services import Binding
from sbx.state import store
from sbx.text import one_line


def find(sources: list[str], only: list[str]) -> list[Found]:
    """A project's own files are read only when named, since whoever works in it can write them."""
    project, known = store.project_root(), importing.user_files()
    found = []
    for source in sources or known:
        named = source not in known
        for path in [Path(source).expanduser().absolute()] if named else filter(Path.exists, known[source]):
            if not path.exists():
                raise SbxError(f"{path} does not exist", f"name a file, or one of {', '.join(known)}")
            try:
                found += importing.read_file(path, project)
            except SbxError as error:
                if sources:
                    raise
                output.warn(error.message)
    for name in () if sources else importing.PROJECT_FILES:
        if (project / name).is_file():
            output.notice(f"This project has settings of its own: sbx mcp import {project / name}")
    if missing := set(only) - {each.name for each in found}:
        raise SbxError(f'no server "{min(missing)}" was found', "--dry-run shows what there is")
    if not found:
        raise SbxError("no MCP servers were found", "name a file that has mcpServers, mcp_servers or servers")
    return [each for each in found if not only or each.name in only]


def show(found: list[Found], as_json: bool) -> None:
    if as_json:
        output.as_json([_described(each) for each in found])
        return
    for each in found:
        lines = [f"{each.name}: {each.server.target if each.server else f'skipped, {each.problem}'}"]
        lines.append(f"    from {each.source}")
        if each.server:
            # Values too: a variable such as NODE_OPTIONS is as good as a command.
            lines += [f"    with {key}={value}" for key, value in _settings(each.server).items()]
            lines += [f"    takes the value of {what}" for what in dict.fromkeys(each.reads)]
            lines += [f"    {note}" for note in each.notes]
        for line in lines:
            output.result(one_line(line, 100_000))


def _settings(server: ServerConfig) -> dict[str, str]:
    written = server.env | server.headers
    return {key: "***" if is_credential(key) else server.masked(value) for key, value in written.items()}


def _described(found: Found) -> dict[str, object]:
    said: dict[str, object] = {"name": found.name, "source": found.source, "skipped": found.problem}
    if server := found.server:
        said |= {
            "url" if server.url else "command": server.target,
            "reads": found.reads,
            "notes": found.notes,
        }
        said["headers" if server.url else "env"] = _settings(server)
    return said


def move_credentials(name: str, server: ServerConfig) -> None:
    """Into the secret store, bound to no host, so that no copy is left in plain text."""
    from sbx.cli.secret import chosen_backend

    written = server.headers if server.url else server.env
    for key in [
        key for key, value in written.items() if is_credential(key) and value and value.isprintable()
    ]:
        stem = secret = re.sub(r"[^a-z0-9]+", "-", f"mcp-{name}-{key}".lower())[:56].strip("-")
        number = 1
        while secret in secrets.stored():
            secret = f"{stem}-{(number := number + 1)}"
        binding = Binding(variables=[re.sub(r"\W", "_", key)])
        secrets.put(secrets.Secret(name=secret, binding=binding, backend=chosen_backend()), written.pop(key))
        server.secrets[key] = secret
        output.notice(f'{key} is now the secret "{secret}".')
