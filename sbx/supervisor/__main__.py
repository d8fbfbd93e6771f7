"""`python -m sbx.supervisor ID LOCK LISTENER`. The client passes the held lock and the listening socket."""

import asyncio
import fcntl
import logging
import os
import shutil
import signal
import socket
import sys

import uvloop

from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.config.settings import Settings, load_settings
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.server import set_up_process
from sbx.supervisor import restart, unit
from sbx.supervisor.calls import Supervisor
from sbx.supervisor.vm import Vm
from sbx.vm import status
from sbx.vm.service import Context

log = logging.getLogger("sbx.supervisor")


def _settings() -> Settings:
    try:
        return load_settings()
    except SbxError:
        # Stopping needs no settings. An admission reads them again, and reports the error.
        return Settings()


async def _supervise(sandbox: SandboxRecord, listener: socket.socket) -> None:
    with AuditLog(sandbox.id, sandbox.name) as audit:
        server = Supervisor(Context(sandbox, _settings(), audit), Vm(sandbox.run_dir))
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, unit.STOP_SIGNAL):
            loop.add_signal_handler(number, server.shut_down)
        unit.before_shutdown(sandbox.name, lambda: loop.call_soon_threadsafe(server.shut_down))
        await server.serve(listener)
        if server.lifecycle.running:
            await server.lifecycle.admission.release()


def _enter_unit(sandbox: SandboxRecord) -> None:
    machine = [*status.qemu_processes(sandbox.run_dir), Process.noted(sandbox.run_dir / status.SHARE_SERVER)]
    try:
        unit.enter(sandbox, [each.pid for each in machine if each])
    except SbxError as error:
        log.warning("%s", error.message)  # the user is told at the admission


def main(sandbox_id: str, lock: str, listener: str) -> None:
    control = set_up_process(lock, listener, most_files=65536)
    logging.getLogger("sbx").setLevel(logging.INFO)
    sandbox = store.by_id(sandbox_id)
    # systemd's cleaner of /tmp skips a locked folder.
    fcntl.flock(os.open(sandbox.run_dir, os.O_RDONLY), fcntl.LOCK_SH)
    Process.of(os.getpid()).note(sandbox.run_dir / status.SUPERVISOR)
    _enter_unit(sandbox)
    watchdog = restart.start_watchdog(sandbox)
    uvloop.run(_supervise(sandbox, control))
    watchdog.communicate(b"\n")
    if not status.qemu_processes(sandbox.run_dir):
        status.end_share_server(sandbox.run_dir)
        shutil.rmtree(sandbox.run_dir, ignore_errors=True)
        unit.move_out_survivors(sandbox)
    # libvirt's threads never end, and its handlers at exit may wait for them.
    os._exit(0)


main(*sys.argv[1:])
