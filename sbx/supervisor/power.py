"""The host's shutdown, and its waking from sleep."""

import asyncio
import contextlib
import logging
import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_SYSTEM_BUS = Path("/run/dbus/system_bus_socket")
_TIMEOUT = 20
# How long the network has to come back, in seconds.
_RECONNECT = 20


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


def _connections() -> Iterator[socket.socket]:
    """Copies of this process's TCP sockets: the proxy's, and those of remote MCP servers."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as copy:
                    if copy.proto == socket.IPPROTO_TCP and copy.getpeername():
                        yield copy


def _probe(connection: socket.socket, idle: int, interval: int, give_up: int) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, give_up * 1000)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)


async def end_dead_connections(within: int = _RECONNECT) -> None:
    """After a sleep, the other end has often forgotten a connection, or the host has a new address.

    The kernel would take up to a quarter of an hour to notice. For a while it asks every second instead, so
    that connections which still work go on, and the rest fail.
    """
    for connection in _connections():
        with contextlib.suppress(OSError):
            _probe(connection, idle=1, interval=1, give_up=within)
    await asyncio.sleep(2 * within)
    for connection in _connections():
        with contextlib.suppress(OSError):
            _probe(connection, idle=60, interval=75, give_up=0)
