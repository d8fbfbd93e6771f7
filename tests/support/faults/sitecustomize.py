"""Brings a fault on any Python that has this folder on its path, just before one of its lasting steps.

The plan is a file that SBX_TEST_FAULT names: the fault, how many steps go by before it strikes, counted over
all processes, and the CLI's id. Once it has struck, the file holds what it struck instead.

kill, full              SIGKILL or a full disk for the process that takes the step
late:SECONDS            the same SIGKILL, that long after the step
SIGINT, SIGHUP, SIGKILL that signal to the CLI. Its requests and its changes to git count as steps too
"""

import errno
import fcntl
import os
import signal
import sys
import threading

PLAN = os.environ.get("SBX_TEST_FAULT", "")


def is_step(event, args):
    if event == "os.rename":
        return not str(args[1]).endswith(".pyc")
    if event == "open":
        return str(args[0]).endswith("/memory")
    return event in ("socket.bind", "socket.connect") and str(args[1]).endswith("/state.sock")


def is_step_of_cli(event, args):
    if event == "subprocess.Popen":
        return not {"update-ref", "index-pack", "pack-objects"}.isdisjoint(map(str, args[1]))
    return event == "shutil.rmtree" or (event == "socket.connect" and str(args[1]).endswith("/control.sock"))


def strike(event, args):
    if not (is_step(event, args) or is_step_of_cli(event, args)):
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
        if not (is_step(event, args) or (fault.startswith("SIG") and os.getpid() == int(caller[0]))):
            return
        plan.seek(0)
        plan.truncate()
        if int(left):
            plan.write(" ".join([fault, str(int(left) - 1), *caller]))
            return
        subject = args[event in ("os.rename", "socket.bind", "socket.connect")]
        who = "cli" if os.getpid() == int(caller[0]) else "supervisor"
        plan.write(f"struck {who} {event} {os.path.basename(str(subject))}")
    if fault == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if fault.startswith("late:"):
        threading.Timer(float(fault[5:]), os.kill, (os.getpid(), signal.SIGKILL)).start()
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.kill(int(caller[0]), signal.Signals[fault])


if PLAN:
    sys.addaudithook(strike)
