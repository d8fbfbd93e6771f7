"""Against a real message bus of the test's own."""

import asyncio
import subprocess

import pytest
from jeepney import HeaderFields, MessageType, new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

from sbx.config.settings import Settings
from sbx.policy.approvals import Item
from sbx.policy.service import Notifier
from sbx.sandbox.store import reserve
from sbx.vm.service import Context

ITEM = Item(id="abc123", state="held", kind="egress", summary="GET a.test/<a href='x'>", time=0)
_BUS = """<busconfig><listen>unix:dir={}</listen>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
</policy></busconfig>"""


@pytest.fixture
def desktop(folders, monkeypatch):
    (config := folders.top / "bus.conf").write_text(_BUS.format(folders.top))
    command = ["dbus-daemon", "--nofork", "--print-address", f"--config-file={config}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bus:
        try:
            monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", bus.stdout.readline().strip())
            with open_dbus_connection() as server:
                server.send_and_get_reply(message_bus.RequestName("org.freedesktop.Notifications"))
                yield server
        finally:
            bus.kill()


def shown(server):
    while (message := server.receive(timeout=30)).header.message_type != MessageType.method_call:
        continue
    server.send(new_method_return(message, "u", (1,)))
    return message.header.fields[HeaderFields.member], *message.body[3:5]


def notifier(notify=True):
    """With the list of the tasks that it starts."""
    context, started = Context(reserve(None), Settings(), None), []
    context.settings.approvals.notify = notify
    context.spawn = lambda work: started.append(asyncio.create_task(work))
    return Notifier(context), started


def test_a_burst_of_requests_gives_one_notification_with_plain_text(desktop):
    async def run():
        desk, started = notifier()
        for _ in range(20):
            desk.show(ITEM)
        assert len(started) == 1
        return (await asyncio.gather(asyncio.to_thread(shown, desktop), *started))[0]

    body = "GET a.test/&lt;a href='x'&gt;\nsbx approve abc123"
    assert asyncio.run(run()) == ("Notify", '"shop" waits for your approval', body)


@pytest.mark.parametrize(("notify", "attempts"), [(True, 1), (False, 0)])
def test_a_bus_that_is_gone_harms_nothing(folders, monkeypatch, notify, attempts):
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={folders.top}/gone")

    async def run():
        desk, started = notifier(notify)
        desk.show(ITEM)
        return await asyncio.gather(*started)

    assert asyncio.run(run()) == [None] * attempts
