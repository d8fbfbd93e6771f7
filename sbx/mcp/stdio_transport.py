"""The transport to an MCP server that runs as a process on the host."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from sbx.mcp.launch import Launch
from sbx.mcp.lines import LineReader, LineWriter, PeerError

_CHUNK = 64 * 1024
_MAX_DIAGNOSTICS = 16 * 1024
_EXIT_TIMEOUT = 0.25


class StdioTransport:
    def __init__(self, launch: Launch, limit: int, on_line: Callable[[], None]) -> None:
        self._launch = launch
        self._limit = limit
        self._on_line = on_line
        self._stderr = b""
        self._stray_output = b""
        self._end_reason = "could not be started"

    def end_reason(self) -> str:
        """How the connection ended, completing "the server ..."."""
        return self._end_reason

    def diagnostics(self) -> str:
        junk = (
            f"\nits standard output held text that is not MCP: {self._stray_output.decode(errors='replace')}"
        )
        return self._stderr.decode(errors="replace").strip() + (junk if self._stray_output else "")

    def _inspect(self, line: bytes, is_message: bool) -> None:
        """Skip stray output, as other clients do. A garbled message is fatal: its caller would hang."""
        self._on_line()
        if not is_message and line.strip():
            self._stray_output = line[:_MAX_DIAGNOSTICS]
            if b'"jsonrpc"' in line:
                raise PeerError("garbled a message")

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[LineReader, LineWriter]]:
        network = self._launch.own_network
        async with (
            network.serving() if network else contextlib.nullcontext(),
            self._run(network.handles if network else []) as pipes,
        ):
            yield pipes

    @contextlib.asynccontextmanager
    async def _run(self, namespaces: list[int]) -> AsyncIterator[tuple[LineReader, LineWriter]]:
        launch = self._launch
        far_end, lifeline = os.pipe()
        with open(lifeline, "wb") as held:
            try:
                keeper = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(far_end)),
                    *launch.command,
                    env=launch.env,
                    cwd=launch.folder,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=(far_end, *launch.handles, *namespaces),
                    start_new_session=True,
                )
            finally:
                os.close(far_end)
            stdin, stdout, stderr = keeper.stdin, keeper.stdout, keeper.stderr
            assert stdin and stdout and stderr

            async def write(data: bytes) -> None:
                await stdin.drain()
                stdin.write(data)

            listening = asyncio.create_task(self._listen(stderr))
            reader = LineReader(lambda: stdout.read(_CHUNK), self._limit, self._inspect)
            try:
                yield reader, LineWriter(write)
            finally:
                stdin.close()
                exiting = asyncio.gather(keeper.wait(), listening, _discard(stdout), return_exceptions=True)
                await asyncio.wait([exiting], timeout=0 if reader.fault else _EXIT_TIMEOUT)
                status = keeper.returncode
                exited = "stopped answering" if status is None else f"exited with status {status}"
                self._end_reason = reader.fault or exited
                held.close()
                await asyncio.wait([exiting], timeout=5)
                exiting.cancel()

    async def _listen(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(_CHUNK):
            self._stderr += data
            if len(self._stderr) > _MAX_DIAGNOSTICS:
                # Cut at a line boundary: the scrubber would not recognise the tail of a secret.
                self._stderr = self._stderr[-_MAX_DIAGNOSTICS:].partition(b"\n")[2]
            await asyncio.sleep(0.005)  # an endless log slows its writer, not the supervisor


async def _discard(pipe: asyncio.StreamReader) -> None:
    while await pipe.read(_CHUNK):
        await asyncio.sleep(0)
