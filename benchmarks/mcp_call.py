"""One `echo` call to the real server-everything by the TypeScript SDK's client, with every guard on.

In a guest, the call through the gateway stands beside the same call to a server in that guest. Emulation
slows both, so the second part repeats it on the bare host, where nothing hides the gateway's own cost.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.cli import CACHE, REPOSITORY, Sbx
from tests.support.mcp import real

CLIENT = Path(__file__).parent / "parts" / "mcp_client.mjs"
WAYS = {"http": "by HTTP", "shim": "by the stdio shim"}


def measure(report):
    modules = real.node_modules()
    for place, timed, target in (("a guest", _in_a_guest, 1.5), ("the bare host", _on_the_host, None)):
        samples = timed(modules)
        for way, words in WAYS.items():
            name = f"MCP call through the gateway, {words}, from {place}"
            report.compare(name, samples[way], "the same call over stdio", samples["stdio"], target=target)
        if "direct" in samples:
            name = f"MCP call through the gateway, by HTTP, from {place}"
            report.compare(name, samples["http"], "the server's own HTTP, in the guest", samples["direct"])


def _server(modules):
    return ["node", f"{modules}/.bin/mcp-server-everything"]


def _in_a_guest(modules):
    sbx = Sbx(CACHE)
    try:
        shutil.copy(CLIENT, sbx.project)
        sbx("mcp", "add", "everything", "--", *_server(modules))
        sbx("create", "--preset", "locked", "--mcp", "everything", f"--mount={modules}:ro")
        sbx("run", "--detach", "--", "env", "PORT=3001", *_server(modules), "streamableHttp")
        sbx.sh("until curl -so /dev/null localhost:3001; do sleep 1; done")
        ways = {
            "stdio": _server(modules),
            "direct": "http://localhost:3001/mcp",
            "http": "http://mcp.sbx.internal/everything",
            "shim": ["sbx-mcp", "everything"],
        }
        return json.loads(sbx("exec", "--", "node", CLIENT.name, modules, 200, json.dumps(ways)).stdout)
    finally:
        sbx.destroy()


def _on_the_host(modules):
    """In a process of its own, since the gateway takes its folders from the environment."""
    sbx = Sbx()
    try:
        command = [sys.executable, "-P", __file__, modules]
        return json.loads(subprocess.check_output(command, env=sbx.env, cwd=sbx.project))
    finally:
        sbx.destroy()


async def _serve_and_time(rig):
    modules = sys.argv[1]
    await rig.command("add", "everything", "--", *_server(modules))
    await rig.command("grant", "everything")
    shim = f"from sbx.guest.mcp import Shim; Shim('everything', ('127.0.0.1', {rig.port})).run()"
    ways = {
        "stdio": _server(modules),
        "http": f"http://127.0.0.1:{rig.port}/everything",
        "shim": ["env", f"PYTHONPATH={REPOSITORY}", sys.executable, "-c", shim],
    }
    client = await asyncio.create_subprocess_exec("node", os.fspath(CLIENT), modules, "500", json.dumps(ways))
    await client.wait()


if __name__ == "__main__":
    from tests.support.mcp.rig import run

    run(_serve_and_time)
