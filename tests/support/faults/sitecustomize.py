"""Brings a fault on any Python that has this folder on its path, just before one of its lasting steps.

The plan is a file that SBX_TEST_FAULT names. It holds the fault and how many steps go by before it strikes,
counted over all processes. Once it has struck, the file holds what it struck instead.
"""

import errno
import fcntl
import os
import signal
import sys

PLAN = os.environ.get("SBX_TEST_FAULT", "")


def is_step(event, args):
    if event == "os.rename":
        return True
    if event == "open":
        return str(args[0]).endswith("/memory")
    return event in ("socket.bind", "socket.connect") and str(args[1]).endswith("/state.sock")


def strike(event, args):
    if not is_step(event, args):
        return
    # A supervisor that is being replaced may get here just as the test takes the plan away.
    try:
        handle = os.open(PLAN, os.O_RDWR)
    except FileNotFoundError:
        return
    with open(handle, "r+") as plan:
        fcntl.flock(plan, fcntl.LOCK_EX)
        fault, left, *caller = plan.read().split()
        if fault == "struck":
            return
        plan.seek(0)
        plan.truncate()
        if int(left):
            plan.write(" ".join([fault, str(int(left) - 1), *caller]))
            return
        plan.write(f"struck {event} {os.path.basename(str(args[event != 'open']))}")
    if fault == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.kill(int(caller[0]) if fault == "kill-cli" else os.getpid(), signal.SIGKILL)


if PLAN:
    sys.addaudithook(strike)
