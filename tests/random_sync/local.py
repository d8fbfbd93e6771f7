"""The driver without a VM: both ends of the engine, and the guest's user, are children of this process."""

import contextlib
import multiprocessing
import os
import signal
import socket
import time

from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.workspace import discovery
from sbx.workspace.sync.record import SyncState
from tests.random_sync import ends, hands
from tests.random_sync.disk import Disk
from tests.random_sync.far_hands import FarHands
from tests.random_sync.forking import Child
from tests.support.cli import environment
from tests.support.workspace import in_journal

_PATIENCE = 30


class EngineError(Exception):
    pass


class Driver:
    PACE, TIME_LIMIT = 1, 120

    def __init__(self, top, ledger):
        self.top, self.project, self._guest, self._ledger = top, top / "shop", top / "guest", ledger
        self.guest_state = [f"{self._guest}.sync"]
        self.env = environment(top, top / "cache")
        self._disk, self._children = Disk(self._guest, *self.guest_state), []
        for name in ("guest", "home", "guest-home"):
            (top / name).mkdir()

    @staticmethod
    def choose_faults(random):
        faults = {"cut": 2, "kill the host's end": 2, "kill the guest's end": 2, "crash": 4, "damage": 1}
        return random.choices(list(faults), list(faults.values()), k=random.choice([0, 1, 1, 2]))

    def start(self):
        self._record = SandboxRecord(
            id="0123456789ab", name="shop", project=str(self.project), workspace="sync"
        )
        self._record.store()
        discovery.discover(self._record).store(self._record)
        Booted(settings={"own_dependencies": True, "guest_only": ["out"]}).store(self._record)
        self._start_hands()
        self.reconnect()
        self.begin_turn()

    def _fork(self, work, *handles):
        self._children.append(Child(work, handles))
        return self._children[-1]

    def _start_hands(self):
        def serve():
            os.environ["HOME"] = str(self.top / "guest-home")
            hands.serve(str(self._guest), str(self.top / "guest-spare"), far.makefile(), far.makefile("w"))

        near, far = socket.socketpair()
        with near, far:
            self._user = self._fork(serve, far.fileno())
            self.hands = FarHands(near.makefile("w"), near.makefile())

    def reconnect(self, after_crash=False):
        self._link, far = socket.socketpair()
        self._orders, orders = multiprocessing.Pipe()
        with far, orders:
            self._guest_end = self._fork(
                lambda: ends.guest_end(self._guest, far.fileno(), self.top / "guest-home"), far.fileno()
            )
            link = self._link.fileno()
            self._host_end = self._fork(
                lambda: ends.host_end(self._record, link, orders, after_crash), link, orders.fileno()
            )
        self.settle(save=True)

    def _order(self, order):
        with contextlib.suppress(OSError):  # it may have left a traceback
            self._orders.send(order)
        if not self._orders.poll(_PATIENCE):
            raise EngineError(f"no answer to {order!r} in {_PATIENCE} s")
        if said := self._orders.recv():
            raise EngineError(said)

    def settle(self, save=False):
        self._order("save" if save else "settle")
        if save:
            self._disk.flushed()

    def begin_turn(self):
        self._order("turn")

    @contextlib.contextmanager
    def frozen(self):
        self._host_end.signal_group(signal.SIGSTOP)
        try:
            yield
        finally:
            self._host_end.signal_group(signal.SIGCONT)

    def _raise_earlier_error(self):
        """After a fault, errors are expected."""
        if self._orders.poll():
            raise EngineError(self._orders.recv())

    def disconnect(self, fault):
        self._raise_earlier_error()
        if fault != "cut":
            (self._host_end if "host" in fault else self._guest_end).kill()
        self._cut()

    def _cut(self):
        with self._link:
            self._link.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            self._orders.send("settle")  # an idle end has not noticed
            self._orders.send("close")
        if not (self._host_end.has_ended(_PATIENCE) and self._guest_end.has_ended(_PATIENCE)):
            raise EngineError("an end runs on without its link")
        self._orders.close()

    def crash(self):
        self._raise_earlier_error()
        # The guest's end first: it would flush if it saw the link go.
        for each in (self._guest_end, self._user):
            each.signal_group(signal.SIGKILL)
        self._host_end.kill()
        self._cut()

    def boot(self, random):
        for fate, path in self._disk.lose_writes(random):
            self._ledger.note("fault", f"{fate} {path.relative_to(self.top)}")
        booted = time.time()
        time.sleep(0.01)  # the times of files are coarse
        self._start_hands()
        self.reconnect(after_crash=True)
        self.hands.remove_locks(booted)

    def waiting(self):
        return SyncState.of(self._record).waiting

    def kept(self):
        return in_journal(self.project)

    def stop(self):
        self._order("close")

    def close(self, keep):
        for each in self._children:
            each.end()
