"""Where saved set-ups are kept: by project, and then by the digest of their inputs."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from sbx.state import files, paths

# Tags like `latest` and version ranges move on, and no digest of the project's files shows that.
_MAX_AGE = 14 * 86400
_MAX_KEPT = 2


class Products(files.Document):
    """The files that a set-up wrote in a project that is synced or mounted."""

    NAME: ClassVar[str] = "products.json"

    paths: list[str] = []


def has_products(folder: Path, project: str) -> bool:
    """After a `git clean`, say, only a new set-up brings them back."""
    return all(
        os.path.lexists(f"{project}/{each}") for each in Products.load_or_new(folder / Products.NAME).paths
    )


def top() -> Path:
    return paths.cache_dir() / "set-ups"


def name_of(project: str) -> str:
    return hashlib.sha256(os.fsencode(project)).hexdigest()[:32]


def is_fresh(folder: Path) -> bool:
    try:
        return time.time() - folder.stat().st_mtime < _MAX_AGE
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """A temporary folder to fill. It replaces `folder`, and the project's oldest ones go."""
    with files.locked(paths.private(folder.parent) / ".lock"):
        with files.staging_folder(folder) as draft:
            yield draft
            shutil.rmtree(folder, ignore_errors=True)
        kept = sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime)
        for old in (*kept[:-_MAX_KEPT], *folder.parent.glob(".*.draft")):
            shutil.rmtree(old, ignore_errors=True)


def stale() -> list[Path]:
    return [folder for folder in top().glob("*/[!.]*") if not is_fresh(folder)]
