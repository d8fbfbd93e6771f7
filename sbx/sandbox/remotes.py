"""Which machine commands act on, and what this one remembers of the others and of its clients.

Beside a serving machine's data folder, CLIENT/KEY/NAME is the copy of a project, and CLIENT/KEY.json says
where that is from. It lies outside sbx's own folders because no project may lie inside those.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sbx.base import paths
from sbx.base.errors import UsageError
from sbx.base.files import Document

LOCAL = "local"
SSH = (
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?P<host>\w[\w.-]*|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
    r"(?P<program>/[\w.~/+-]+)?"
)
CLUSTER = r"k8s://(?P<context>\S+)/(?P<namespace>[a-z0-9][a-z0-9-]*)"

_chosen: ContextVar[str | None] = ContextVar("host", default=None)


class Remotes(Document, kw_only=True):
    # This machine's name on the others, and its projects' names there, are derived from it.
    seed: str = ""
    # Addresses by name, and the name of the one in use.
    contexts: dict[str, str] = {}
    current: str | None = None
    # By address, the secrets that the user has let it hold.
    secrets: dict[str, list[str]] = {}
    # By address, the projects that were sent there. No other can ask for one later.
    projects: dict[str, list[str]] = {}


def path() -> Path:
    return paths.data_dir() / "remotes.json"


def load() -> Remotes:
    return Remotes.load_or_new(path())


def checked_address(text: str) -> str:
    scheme, _, rest = text.strip().rstrip("/").partition("://")
    address = f"{scheme.lower()}://{rest}"
    if not (re.fullmatch(SSH, address, re.ASCII) or re.fullmatch(CLUSTER, address)):
        raise UsageError(
            f"{text!r} is neither a host's address nor a context",
            "write ssh://[USER@]HOST[:PORT] or k8s://CONTEXT/NAMESPACE; `sbx context ls` lists the contexts",
        )
    return address


def address_of(host: str) -> str | None:
    """`host` is an address or a context. None is this machine."""
    return None if host.strip() == LOCAL else load().contexts.get(host.strip()) or checked_address(host)


def current() -> str | None:
    host = _chosen.get() or os.environ.get("SBX_HOST", "").strip() or load().current
    return address_of(host) if host else None


@contextlib.contextmanager
def using(host: str | None) -> Iterator[None]:
    """For this thread or task. None changes nothing."""
    token = _chosen.set(host or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)


# While a client is served, this stands in for the project of the current folder.
client_project: ContextVar[Path | None] = ContextVar("project", default=None)


class Origin(Document, kw_only=True):
    # The project's place on the client, and so in its guests.
    path: str = ""
    # The main checkout there, if it is a linked worktree.
    checkout: str | None = None
    # The client's settings for new sandboxes, as in config.toml.
    defaults: dict[str, Any] = {}
    # The lock files of its devcontainers. The copy lacks one that git ignores.
    locks: list[str] = []


def clients_dir() -> Path:
    return paths.data_dir().parent.resolve() / "sbx-clients"


def client_folder(root: Path | str) -> Path | None:
    """None for a project of this machine's own."""
    folder = Path(root).parent.parent
    return folder if folder.parent.name == "sbx-clients" and folder.parent == clients_dir() else None


def origin_path(root: Path | str) -> Path:
    return Path(root).parent.with_suffix(".json")


def origin_of(root: Path | str) -> Origin | None:
    return Origin.load_or_new(origin_path(root)) if client_folder(root) else None
