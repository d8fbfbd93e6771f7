"""`python -m sbx.supervisor ID LOCK LISTENER`. The CLI starts it, holding the lock and listening already."""

import asyncio
import fcntl
import logging
import os
import resource
import shutil
import signal
import socket
import sys

import uvloop

from sbx.audit.log import AuditLog
from sbx.config.settings import Settings, load_settings
from sbx.errors import SbxError
from sbx.process import Process
from sbx.state import store
from sbx.state.sandbox import Sandbox
from sbx.supervisor import status
from sbx.supervisor.operations import Operations
from sbx.supervisor.server import Server
from sbx.supervisor.service import Context
from sbx.vm import running


def _settings() -> Settings:
    try:
        return load_settings()
    except SbxError:
        # Stopping needs none, and every admission reads them again and fails on this.
        return Settings()


async def _supervise(sandbox: Sandbox, listener: socket.socket) -> None:
    with AuditLog(sandbox.id, sandbox.name) as audit:
        operations = Operations(Context(sandbox, _settings(), audit))
        lifecycle = operations.lifecycle
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, lifecycle.in_background, lambda: lifecycle.stop("its supervisor was told to end")
        )
        await Server(sandbox, operations).serve(listener)
        if lifecycle.running:
            await lifecycle.admission.release()


def main(sandbox_id: str, lock: str, listener: str) -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("sbx").setLevel(logging.INFO)
    for handle in (lock, listener):
        os.set_inheritable(int(handle), False)
    # A core dump would hold secrets.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    sandbox = store.by_id(sandbox_id)
    # systemd's cleaner of /tmp passes over a locked folder.
    fcntl.flock(os.open(sandbox.run_dir, os.O_RDONLY), fcntl.LOCK_SH)
    Process.of(os.getpid()).note(sandbox.run_dir / status.SUPERVISOR)
    uvloop.run(_supervise(sandbox, socket.socket(fileno=int(listener))))
    if not running.processes(sandbox.run_dir):
        status.end_share_server(sandbox.run_dir)
        shutil.rmtree(sandbox.run_dir, ignore_errors=True)
    # libvirt's threads never end, and its handlers at exit may wait for them.
    os._exit(0)


main(*sys.argv[1:])
