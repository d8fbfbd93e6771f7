"""Which machine commands act on, and what this one remembers of the others."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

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
