"""The driver with a real guest. It uses only the command line, and kills QEMU."""

import contextlib
import subprocess
from pathlib import Path

from sbx.sandbox import store
from sbx.workspace.sync.record import SyncState
from tests.random_sync import hands
from tests.random_sync.far_hands import FarHands
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.machines import listed, qemu_of
from tests.support.workspace import in_journal

# The workspace is a mount of its own, so the spare folder has to be in it. That name never crosses.
_SERVE = "\nimport sys\nserve(os.getcwd(), os.getcwd() + '/__pycache__', sys.stdin, sys.stdout)"


class Driver:
    # The first seed may have to build the image.
    PACE, TIME_LIMIT = 20, 3600
    # The guest's user cannot read it.
    guest_state = ()
    frozen = contextlib.nullcontext

    def __init__(self, top, ledger):
        self._sbx, self._user = Sbx(CACHE), None
        self.top, self.project, self.env = self._sbx.top, self._sbx.project, self._sbx.env

    @staticmethod
    def choose_faults(random):
        return ["crash", *random.choice([[], ["crash"], ["kill the guest's end"], ["damage"]])]

    def start(self):
        self._sbx("create", "--workspace", "sync")
        self.begin_turn()
        self._start_hands()

    def _start_hands(self):
        # One command for all steps, since the start and the end of each command would settle.
        program = Path(hands.__file__).read_text() + _SERVE
        self._user = self._sbx.popen(
            "exec", "--", "python3", "-c", program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.hands = FarHands(self._user.stdin, self._user.stdout)
        self.hands.exists(".")

    def _end_hands(self):
        if self._user:
            self._user.kill()
            self._user.wait()

    def settle(self, save=False):
        self._sbx.sh("true")

    reconnect = settle

    def begin_turn(self):
        self._sbx("run", "--", "true")

    def disconnect(self, fault):
        self._sbx.sh("kill -9 $(pgrep -f 'sbx.tree.servin[g]')", user="root")

    def crash(self):
        qemu_of(self._sbx, "shop").end()
        self._end_hands()
        wait_for(lambda: listed(self._sbx, "shop")["state"] == "stopped")

    def boot(self, random):
        self.settle()
        self._start_hands()
        self.hands.remove_locks()

    def waiting(self):
        return SyncState.of(store.scan()[0][0]).waiting

    def kept(self):
        return in_journal(self.project)

    def stop(self):
        self._end_hands()
        self._sbx("stop")

    def close(self, keep):
        self._end_hands()
        if keep:
            self._sbx("stop", "--force", check=False)
        else:
            self._sbx.destroy()
