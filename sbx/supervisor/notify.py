"""Desktop notifications, where there is a desktop."""

import asyncio
import logging
import math
import os
import time

from sbx.policy.approvals import Item
from sbx.supervisor.service import Context

log = logging.getLogger(__name__)

# Seconds between two notifications of a kind, so that a guest cannot flood the screen.
_MIN_INTERVAL = {"held": 3, "denied": 60}


class Notifier:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._last: dict[str, float] = {}

    def held(self, item: Item) -> None:
        self._show("held", f'"{self.context.sandbox.name}" waits for your approval', item)

    def denied(self, item: Item) -> None:
        self._show("denied", f'"{self.context.sandbox.name}" was refused a request', item)

    def _show(self, kind: str, title: str, item: Item) -> None:
        if not self.context.settings.approvals.notify or not os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
            return
        if time.monotonic() - self._last.get(kind, -math.inf) >= _MIN_INTERVAL[kind]:
            self._last[kind] = time.monotonic()
            import html

            # Notification servers read the body as markup.
            body = f"{html.escape(item.summary[:200], quote=False)}\nsbx approve {item.id}"
            self.context.spawn(asyncio.to_thread(_send, title, body))


def _send(title: str, body: str) -> None:
    from jeepney import DBusAddress, new_method_call
    from jeepney.io.blocking import open_dbus_connection

    name = "org.freedesktop.Notifications"
    server = DBusAddress("/org/freedesktop/Notifications", bus_name=name, interface=name)
    message = new_method_call(server, "Notify", "susssasa{sv}i", ("sbx", 0, "", title, body, [], {}, -1))
    try:
        with open_dbus_connection() as bus:
            bus.send_and_get_reply(message, timeout=3)
    except (OSError, ValueError, RuntimeError) as error:
        log.info("no desktop notification: %s", error)
