"""Children that start with this process's imports. A new interpreter would cost more than a seed's steps."""

import contextlib
import gc
import itertools
import os
import select
import signal
import traceback


class Child:
    """It leads a process group, and has no descriptors but the standard ones and `handles`."""

    def __init__(self, work, handles=()):
        self.pid = os.fork()
        if self.pid:
            with contextlib.suppress(OSError):
                os.setpgid(self.pid, self.pid)
            self.handle = os.pidfd_open(self.pid)
            return
        status = 1
        try:
            os.setpgid(0, 0)
            gc.freeze()  # the parent's garbage must not close a descriptor that is used again here
            ends = [2, *sorted(handles), os.sysconf("SC_OPEN_MAX")]
            for low, high in itertools.pairwise(ends):
                os.closerange(low + 1, high)
            work()
            status = 0
        except SystemExit as exit:
            status = int(bool(exit.code))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def has_ended(self, within=0):
        """It is not reaped before `end`, so its id stays its own."""
        return bool(select.select([self.handle], [], [], within)[0])

    def kill(self, number=signal.SIGKILL):
        """Only the child. What it has started runs on."""
        os.kill(self.pid, number)

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def end(self):
        self.signal_group(signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self.handle)
