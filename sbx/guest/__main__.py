import asyncio
import logging

from sbx.channel.mux import in_background

# Importing a module registers its operations.
from sbx.guest import files, machine, network, servers, sessions, workspace  # noqa: F401
from sbx.guest.link import HostChannel


async def main() -> None:
    logging.basicConfig(format="sbx guest: %(message)s")
    machine.set_limits()
    # In a thread, so that a template already has the pool that admissions use.
    await asyncio.to_thread(machine.grow_root)
    in_background(machine.trim_when_idle())
    link = HostChannel()
    await network.serve(link)
    await link.run()


asyncio.run(main())
