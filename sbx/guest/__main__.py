import asyncio
import logging

from sbx.guest import disks, files, machine, mcp, network, sessions, workspace
from sbx.guest.link import HostChannel, in_background

# Importing these registers their operations.
__all__ = ["disks", "files", "machine", "mcp", "sessions", "workspace"]


async def main() -> None:
    logging.basicConfig(format="sbx guest: %(message)s")
    machine.set_limits()
    # In a thread, so that a template already has the pool that admissions use.
    await asyncio.to_thread(disks.grow_root)
    in_background(disks.trim_when_idle())
    link = HostChannel()
    await network.serve(link)
    await link.run()


asyncio.run(main())
