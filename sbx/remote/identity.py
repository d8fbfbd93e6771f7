"""What this machine and its projects are called on other machines."""

import hmac
import os
import re
from pathlib import Path

from sbx.state import remotes
from sbx.state.remotes import Remotes


def _derived(text: str) -> str:
    if not (seed := remotes.load().seed):
        with Remotes.edit(remotes.path()) as stored:
            seed = stored.seed = stored.seed or os.urandom(32).hex()
    return hmac.digest(seed.encode(), os.fsencode(text), "sha256").hex()[:32]


def client() -> str:
    return _derived("")


def key_of(project: Path | str) -> str:
    return _derived(str(project))


def place_of(project: Path) -> str:
    """Its last part gives sandboxes their names."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", project.name).strip("-")[:50] or "sandbox"
    return f"{client()}/{key_of(project)}/{name}"
