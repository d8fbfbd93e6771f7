"""What a machine that serves clients keeps for them.

Beside its data folder, CLIENT/KEY/NAME is the copy of a project, and CLIENT/KEY.json says where that is from.
It lies outside sbx's own folders because no project may lie inside those.
"""

from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sbx.base import paths
from sbx.base.files import Document

# While a client is served, this stands in for the project of the current folder.
project: ContextVar[Path | None] = ContextVar("project", default=None)


class Origin(Document, kw_only=True):
    # The project's place on the client, and so in its guests.
    path: str = ""
    # The client's settings for new sandboxes, as in config.toml.
    defaults: dict[str, Any] = {}
    # The lock files of its devcontainers. The copy lacks one that git ignores.
    locks: list[str] = []


def top() -> Path:
    return paths.data_dir().parent.resolve() / "sbx-clients"


def client_folder(root: Path | str) -> Path | None:
    """None for a project of this machine's own."""
    folder = Path(root).parent.parent
    return folder if folder.parent.name == "sbx-clients" and folder.parent == top() else None


def path_of(root: Path | str) -> Path:
    return Path(root).parent.with_suffix(".json")


def of(root: Path | str) -> Origin | None:
    return Origin.load_or_new(path_of(root)) if client_folder(root) else None
