"""`python -m sbx.verify.run CHECK...` runs the checks in a temporary sandbox, as `sbx verify`'s child.

They need a process of their own, since it gives up its environment and its network.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TypeVar

from sbx.base import events, process
from sbx.base.errors import SbxError, UsageError, explain
from sbx.base.namespaces import checked, libc
from sbx.channel import packets
from sbx.config.settings import load_settings
from sbx.lifecycle.reconcile import builder
from sbx.sandbox import wire
from sbx.verify.checks import PROMISES, Check, CheckResult, name_of, run_check
from sbx.verify.testbed import NAME, Testbed, temporary_installation

T = TypeVar("T")

_NEW_MOUNTS = 0x20000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_HINT = "they need user namespaces; `sbx doctor` says how to allow them"


def isolate(scratch: Path) -> None:
    """Leave this process and all that it starts no network but a loopback of their own.

    If a protection fails, the guest still reaches only the recording servers, which also get the host's
    lookups. This cannot be undone, and the kernel allows it only while the process has a single thread.
    """

    def mount(source: Path | None, target: str, flags: int) -> None:
        checked(libc.mount(source and bytes(source), target.encode(), None, ctypes.c_ulong(flags), None))

    kinds = ("user", "net") if os.geteuid() else ("net",)
    try:
        for handle in process.new_namespaces(kinds, "making a network for the checks", _HINT):
            checked(libc.setns(handle, 0))
            os.close(handle)
        checked(libc.unshare(_NEW_MOUNTS))
        mount(None, "/", _RECURSIVE | _SLAVE)
        for target, stand_in in _resolver_settings(scratch).items():
            mount(stand_in, target, _BIND)
    except OSError as error:
        raise SbxError(f"the checks cannot get a network of their own: {error.strerror}", _HINT) from None


def _resolver_settings(scratch: Path) -> dict[str, Path]:
    """Stand-ins that send every lookup to loopback, and none to a daemon that is reached by its socket."""
    made = {"/etc/resolv.conf": scratch / "resolv.conf", "/var/run/nscd": scratch / "nscd"}
    made["/etc/resolv.conf"].write_text("nameserver 127.0.0.1\n")
    made["/var/run/nscd"].mkdir()
    if (services := Path("/etc/nsswitch.conf")).exists():
        stand_in = made[str(services)] = scratch / services.name
        stand_in.write_bytes(re.sub(rb"(?m)^\s*hosts:.*", b"hosts: files dns", services.read_bytes()))
    return {target: stand_in for target, stand_in in made.items() if os.path.exists(target)}


def _send(kind: int, value: object) -> None:
    print(kind, wire.encode(value).decode(), flush=True)


def serve_parent(work: Callable[[], Generator[object, None, None]]) -> None:
    """The child's side. It prints a line for each result and event, and last for any error."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with (
            events.listening(lambda event: _send(packets.NOTICE, event)),
            contextlib.closing(work()) as results,
        ):
            for result in results:
                _send(packets.RESULT, result)
    except Exception as error:
        if not (known := explain(error)):
            raise
        _send(packets.ERROR, known)


def run_child(module: str, args: Sequence[str], result_type: type[T], on_result: Callable[[T], None]) -> None:
    """The parent's side. Only the parent gets Ctrl-C, and then waits for the child to clean up."""
    command = [sys.executable, "-P", "-m", module, *args]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                kind, payload = line.split(b" ", 1)
                if wire.report(int(kind), payload)[0] == packets.RESULT:
                    on_result(wire.decode(payload, result_type))
        except BaseException:
            child.terminate()
            child.wait()
            raise
        finally:
            events.emit(events.Event("progress", ""))
        if child.wait():
            errors.seek(0)
            raise process.failure("running the checks", errors.read(), "`sbx doctor` checks this host")


def chosen(names: Sequence[str]) -> dict[Check, str]:
    known = list(map(name_of, PROMISES))
    for name in names:
        if name not in known:
            raise UsageError(f"there is no check {name!r}", f"there are: {', '.join(known)}")
    return {check: promise for check, promise in PROMISES.items() if not names or name_of(check) in names}


def in_child(names: Sequence[str]) -> list[CheckResult]:
    total, results = len(chosen(names)), list[CheckResult]()

    def take(result: CheckResult) -> None:
        results.append(result)
        events.emit(events.Event("progress", f"[{len(results)}/{total}] {result.check}: {result.verdict}"))

    run_child("sbx.verify.run", names, CheckResult, take)
    if len(results) != total:
        raise SbxError(f"only {len(results)} of {total} checks ran", "`sbx doctor` checks this host")
    return results


def run(checks: dict[Check, str]) -> Generator[CheckResult, None, None]:
    """This takes away the process's network and environment for good."""
    settings = load_settings()
    with temporary_installation(NAME, shares_cache=True) as folder:
        isolate(folder)
        testbed = Testbed(folder, settings)
        os.chdir(testbed.project)
        with builder(testbed.options, NAME) as testbed.sandbox:
            for check, promise in checks.items():
                yield run_check(check, promise, testbed)


if __name__ == "__main__":
    serve_parent(lambda: run(chosen(sys.argv[1:])))
