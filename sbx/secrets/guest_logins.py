"""Logins that a guest holds. The host keeps digests of their tokens, so that the proxy accepts no others."""

import hashlib
from collections.abc import Iterable
from typing import ClassVar

from sbx.state.files import SandboxDocument
from sbx.state.sandbox import SandboxRecord

# Per agent. Earlier tokens stay valid here, since a snapshot brings them back.
_KEPT = 1024


class GuestLogins(SandboxDocument):
    NAME: ClassVar[str] = "logins.json"

    # By agent, oldest first. An agent that signed in before sbx kept digests has no entry yet.
    digests: dict[str, list[str]] = {}


def digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def pin(sandbox: SandboxRecord, agent: str, tokens: Iterable[str] = ()) -> list[str]:
    """Returns all of the agent's digests."""
    new = list(dict.fromkeys(digest(each.encode(errors="replace")) for each in tokens if each))
    with GuestLogins.editing(sandbox) as stored:
        earlier = [each for each in stored.digests.get(agent, ()) if each not in new]
        stored.digests[agent] = [*earlier, *new][-_KEPT:]
    return stored.digests[agent]


def forget(sandbox: SandboxRecord, agent: str) -> None:
    with GuestLogins.editing(sandbox) as stored:
        stored.digests[agent] = []


def pass_on(parent: SandboxRecord, child: SandboxRecord) -> None:
    if (theirs := GuestLogins.of(parent)).digests:
        theirs.store(child)
