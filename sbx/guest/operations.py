"""The table of what the host can ask for.

A handler takes the request's arguments by keyword and returns something that JSON can hold. It runs as root,
outside the frozen workload. Under emulation a new process costs tens of milliseconds, and a new Python half a
second, so handlers that run at every admission do their work in-process.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from sbx.channel import frames, packets
from sbx.channel.mux import Stream

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)

CALLS: dict[str, Handler] = {}
STREAMS: dict[str, Handler] = {}
_tasks: set[asyncio.Task[None]] = set()


def operation(name: str, *, streaming: bool = False) -> Callable[[H], H]:
    """A streaming handler also gets the stream, first, and calls `answer` on it before using it."""

    def register(handler: H) -> H:
        (STREAMS if streaming else CALLS)[name] = handler
        return handler

    return register


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """Start a task, and hold it until it ends: the event loop keeps only a weak reference."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def answer(stream: Stream, value: Any = None) -> None:
    await stream.write(packets.encode(packets.RESULT, frames.dump({"value": value})))
