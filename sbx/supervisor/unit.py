"""A sandbox's transient unit in the user's systemd, where there is one, and logind's notice of a shutdown.

Without it the sandbox would stay in the cgroup of the terminal that started it, and end with that. It is a
scope, not a service: a service would get neither the caller's groups, such as `kvm`, nor its environment, and
handing that over would write the user's keys into a unit file.
"""

import contextlib
import logging
import os
import pwd
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbx.base.errors import SbxError
from sbx.sandbox.record import SandboxRecord

log = logging.getLogger(__name__)

# systemd signals every process of a scope at once, and SIGTERM would end QEMU before its memory is saved.
# All but the supervisor ignore this signal.
STOP_SIGNAL = signal.SIGWINCH

# Not from the environment, which after `su` or in an old tmux describes another session.
_BUS = Path(f"/run/user/{os.geteuid()}/bus")
_SYSTEM_BUS = Path("/run/dbus/system_bus_socket")
_CGROUP = Path("/proc/self/cgroup")
_TIMEOUT = 20
_TIME_TO_SUSPEND = 110
_MAX_TASKS = 4096
# For the proxy, the file server, and MCP servers on the host.
_HELPER_CPUS = 2


def available() -> bool:
    return _BUS.exists() and _BUS.with_name("systemd").exists()


def lingers() -> bool:
    """Whether the user's systemd, and with it every sandbox, goes on after the last logout."""
    return Path("/var/lib/systemd/linger", pwd.getpwuid(os.geteuid()).pw_name).exists()


def name_of(sandbox: SandboxRecord) -> str | None:
    """The sandbox's unit, if this process is in it."""
    found = re.search(rf"/(sbx-{sandbox.id}-\d+\.scope)$", _CGROUP.read_text(), re.MULTILINE)
    return found[1] if found else None


def _call(method: str, signature: str, *args: Any) -> None:
    from jeepney import DBusAddress, DBusErrorResponse, new_method_call
    from jeepney.io.blocking import open_dbus_connection
    from jeepney.wrappers import unwrap_msg

    name = "org.freedesktop.systemd1"
    manager = DBusAddress("/org/freedesktop/systemd1", bus_name=name, interface=f"{name}.Manager")
    try:
        with open_dbus_connection(f"unix:path={_BUS}", auth_timeout=_TIMEOUT) as bus:
            message = new_method_call(manager, method, signature, args)
            unwrap_msg(bus.send_and_get_reply(message, timeout=_TIMEOUT))
    except (OSError, ValueError, DBusErrorResponse) as error:
        raise SbxError(
            f"your systemd refused {method}: {error}", "`systemctl --user status` says more"
        ) from None


def _start_scope(name: str, properties: list[tuple[str, tuple[str, Any]]]) -> None:
    properties = [*properties, ("CollectMode", ("s", "inactive-or-failed"))]
    _call("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", properties, [])


def enter(sandbox: SandboxRecord, others: list[int]) -> None:
    """Move this process into the sandbox's unit, with those of a machine that it is about to adopt."""
    if not available() or name_of(sandbox):
        return
    properties = [
        ("Description", ("s", f"sbx sandbox {sandbox.name}")),
        ("PIDs", ("au", [0, *others])),  # 0 is the caller
        ("KillSignal", ("i", STOP_SIGNAL)),
        ("TimeoutStopUSec", ("t", _TIME_TO_SUSPEND * 1_000_000)),
        ("ManagedOOMPreference", ("s", "avoid")),
    ]
    _start_scope(f"sbx-{sandbox.id}-{os.getpid()}.scope", properties)
    deadline = time.monotonic() + _TIMEOUT
    while not name_of(sandbox):
        if time.monotonic() > deadline:
            raise SbxError("your systemd did not start the sandbox's unit", "`journalctl --user` says why")
        time.sleep(0.002)


def limit(sandbox: SandboxRecord, cpus: int, memory: int) -> None:
    """`cpus` are the guest's, and `memory` is for the whole unit."""
    if name := name_of(sandbox):
        limits = [
            ("MemoryMax", ("t", memory)),
            ("CPUQuotaPerSecUSec", ("t", (cpus + _HELPER_CPUS) * 1_000_000)),
            ("TasksMax", ("t", _MAX_TASKS)),
        ]
        _call("SetUnitProperties", "sba(sv)", name, True, limits)


def move_out_survivors(sandbox: SandboxRecord) -> None:
    """Move processes that outlive the sandbox, such as a gpg-agent that a hook started, to an ordinary scope.

    Left in this one they would ignore the stop signal, and hold up the next logout.
    """
    if not (name := name_of(sandbox)):
        return
    with contextlib.suppress(OSError, SbxError):
        group = _CGROUP.read_text().rpartition("0::")[2].strip()
        members = map(int, Path(f"/sys/fs/cgroup{group}/cgroup.procs").read_text().split())
        if others := [pid for pid in members if pid != os.getpid()]:
            try:
                _start_scope(f"app-sbx-{os.getpid()}.scope", [("PIDs", ("au", others))])
            except SbxError:  # the session is ending
                _call("KillUnit", "ssi", name, "all", signal.SIGTERM)


def before_shutdown(name: str, callback: Callable[[], object]) -> None:
    """Have logind announce a shutdown, and delay it until this process has ended or its limit is reached.

    The unit's own stop comes later, and Ubuntu allows all of a user's units five seconds for that.
    """
    if _SYSTEM_BUS.exists():
        threading.Thread(target=_await_shutdown, args=(name, callback), daemon=True).start()


def _await_shutdown(name: str, callback: Callable[[], object]) -> None:
    from jeepney import DBusAddress, DBusErrorResponse, MatchRule, message_bus, new_method_call
    from jeepney.io.blocking import open_dbus_connection
    from jeepney.wrappers import unwrap_msg

    logind, path = "org.freedesktop.login1", "/org/freedesktop/login1"
    manager = DBusAddress(path, bus_name=logind, interface=f"{logind}.Manager")
    signal = {"type": "signal", "interface": manager.interface, "member": "PrepareForShutdown", "path": path}
    inhibit = new_method_call(manager, "Inhibit", "ssss", ("shutdown", "sbx", f"Suspending {name}", "delay"))
    try:
        with open_dbus_connection(f"unix:path={_SYSTEM_BUS}", enable_fds=True, auth_timeout=_TIMEOUT) as bus:
            owner = unwrap_msg(bus.send_and_get_reply(message_bus.GetNameOwner(logind), timeout=_TIMEOUT))[0]
            # Any user could send this signal. Only logind's counts.
            rule = MatchRule(sender=owner, **signal)
            bus.send_and_get_reply(message_bus.AddMatch(rule), timeout=_TIMEOUT)
            with bus.filter(rule) as signals:
                lock = unwrap_msg(bus.send_and_get_reply(inhibit, timeout=_TIMEOUT))[0]
                os.set_inheritable(lock.to_raw_fd(), False)
                while not bus.recv_until_filtered(signals).body[0]:
                    pass
    except (OSError, ValueError, DBusErrorResponse) as error:
        log.info("logind will not announce a shutdown: %s", error)
    else:
        callback()
