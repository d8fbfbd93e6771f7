"""Writes that a sandbox was refused, and that the user may have sent later.

An action is named by the digest of all that would be sent. It is marked on the disk before the first byte
leaves, and a marked one is never sent again. The ledger is outside the guest, so no rollback reaches it.
"""

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from sbx.base import files, paths
from sbx.base.errors import NotFoundError, SbxError
from sbx.sandbox.record import SandboxRecord

_MAX_ACTIONS, _MAX_BYTES = 100, 1 << 30


class Action(files.Document, kw_only=True):
    kind: Literal["http", "mcp"]
    # What to send besides the body. It has placeholders, never a secret's value.
    request: dict[str, Any]
    body_digest: str
    size: int
    summary: str
    # For a git push: by ref, the commit that it would be set to.
    refs: dict[str, str] = {}
    proposed: float = 0

    @property
    def digest(self) -> str:
        bound = (self.kind, self.request, self.body_digest, self.summary, self.refs)
        return hashlib.sha256(msgspec.json.encode(bound, order="sorted")).hexdigest()[:32]


class Outcome(files.Document, kw_only=True):
    # "unknown" from just before it is sent until an answer has come.
    state: Literal["unknown", "done", "failed"] = "unknown"
    detail: str = ""


class Ledger:
    def __init__(self, sandbox: SandboxRecord) -> None:
        self._folder = sandbox.folder / "actions"

    def _path(self, digest: str, suffix: str) -> Path:
        return self._folder / f"{digest}.{suffix}"

    def all(self) -> list[Action]:
        found = []
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                found.append(Action.load(path))
        return sorted(found, key=lambda each: each.proposed)

    def propose(self, action: Action, body: IO[bytes]) -> str:
        """Returns its digest. A push takes the place of an earlier one of the same refs."""
        digest = action.digest
        with files.locked(paths.private(self._folder) / "lock"):
            if self._path(digest, "json").exists():
                return digest
            others = self.all()
            if len(others) >= _MAX_ACTIONS or action.size + sum(each.size for each in others) > _MAX_BYTES:
                raise SbxError(f"at most {_MAX_ACTIONS} actions and 1G are kept", "propose fewer")
            with files.staging(self._path(digest, "body")) as draft:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    shutil.copyfileobj(body, file)
                files.sync(draft)
            action.proposed = time.time()
            action.save(self._path(digest, "json"))
            for other in others:
                if action.refs and _place(other) == _place(action) and not self.outcome(other.digest):
                    for suffix in ("json", "body"):
                        self._path(other.digest, suffix).unlink()
        return digest

    def open(self, digest: str) -> tuple[Action, IO[bytes]]:
        """The action and its body, if they still are what the digest names."""
        action = next((each for each in self.all() if each.digest == digest), None)
        if action is None:
            raise NotFoundError(f"there is no action {digest[:12]}", "`sbx try show` lists them")
        body = self._path(digest, "body").open("rb")
        if hashlib.file_digest(body, "sha256").hexdigest() != action.body_digest:
            body.close()
            raise SbxError(f"the stored body of action {digest[:12]} has been altered", "do it by hand")
        body.seek(0)
        return action, body

    def outcome(self, digest: str) -> Outcome | None:
        """None if nothing of it was ever sent."""
        try:
            return Outcome.load(self._path(digest, "outcome"))
        except FileNotFoundError:
            return None

    def begin(self, digest: str) -> None:
        """Call it just before sending. Of many callers, one returns."""
        with files.locked(self._folder / "lock"):
            if self.outcome(digest):
                raise SbxError(
                    f"action {digest[:12]} has been sent already", "`sbx try show` has its outcome"
                )
            Outcome().save(self._path(digest, "outcome"))

    def finish(self, digest: str, succeeded: bool, detail: str) -> None:
        Outcome(state="done" if succeeded else "failed", detail=detail).save(self._path(digest, "outcome"))


def _place(action: Action) -> object:
    return [action.request.get(key) for key in ("host", "port", "target")], set(action.refs)
