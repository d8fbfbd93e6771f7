"""The ports that a project's programs are likely to listen on."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from sbx.config import jsonc
from sbx.project import node
from sbx.project.listing import Listing, at, items

COMPOSE_FILES = [
    f"{stem}{layer}.{ending}"
    for stem in ("compose", "docker-compose")
    for layer in ("", ".override")
    for ending in ("yaml", "yml")
]
_SERVERS = {
    "vite": 5173,
    "next": 3000,
    "nuxt": 3000,
    "astro": 4321,
    "react-scripts": 3000,
    "@angular/cli": 4200,
}
_DEFAULT = re.compile(r"\$\{\w+:?-([^{}$]*)\}")
_NUMBERS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_MAX_FILES, _MAX_ITEMS, _MAX_RANGE, _MAX_ENTRY = 20, 200, 10, 200


def offered(files: Listing, container: str | None) -> list[int]:
    """`container` is the path of its devcontainer.json."""
    found = {
        *_of_servers(files),
        *_of_compose(files),
        *(_of_container(files, container) if container else ()),
    }
    return sorted(port for port in found if 1024 <= port < 65536)


def _of_servers(files: Listing) -> Iterator[int]:
    for folder in files.folders:
        yield from (_SERVERS[name] for name in node.depends_on(files, folder) & _SERVERS.keys())
        if files.first(folder, "manage.py"):
            yield 8000


def _of_compose(files: Listing) -> Iterator[int]:
    names = [name for name in COMPOSE_FILES if files.first("", name)]
    for _ in range(_MAX_FILES):
        if not names:
            return
        name = names.pop(0)
        contents = files.parsed("", name)
        for each in items(at(contents, "include"))[:_MAX_FILES]:
            paths = items(at(each, "path") or each)[:_MAX_FILES]
            names += [os.path.join(os.path.dirname(name), path) for path in paths if isinstance(path, str)]
        services = at(contents, "services")
        for service in list(services.values())[:_MAX_ITEMS] if isinstance(services, dict) else ():
            lists = (at(each, "ports") for each in (service, *items(at(service, "<<"))[:_MAX_ITEMS]))
            for entry in items(next(filter(None, lists), None))[:_MAX_ITEMS]:
                yield from _published(entry)


def _published(entry: Any) -> range:
    """The machine's side of an entry. Only TCP can be published."""
    if isinstance(entry, dict):
        return _numbers(None if entry.get("protocol") == "udp" else entry.get("published"))
    text = _plain(entry)
    return _numbers(None if text.endswith("/udp") else text.rpartition(":")[0].rpartition(":")[2])


def _of_container(files: Listing, name: str) -> Iterator[int]:
    """The container's side, since a published port leads there."""
    config: Any = None
    with contextlib.suppress(ValueError):
        config = jsonc.loads(files.text("", name))
    for entry in (*items(at(config, "forwardPorts")), *items(at(config, "appPort"))):
        yield from _numbers(_plain(entry).rpartition(":")[2].removesuffix("/tcp"))


def _plain(value: Any) -> str:
    """With each variable's default in its place."""
    return _DEFAULT.sub(r"\1", str(value)[:_MAX_ENTRY]) if isinstance(value, str | int) else ""


def _numbers(value: Any) -> range:
    found = _NUMBERS.fullmatch(_plain(value))
    return range(int(found[1]), int(found[2] or found[1]) + 1)[:_MAX_RANGE] if found else range(0)
