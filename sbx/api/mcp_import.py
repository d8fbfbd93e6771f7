"""Adding the MCP servers that other tools are set up with."""

import re
from collections.abc import Sequence
from pathlib import Path

from sbx import events
from sbx.api.mcp_servers import check_place, store_server
from sbx.api.secrets import chosen_backend
from sbx.errors import AlreadyExistsError, NotFoundError, SbxError
from sbx.mcp import importing
from sbx.mcp.importing import Found
from sbx.mcp.servers import Folder, ServerConfig, check_definition, is_credential, load_servers
from sbx.secrets import store as secrets
from sbx.secrets.services import Binding
from sbx.state import store

__all__ = ["Found"]


def find(
    sources: Sequence[str] = (),
    only: Sequence[str] = (),
    *,
    replace: bool = False,
    jailed: bool = True,
    folders: Sequence[Folder] = (),
) -> list[Found]:
    """A source is a file or a tool's name. What cannot be added has a `problem` and no `server`."""
    found = _read(sources)
    if missing := set(only) - {each.name for each in found}:
        raise NotFoundError(f'no server "{min(missing)}" was found', "--dry-run shows what there is")
    if not found:
        raise NotFoundError(
            "no MCP servers were found", "name a file that has mcpServers, mcp_servers or servers"
        )
    found = [each for each in found if not only or each.name in only]
    taken = set() if replace else set(load_servers())
    for each in found:
        try:
            if each.server and each.name in taken:
                raise AlreadyExistsError(
                    "there is already a server of that name" + "; pass --replace" * (not replace)
                )
            if each.server:
                each.server.jailed = jailed or not each.server.command
                each.server.folders = list(folders) if each.server.command else []
                check_definition(each.name, each.server)
                check_place(each.server)
                taken.add(each.name)
        except SbxError as error:
            each.server, each.problem = None, "; ".join(filter(None, (error.message, error.hint)))
    return found


def _read(sources: Sequence[str]) -> list[Found]:
    """A project's own files are read only when named, since whoever works in it can write them."""
    project, known, found = store.project_root(), importing.user_files(), []
    for source in sources or known:
        named = source not in known
        for path in [Path(source).expanduser().absolute()] if named else filter(Path.exists, known[source]):
            if not path.exists():
                raise NotFoundError(f"{path} does not exist", f"name a file, or one of {', '.join(known)}")
            try:
                found += importing.read_file(path, project)
            except SbxError as error:
                if sources:
                    raise
                events.warn(error.message)
    for name in () if sources else importing.PROJECT_FILES:
        if (project / name).is_file():
            events.notice(f"This project has settings of its own: sbx mcp import {project / name}")
    return found


def masked_settings(config: ServerConfig) -> dict[str, str]:
    """Its variables or headers, for review. A variable such as NODE_OPTIONS is as good as a command."""
    written = config.env | config.headers
    return {key: "***" if is_credential(key) else config.masked(value) for key, value in written.items()}


def add(found: Sequence[Found], *, replace: bool = False) -> None:
    """Their credentials move to the secret store, bound to no host."""
    for each in found:
        if each.server:
            _move_credentials(each.name, each.server)
            store_server(each.name, each.server, replace)


def _move_credentials(server: str, config: ServerConfig) -> None:
    written = config.headers if config.url else config.env
    for key in [
        key for key, value in written.items() if is_credential(key) and value and value.isprintable()
    ]:
        stem = secret = re.sub(r"[^a-z0-9]+", "-", f"mcp-{server}-{key}".lower())[:56].strip("-")
        number = 1
        while secret in secrets.stored():
            secret = f"{stem}-{(number := number + 1)}"
        binding = Binding(variables=[re.sub(r"\W", "_", key)])
        secrets.put(secrets.Secret(name=secret, binding=binding, backend=chosen_backend()), written.pop(key))
        config.secrets[key] = secret
        events.notice(f'{key} is now the secret "{secret}".')
