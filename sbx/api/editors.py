"""Running an agent for an editor, over the Agent Client Protocol."""

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from typing import IO

from sbx import events
from sbx.agents import acp
from sbx.api import programs
from sbx.audit.log import note
from sbx.control.routing import on_stub
from sbx.errors import SbxError
from sbx.provision.steps.agents import launch_for_editor
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some

_MAX_UNREAD, _MAX_RECORDED = 10_000, 100
# Seconds that an agent has to end once its editor has left.
_GRACE = 10


class _Relay:
    def __init__(self, sandbox: SandboxRecord, sink: IO[bytes]) -> None:
        self._sandbox, self._sink = sandbox, sink
        self._filter = acp.Filter(
            sandbox.project, sandbox.guest_root, [(each.host, each.guest) for each in sandbox.mounts]
        )
        # None ends the agent's input. A queue, since the thread that refuses a request also feeds the guest.
        self._for_agent: queue.Queue[bytes | None] = queue.Queue()
        self._writing = threading.Lock()
        self._unfinished = bytearray()
        self._refused: set[str] = set()
        self.failure: SbxError | None = None

    def _send(self, passed: acp.Passed) -> None:
        if self._for_agent.qsize() > _MAX_UNREAD:
            raise SbxError("the agent does not read its input", "start it again")
        if passed.to_agent:
            self._for_agent.put(passed.to_agent)
        if passed.to_editor:
            with self._writing:
                self._sink.write(passed.to_editor)
                self._sink.flush()
        if passed.servers:
            left_out = one_line(some(passed.servers))
            events.warn(
                f"the editor's MCP servers stay outside: {left_out}. `sbx mcp grant` gives it a server"
            )
        if passed.refused and passed.refused not in self._refused and len(self._refused) < _MAX_RECORDED:
            self._refused.add(passed.refused)
            note(self._sandbox, "editor", decision="deny", method=passed.refused)
            events.warn(f"the agent asked the editor for {one_line(passed.refused)}, which sbx refuses")

    def read_editor(self, source: int, on_end: Callable[[], None]) -> None:
        unfinished = bytearray()
        try:
            while data := os.read(source, 1 << 16):
                for line in acp.whole_lines(unfinished, data, "editor"):
                    self._send(self._filter.from_editor(line))
        except SbxError as error:
            self.failure = error
        finally:
            self.end_input()
            on_end()

    def end_input(self) -> None:
        self._for_agent.put(None)

    def feed_agent(self, pipe: int) -> None:
        with contextlib.suppress(BrokenPipeError), open(pipe, "wb") as file:
            while line := self._for_agent.get():
                file.write(line)
                file.flush()

    def from_agent(self, data: bytes) -> None:
        for line in acp.whole_lines(self._unfinished, data, "agent"):
            self._send(self._filter.from_agent(line))


@on_stub
def serve(name: str, agent: str, source: IO[bytes], sink: IO[bytes]) -> int:
    """Speak the protocol on these streams until either side ends. Returns the agent's exit status.

    The sandbox must be prepared for it: `lifecycle.ensure(..., for_editor=True)`.
    """
    sandbox = store.require(name)
    argv, env = launch_for_editor(sandbox, agent)
    relay, (reading, writing) = _Relay(sandbox, sink), os.pipe()
    command = programs.Command(argv, env=env, label=f"{agent}-acp", is_run=True)
    with open(reading, "rb", buffering=0) as pipe, programs.start(sandbox.id, command) as session:
        ending = threading.Timer(_GRACE, session.signal, [9])
        ending.daemon = True
        for work in (
            lambda: relay.read_editor(source.fileno(), ending.start),
            lambda: relay.feed_agent(writing),
        ):
            threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        try:
            for kind, data in session.output(programs.Input.of(pipe)):
                if kind != programs.STDERR:
                    relay.from_agent(data)
                    continue
                for line in data.decode(errors="replace").splitlines():
                    events.notice(f"  | {one_line(line, 2000)}")
        finally:
            ending.cancel()
            relay.end_input()
    if relay.failure:
        raise relay.failure
    assert session.exit
    return session.exit.status
