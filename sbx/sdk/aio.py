"""The Python API for asyncio. Each call gets a thread of its own, so a long command holds up no other."""

import asyncio
import contextvars
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from sbx.base import events
from sbx.sdk.client import (
    OUTPUT_LIMIT,
    Client,
    ExecOptions,
    ExecResult,
    Files,
    Output,
    RunningCommand,
    Sandbox,
    Task,
)

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")


async def _in_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """A thread cannot be cancelled. If the task is, the work goes on, and `undo` gets its result."""
    abandoned: Future[bool] = Future()
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            outcome.set_exception(error)
            return
        outcome.set_result(result)
        if undo and abandoned.result():
            undo(result)

    # No daemon, so that Python waits for a removal before it exits.
    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="sbx").start()
    taken = False
    try:
        result = await asyncio.wrap_future(outcome)
        taken = True
        return result
    finally:
        abandoned.set_result(not taken)


class _Wrapper(Generic[S]):
    def __init__(self, sync: S) -> None:
        self.sync = sync


def _async_factory(
    method: Callable[Concatenate[S, P], T], wrap: Callable[[T], R], undo: Callable[[T], object] | None = None
) -> Callable[Concatenate[_Wrapper[S], P], Coroutine[Any, Any, R]]:
    """`method` as a coroutine with the same parameters. `undo` gets the result of a cancelled call."""

    async def call(self: _Wrapper[S], /, *args: P.args, **options: P.kwargs) -> R:
        return wrap(await _in_thread(lambda: method(self.sync, *args, **options), undo))

    functools.update_wrapper(call, method)
    return call


def _async(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[_Wrapper[S], P], Coroutine[Any, Any, T]]:
    return _async_factory(method, lambda result: result)


def _discard(*sandboxes: Sandbox) -> None:
    for sandbox in sandboxes:
        sandbox.remove(force=True, purge=True)
        sandbox.close()


def _wrap_forks(forks: list[Sandbox]) -> "list[AsyncSandbox]":
    return list(map(AsyncSandbox, forks))


class AsyncRunningCommand(_Wrapper[RunningCommand]):
    wait = _async(RunningCommand.wait)
    read = _async(RunningCommand.read)
    send_signal = _async(RunningCommand.send_signal)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.sync.close()  # at once, also in a task that is being cancelled

    async def __aiter__(self) -> AsyncIterator[Output]:
        while piece := await self.read():
            yield piece


class AsyncFiles(_Wrapper[Files]):
    read = _async(Files.read)
    write = _async(Files.write)
    upload = _async(Files.upload)
    download = _async(Files.download)


class AsyncSandbox(_Wrapper[Sandbox]):
    """Cancelling `fork` removes the copies, and cancelling `exec` or `stream` kills the command."""

    stream = _async_factory(Sandbox.stream, AsyncRunningCommand, RunningCommand.close)
    fork = _async_factory(Sandbox.fork, _wrap_forks, lambda forks: _discard(*forks))
    close = _async(Sandbox.close)
    keep = _async(Sandbox.keep)
    info = _async(Sandbox.info)
    snapshot = _async(Sandbox.snapshot)
    snapshots = _async(Sandbox.snapshots)
    restore = _async(Sandbox.restore)
    start = _async(Sandbox.start)
    suspend = _async(Sandbox.suspend)
    stop = _async(Sandbox.stop)
    upgrade = _async(Sandbox.upgrade)
    remove = _async(Sandbox.remove)
    allow = _async(Sandbox.allow)
    deny = _async(Sandbox.deny)
    publish = _async(Sandbox.publish)
    diff = _async(Sandbox.diff)
    pull = _async(Sandbox.pull)

    def __init__(self, sync: Sandbox) -> None:
        super().__init__(sync)
        self.id, self.name, self.files = sync.id, sync.name, AsyncFiles(sync.files)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def exec(
        self, argv: Sequence[str], *, limit: int = OUTPUT_LIMIT, **options: Unpack[ExecOptions]
    ) -> ExecResult:
        async with await self.stream(argv, **options) as command:
            return await command.wait(limit)


class AsyncTask(_Wrapper[Task]):
    info = _async(Task.info)
    wait = _async(Task.wait)
    prompt = _async(Task.prompt)
    diff = _async(Task.diff)
    land = _async(Task.land)
    sandbox = _async_factory(Task.sandbox, AsyncSandbox)
    remove = _async(Task.remove)

    def __init__(self, sync: Task) -> None:
        super().__init__(sync)
        self.name = sync.name


class AsyncClient(_Wrapper[Client]):
    """`on_event` is called from other threads. Cancelling `create` removes the sandbox, once it is made."""

    create = _async_factory(Client.create, AsyncSandbox, _discard)
    get = _async_factory(Client.get, AsyncSandbox)
    new_task = _async_factory(Client.new_task, AsyncTask)
    task = _async_factory(Client.task, AsyncTask)
    tasks = _async(Client.tasks)
    list = _async(Client.list)
    doctor = _async(Client.doctor)

    def __init__(self, on_event: events.Handler | None = None, *, host: str | None = None) -> None:
        super().__init__(Client(on_event, host=host))
