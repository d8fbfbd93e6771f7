"""Real TCP connections in a network namespace of the test's own, where loopback can be taken away."""

import subprocess
import sys

from tests.support.cli import REPOSITORY

SLEEP = """
import asyncio, fcntl, os, socket, struct, sys, tempfile
from pathlib import Path
from sbx.supervisor import monitor
from sbx.verify.run import isolate

async def main():
    server = await asyncio.start_server(lambda reader, writer: peers.append(writer), "127.0.0.1", 0)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    if sys.argv[1] == "lost":
        with socket.socket() as handle:
            fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0))
    if sys.argv[2] == "sending":
        writer.write(b"request")
    handles = len(os.listdir("/proc/self/fd"))
    await monitor.end_dead_connections(within=2)
    assert len(os.listdir("/proc/self/fd")) <= handles
    peers[0].write(b"answer\\n")
    try:
        print((await reader.readline()).decode(), end="")
    except OSError:
        print("ended")

peers = []
with tempfile.TemporaryDirectory() as scratch:
    isolate(Path(scratch))
    asyncio.run(main())
"""


def test_after_a_sleep_dead_connections_end_and_living_ones_go_on():
    cases = [("lost", "waiting"), ("lost", "sending"), ("kept", "waiting")]
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", SLEEP, *case], cwd=REPOSITORY, stdout=subprocess.PIPE, text=True
        )
        for case in cases
    ]
    try:
        assert [run.communicate(timeout=90)[0] for run in runs] == ["ended\n", "ended\n", "answer\n"]
    finally:
        for run in runs:
            run.kill()
