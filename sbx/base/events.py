"""Progress and notices. Code reports them here, and whoever made the call decides what to show."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from sbx.base.errors import SbxError


class Event(NamedTuple):
    """`text` can come from a guest or a repository: pass it through `visible` before a terminal gets it."""

    # A "progress" event replaces the one before it, and one with no text ends the series.
    kind: Literal["notice", "warning", "progress"]
    text: str


Handler = Callable[[Event], None]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


@contextlib.contextmanager
def listening(handler: Handler) -> Iterator[None]:
    """Send the events of this thread or task to `handler`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def emit(event: Event) -> None:
    if handler := _handler.get():
        handler(event)


def notice(text: str) -> None:
    emit(Event("notice", text))


def warn(problem: str | SbxError) -> None:
    if isinstance(problem, SbxError):
        problem = "; ".join(filter(None, (problem.message, problem.hint)))
    emit(Event("warning", problem))
