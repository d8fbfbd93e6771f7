import asyncio
import logging

from sbx.guest import agents, disks, files, machine, mcp, memory, network, sessions, trust, workspace
from sbx.guest.link import HostChannel
from sbx.guest.operations import in_background

# Importing these registers their operations.
__all__ = ["agents", "disks", "files", "machine", "mcp", "sessions", "trust", "workspace"]


async def main() -> None:
    logging.basicConfig(format="sbx guest: %(message)s")
    machine.set_limits()
    # In a thread, so that a template already has the pool that admissions use.
    await asyncio.to_thread(disks.grow_root)
    in_background(memory.trim_when_idle())
    link = HostChannel()
    await network.serve(link)
    await link.run()


asyncio.run(main())
