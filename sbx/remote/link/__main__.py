"""`python -m sbx.remote.link STUB LOCK LISTENER`, started as a supervisor is."""

import asyncio
import logging
import os
import resource
import socket
import sys

from sbx.audit.log import AuditLog
from sbx.remote.link.link import Link
from sbx.state import store


def main(stub_id: str, lock: str, listener: str) -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    for handle in (lock, listener):
        os.set_inheritable(int(handle), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold secrets
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    # Nobody is there to answer ssh's questions.
    os.environ["SSH_ASKPASS_REQUIRE"] = "never"
    stub = store.by_id(stub_id)

    async def serve() -> None:
        with AuditLog(stub.id, stub.name) as audit:
            await Link(stub, audit).serve(socket.socket(fileno=int(listener)))
        os._exit(0)  # threads may be waiting for a host that is gone

    asyncio.run(serve())


main(*sys.argv[1:])
