"""What a subject's service in the supervisor is built on: its hooks, its context and its guest."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.base.process import Completed
from sbx.base.text import one_line
from sbx.channel import frames, packets
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Mux, Stream
from sbx.config.settings import Settings
from sbx.sandbox import wire
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import Exit
from sbx.vm.status import MachineError

log = logging.getLogger(__name__)

S = TypeVar("S", bound="Service")
T = TypeVar("T")

_RESTART = "try again; `sbx stop` and `sbx start` give the guest a fresh boot"
_MAX_OUTPUT = 8 * 1024 * 1024


def checked(payload: bytes, kind: type[T]) -> T:
    return _as(kind, frames.parse(payload))


def _as(kind: type[T], value: Any) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise ProtocolError(str(error)) from None


@contextlib.asynccontextmanager
async def expecting_reply(what: str, timeout: float | None) -> AsyncIterator[None]:
    """Turn a guest that is silent, disconnected or breaking the protocol into an error for the user."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise MachineError(f"the guest did not answer `{what}` within {timeout:g} s", _RESTART) from None
    except (ConnectionError, EOFError):
        raise MachineError(f"the connection to the guest ended during `{what}`", _RESTART) from None
    except ProtocolError as error:
        raise MachineError(
            f"the guest's answer to `{what}` is invalid: {one_line(str(error))}", _RESTART
        ) from None


class Guest:
    """Calls to the guest agent. Its replies are untrusted until they are validated."""

    def __init__(self, mux: Mux) -> None:
        self.mux = mux

    async def open(
        self, op: str, /, *, timeout: float | None = 120, quiet: bool = False, **args: Any
    ) -> tuple[Any, Stream]:
        """Call an operation that goes on using its stream. The caller closes the stream."""
        request = frames.dump(args)
        if len(request) > packets.MAX_LENGTH:
            raise wire.too_large(op)
        async with expecting_reply(op, timeout):
            stream = self.mux.open({"op": op}, quiet)
            try:
                await stream.write(packets.encode(packets.REQUEST, request))
                kind, payload = await packets.read(stream.read_exactly)
                message = frames.parse(payload)
                if kind != packets.RESULT:
                    said = one_line(str(message.get("message")), 500)
                    raise SbxError(f"in the guest: {said}", "check the command's arguments, and try again")
            except BaseException:
                stream.abort()
                raise
        return message.get("value"), stream

    async def call(self, op: str, /, *, timeout: float | None = 120, **args: Any) -> Any:
        value, stream = await self.open(op, timeout=timeout, **args)
        stream.close()
        return value

    async def ask(self, kind: type[T], op: str, /, **args: Any) -> T:
        """Like `call`, with the answer checked against a type."""
        async with expecting_reply(op, None):
            return _as(kind, await self.call(op, **args))

    async def dial(self, port: int, quiet: bool = False) -> Stream:
        """A TCP connection made from inside the guest."""
        return (await self.open("dial", quiet=quiet, host="localhost", port=port))[1]

    async def run(
        self,
        argv: Sequence[str],
        *,
        user: str = "agent",
        cwd: str = "/",
        env: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        **more: Any,
    ) -> Completed:
        """Run a program with no input to its end, and collect its output."""
        _, stream = await self.open("exec", argv=list(argv), user=user, cwd=cwd, env=dict(env or {}), **more)
        output = {packets.STDOUT: bytearray(), packets.STDERR: bytearray()}
        try:
            async with expecting_reply(argv[0], timeout):
                await stream.write(packets.encode(packets.STDIN))
                while True:
                    kind, payload = await packets.read(stream.read_exactly)
                    if kind == packets.EXIT:
                        return Completed(checked(payload, Exit).status, *map(bytes, output.values()))
                    if kind in output:
                        output[kind] += payload
                        del output[kind][:-_MAX_OUTPUT]
        finally:
            stream.close()


class Context:
    """What the services of one supervisor share."""

    guest: Guest  # set before `bind`, and replaced at each admission

    def __init__(self, sandbox: SandboxRecord, settings: Settings, audit: AuditLog) -> None:
        self.sandbox = sandbox
        self.settings = settings
        self.audit = audit
        self.generation = 0
        # Whether this admission follows a boot of the guest's kernel or a template, not a resume.
        self.fresh_boot = False
        self.services: list[Service] = []
        self.notice: Callable[[str], None] = log.info  # reaches the user who is waiting, if any
        self._tasks: set[asyncio.Task[Any]] = set()

    def service(self, kind: type[S]) -> S:
        return next(each for each in self.services if isinstance(each, kind))

    def environment(self) -> dict[str, str]:
        """The variables of a command in the guest."""
        merged = {key: value for each in self.services for key, value in each.environment().items()}
        return _time_zone() | merged | self.sandbox.env

    def emit(self, event: str, **details: Any) -> None:
        for each in self.services:
            each.on_event(event, details)

    async def flush(self, at_rest: bool = False) -> None:
        for each in self.services:
            await each.flush(at_rest)

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int = 0) -> None:
        for each in self.services:
            await each.begin_turn(program, cause, session, prompt)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run in the background until it ends or the generation does."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)


def _time_zone() -> dict[str, str]:
    zone = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if zone.startswith("/"):
        zone = os.path.realpath(zone).partition("/zoneinfo/")[2]
    return {"TZ": zone} if zone else {}


class Service:
    """Every step is optional. An error in `prepare`, `bind` or `opened` stops the VM.

    An admission calls prepare, bind and opened; its generation ends with release. Restoring a snapshot
    repeats these steps in the same process.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    async def prepare(self, adopting: bool) -> None:
        """Check and load, before the VM runs. `adopting`: it already does, left by a dead supervisor."""

    async def bind(self) -> None:
        """Apply the current grants. The workload is frozen and egress closed: only `guest.call` works."""

    async def opened(self) -> None:
        """The workload runs and egress is open: `guest.run` works too."""

    async def reload(self) -> None:
        """Stored rules, grants or settings changed. The command that changed them waits for this."""

    async def release(self) -> None:
        """The generation is over. The VM may still exist. Also called after a failed admission."""

    async def stopped(self) -> None:
        """The VM is gone."""

    def environment(self) -> dict[str, str]:
        return {}

    def claims(self, host: str, port: int) -> bool:
        """Whether `connect` serves this destination. The first service to claim it gets it."""
        return False

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        """Serve a connection from the guest. `host` is untrusted, and has at most 255 characters."""

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        """Handle an event of `Context.emit`, such as "denial", "stopping", "shut-down" or "fatal"."""

    async def flush(self, at_rest: bool = False) -> None:
        """Catch up with the workspace: before a command starts, and before its exit status is sent.

        `at_rest`: the workload is frozen or has ended, and the machine is about to be saved or stopped.
        """

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int) -> None:
        """A program is about to start, or an agent to get a prompt. See `journal.Turn`."""

    def busy(self) -> bool:
        """Whether this keeps an otherwise idle sandbox from suspending."""
        return False
