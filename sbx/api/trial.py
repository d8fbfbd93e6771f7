"""`Trial`: the attempts at one task, as an object of the Python API."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from sbx import api

if TYPE_CHECKING:
    from sbx.api.attempts import ActionInfo, Attempt, Review, TrialInfo


class Trial:
    """Attempts are numbered from 1. They go on after this program ends, until `discard`."""

    def __init__(self, call: Callable[[], AbstractContextManager[None]], id: str) -> None:
        self._call, self.id = call, id

    def __repr__(self) -> str:
        return f"<Trial {self.id}>"

    def info(self) -> "TrialInfo":
        with self._call():
            return api.attempts.info(self.id)

    def wait(self) -> "list[Attempt]":
        with self._call():
            for now in api.attempts.watch(self.id):
                attempts = now.attempts
        return attempts

    def check(self, command: str, *, network: bool = False) -> "list[Attempt]":
        """Judge the same results by another command."""
        with self._call():
            api.attempts.check_again(self.id, command, network=network)
        return self.wait()

    def review(self, number: int) -> "Review":
        with self._call():
            return api.attempts.review(self.id, number)

    def diff(self, number: int, other: int | None = None) -> bytes:
        with self._call():
            return b"".join(api.attempts.patch(self.id, number, other))

    def accept(self, number: int, *, branch: str | None = None, force: bool = False) -> str:
        """Returns the branch that has its commit."""
        with self._call():
            return api.attempts.accept(self.id, number, branch=branch, force=force)

    def send(self, digests: Sequence[str]) -> "list[ActionInfo]":
        """Send those of the accepted attempt's actions, each at most once."""
        with self._call():
            return api.attempts.send(self.id, digests)

    def discard(self) -> None:
        with self._call():
            api.attempts.discard(self.id)
