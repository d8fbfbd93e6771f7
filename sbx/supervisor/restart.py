"""Replacing a supervisor that has died, so that a machine's limits and guards are never unwatched for long.

A shell waits beside each supervisor, at almost no cost in memory. If the supervisor dies, their pipe closes
and the shell runs `python -m sbx.supervisor.restart ID`, so that a new supervisor adopts the machine.
"""

import contextlib
import logging
import subprocess
import sys

from sbx.base import files
from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.vm import status
from sbx.vm.calls import adopt_machine
from sbx.vm.records import Machine

log = logging.getLogger(__name__)

_TRIES = 3


def start_watchdog(sandbox: SandboxRecord) -> subprocess.Popen[bytes]:
    """A line on its input dismisses it."""
    command = [sys.executable, "-P", "-m", __name__, sandbox.id]
    waiting = ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", *command]
    shell = subprocess.Popen(waiting, stdin=subprocess.PIPE, start_new_session=True)
    Process.of(shell.pid).note(sandbox.run_dir / status.WATCHDOG)
    return shell


def _restart(sandbox: SandboxRecord) -> None:
    for _ in range(_TRIES):
        if not status.qemu_processes(sandbox.run_dir):
            return
        try:
            adopt_machine(sandbox)
            return
        except (SbxError, OSError) as error:
            log.error("a new supervisor failed: %s", error)
    # A machine must never run unsupervised.
    status.kill_qemu(sandbox.run_dir)
    status.end_share_server(sandbox.run_dir)
    with files.locked(client.lock_path(sandbox)):
        machine = Machine.of(sandbox)
        machine.stop_reason = "its supervisor died, and no other could be started"
        machine.store(sandbox)


if __name__ == "__main__":
    # A replacement that dies has a watchdog too. The lock makes that one wait.
    with contextlib.suppress(FileNotFoundError):  # the sandbox was removed meanwhile
        sandbox = store.by_id(sys.argv[1])
        with files.locked(sandbox.folder / "restart.lock"):
            _restart(sandbox)
