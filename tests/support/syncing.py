"""A sync without a VM: the guest's real program, on a folder of this machine."""

import os
import socket
import subprocess
import sys
import time

from sbx.config.settings import FileSettings
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.tree.wire import Wire
from sbx.workspace import discovery
from sbx.workspace.sync.record import SyncState
from sbx.workspace.sync.session import Session


class Pair:
    """Call it to bring both sides into step."""

    def __init__(self, sbx, settings=None, guest="guest", host=None, **record):
        self.sbx, self.host, self.guest = sbx, host or sbx.project, sbx.top / guest
        self.settings = settings or FileSettings()
        self.guest.mkdir()
        known = {"id": "0123456789ab", "name": "shop", "created": time.time(), "primary": True}
        self.record = SandboxRecord(project=str(self.host), workspace="sync", **known | record)
        self.record.store()
        discovery.discover(self.record).store(self.record)
        Booted(settings={"own_dependencies": True, "guest_only": ["out"]}).store(self.record)
        self.conflicts = []
        self.connect()

    def connect(self, after_crash=False):
        near, far = socket.socketpair()
        with far:
            program = [sys.executable, "-S", "-m", "sbx.tree.serving", str(self.guest), str(os.geteuid())]
            self.server = subprocess.Popen(program, stdin=far, env=self.sbx.env)
        self.session = Session(self.record, Wire(near.detach()), self.conflicts.append)
        self.session.open(self.settings, after_crash)
        self.session.flush(save=True)

    def close(self, kill=False):
        if kill:
            self.server.kill()
        self.session.close()
        assert self.server.wait() == 0 or kill

    def __call__(self):
        self.session.flush(survey=True)

    def reconnect(self, after_crash=False):
        self.close()
        self.connect(after_crash)

    @property
    def state(self):
        return SyncState.of(self.record)

    @property
    def waiting(self):
        return self.state.waiting

    def run(self, side, script):
        done = subprocess.run(
            ["bash", "-ec", script], cwd=side, env=self.sbx.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def on_host(self, script):
        return self.run(self.host, script)

    def in_guest(self, script):
        return self.run(self.guest, script)


def listing(top):
    """All but git's own files."""
    found = {}
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name != ".git"]
        for name in {*folders, *names} - {".git"}:
            path = top / folder / name
            what = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[str(path.relative_to(top))] = what
    return found
