"""Keeping the forwards of ssh's command line, and only those.

An entry runs this module with `Match !exec`, and clears all forwards unless it succeeds. A second ssh that
reads no config file then carries those that the command line asked for.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from sbx import process
from sbx.errors import SbxError
from sbx.ssh import client


def may_keep() -> bool:
    """Whether the config files add no forward for the ssh that asks."""
    if (ssh := client.parent()) is None:
        return False
    # The command line wins anyway. This also answers the probe below, which reads the entry again.
    if ssh.options("ClearAllForwardings"):
        return True
    actual, asked = ssh.settings(client.KEEP_FORWARDS), ssh.asked()
    if client.forwards(actual) <= client.forwards(asked):
        return True
    # An ssh that joins a shared connection runs no ProxyCommand, so its forwards are passed on from here.
    path, action = dict(actual).get("controlpath"), ssh.last("-O") or "forward"
    if path and client.forwards(asked) and action in ("forward", "cancel") and ssh.last("-G") is None:
        shared = ["-F", "none", "-S", path.replace("%", "%%"), "-O", action]
        process.run([ssh.program, *shared, *ssh.forward_flags(), "--", ssh.operands[0]], cwd=".", check=False)
    return False


@contextlib.contextmanager
def only_those_asked_for(alias: str, command: list[str]) -> Iterator[None]:
    """For the ProxyCommand, around the connection. `command` reaches the sandbox with no config file."""
    ssh = client.parent() or client.Client("ssh", [client.KEEP_FORWARDS], [f"{alias}.sbx"])
    if ssh.last("-F") == "none":
        yield
        return
    actual, asked = ssh.settings(), ssh.asked()
    client.check(actual, asked)
    if client.forwards(asked) <= client.forwards(actual):
        yield
        return
    # Its session begins once the forwards are set up, and ends if this process is killed.
    argv = [ssh.program, *command[1:], "-T", *ssh.forward_flags(), "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        try:
            if not (second.stdout and second.stdout.read(1)):
                raise SbxError("the command line's forwards were not set up", "see ssh's message above")
            yield
        finally:
            second.terminate()


if __name__ == "__main__":
    try:
        sys.exit(0 if may_keep() else 1)
    except SbxError:  # the ProxyCommand meets the same error, and reports it
        sys.exit(1)
