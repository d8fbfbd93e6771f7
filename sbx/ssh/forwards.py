"""Keeping the forwards of ssh's command line, and only those.

An entry runs this module with `Match !exec`, and clears all forwards unless it succeeds. A second ssh that
reads no config file then carries those that the command line asked for.

An entry cannot switch off every setting. Forwards and SendEnv add up over all entries that match, and
ClearAllForwardings also clears those of the command line. The guest's sshd cannot refuse them for us: it is
hostile, and ssh serves a remote forward even after the server has turned it down.
"""

import contextlib
import fnmatch
import getopt
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sbx.base import process
from sbx.base.errors import SbxError

Flag = tuple[str, str]
# As `ssh -G` prints them: a name in lower case, and one value.
Settings = set[tuple[str, str]]

_FLAGS = "1246ACGKMNTVXYZafgknqstvxyB:D:E:F:I:J:L:O:P:Q:R:S:W:b:c:e:i:l:m:o:p:w:"
_FORWARDS = ("LocalForward", "RemoteForward", "DynamicForward")
_SWITCHES = ("ForwardAgent", "ForwardX11", "Tunnel")
# Distributions have ssh send these to every host.
_LOCALE_AND_TERMINAL = re.compile(r"LANG|LANGUAGE|LC_\w+|XMODIFIERS|(COLOR)?TERM|NO_COLOR|TERM_PROGRAM\w*")
KEEP_FORWARDS = ("-o", "ClearAllForwardings=no")


class Client(NamedTuple):
    program: str
    flags: list[Flag]
    # The destination, and the remote command.
    operands: list[str]

    def last(self, flag: str) -> str | None:
        return dict(self.flags).get(flag)

    def options(self, *names: str) -> list[Flag]:
        """Its `-o` flags that set one of these."""
        start = re.compile(rf"\W*({'|'.join(names)})\b", re.IGNORECASE)
        return [(flag, value) for flag, value in self.flags if flag == "-o" and start.match(value)]

    def forward_flags(self) -> list[str]:
        short = [each for each in self.flags if each[0] in ("-L", "-R", "-D", "-g")]
        related = ("GatewayPorts", "PermitRemoteOpen", "ExitOnForwardFailure", r"StreamLocalBind\w+")
        return _words([*short, *self.options(*_FORWARDS, *related)])

    def settings(self, *first: Flag) -> Settings:
        flags = [*first, *(each for each in self.flags if each[0] not in ("-E", "-O"))]
        argv = [self.program, "-G", *_words(flags), "--", *self.operands]
        done = process.run(argv, cwd=".", hint="correct ssh's config, or use `sbx ssh`")
        lines = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
        return {(name.lower(), value) for name, _, value in lines}

    def asked(self) -> Settings:
        """The settings without any config file."""
        return self._replace(flags=[*self.flags, ("-F", "none")]).settings()


def _words(flags: list[Flag]) -> list[str]:
    return [word for flag, value in flags for word in ([flag, value] if f"{flag[1]}:" in _FLAGS else [flag])]


def _parent_argv() -> list[str]:
    if sys.platform == "linux":
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
    return os.fsdecode(process.run(["ps", "-ww", "-o", "args=", "-p", str(os.getppid())]).stdout).split()


def parent_client() -> Client | None:
    """None if another program started this one, as an editor with its own ssh library does."""
    try:
        name, *words = _parent_argv()
        flags, operands = getopt.getopt(words, _FLAGS)
        if words[: -len(operands)][-1:] != ["--"]:  # flags may also follow the destination
            more, operands[1:] = getopt.getopt(operands[1:], _FLAGS)
            flags += more
    except (OSError, ValueError, getopt.GetoptError):
        return None
    program = shutil.which(name, path=process.clean_path())
    return Client(program, flags, operands) if program and name.endswith("ssh") and operands else None


def forwards(settings: Settings) -> Settings:
    return {each for each in settings if each[0] in map(str.lower, _FORWARDS)}


def _sent_variables(settings: Settings) -> set[str]:
    patterns = [value.replace("[", "[[]") for name, value in settings if name == "sendenv"]
    return {name for pattern in patterns for name in fnmatch.filter(os.environ, pattern)}


def check_client(actual: Settings, asked: Settings) -> None:
    """Refuse a connection on which a config file would give the guest something."""
    added = {(name, value) for name, value in actual - asked if value not in ("no", "false")}
    names = {name for name, _ in added}
    found = [name for name in (*_FORWARDS, *_SWITCHES) if name.lower() in names]
    if "localcommand" in names and ("permitlocalcommand", "yes") in actual:
        found.append("LocalCommand")
    variables = {
        "SetEnv": {value.partition("=")[0] for name, value in added if name == "setenv"},
        "SendEnv": _sent_variables(actual) - _sent_variables(asked),
    }
    for option, sent in variables.items():
        found += [f"{option} {name}" for name in sorted(sent) if not _LOCALE_AND_TERMINAL.fullmatch(name)]
    if found:
        hint = "run `sbx ssh-config --install`, or leave sandboxes out: `Host * !*.sbx`"
        if any(each.startswith("SendEnv") for each in found):
            hint = "leave sandboxes out of that entry, as in `Host * !*.sbx`, or use `sbx ssh`"
        raise SbxError(f"ssh's config would give the sandbox {', '.join(found)}", hint)


def may_keep() -> bool:
    """Whether the config files add no forward for the ssh that asks."""
    if (ssh := parent_client()) is None:
        return False
    # The command line wins anyway. This also answers the probe below, which reads the entry again.
    if ssh.options("ClearAllForwardings"):
        return True
    actual, asked = ssh.settings(KEEP_FORWARDS), ssh.asked()
    if forwards(actual) <= forwards(asked):
        return True
    # An ssh that joins a shared connection runs no ProxyCommand, so its forwards are passed on from here.
    path, action = dict(actual).get("controlpath"), ssh.last("-O") or "forward"
    if path and forwards(asked) and action in ("forward", "cancel") and ssh.last("-G") is None:
        shared = ["-F", "none", "-S", path.replace("%", "%%"), "-O", action]
        process.run([ssh.program, *shared, *ssh.forward_flags(), "--", ssh.operands[0]], cwd=".", check=False)
    return False


@contextlib.contextmanager
def only_those_asked_for(alias: str, command: list[str]) -> Iterator[None]:
    """For the ProxyCommand, around the connection. `command` reaches the sandbox with no config file."""
    ssh = parent_client() or Client("ssh", [KEEP_FORWARDS], [f"{alias}.sbx"])
    if ssh.last("-F") == "none":
        yield
        return
    actual, asked = ssh.settings(), ssh.asked()
    check_client(actual, asked)
    if forwards(asked) <= forwards(actual):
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
