"""`sbx approve` and the keys of `sbx top`, against the real proxy and policy in this process."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from textual.events import Key
from textual.widgets import Static

from sbx.base.errors import SbxError
from sbx.cli.dashboard.app import Top
from sbx.cli.dashboard.board import Board
from sbx.cli.dashboard.keyboard import Burst
from sbx.cli.dashboard.layout import View
from sbx.sandbox import client, wire
from tests.support.cli import wait_for
from tests.support.inline import cli, stopped_sandbox
from tests.support.proxy import Rig


@pytest.fixture
def rig(folders, monkeypatch):
    stopped_sandbox()
    stopped_sandbox("hung")
    with Rig(folders) as made:

        def send(call, sandbox, *args):
            if sandbox.name == "hung":
                raise SbxError('the supervisor of "hung" does not answer')
            return call.result(wire.encode(made.operate(call, *args)))

        monkeypatch.setattr(client.SupervisorCall, "__call__", send)
        made.server = made.serve("a.test", allow=False)
        yield made


def waiting():
    return cli("approve", "--json").json


@pytest.mark.parametrize(("flag", "status", "bodies"), [("--once", 200, [b"pay"]), ("--deny", 403, [])])
def test_a_held_request_is_sent_only_when_approved(rig, flag, status, bodies):
    rig.rule("a.test", "ask")
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(rig.fetch, "a.test", "/orders", method="POST", body=b"pay")
        (item,) = wait_for(waiting, every=0.01)
        assert (item["state"], item["sandbox"], rig.server.connections) == ("held", "shop", 0)
        cli("approve", item["id"], flag)
        assert sent.result().status == status
    assert [each.body for each in rig.server.requests] == bodies
    assert "no request has the id" in cli("approve", item["id"], status=1).err


def test_a_denial_is_listed_with_what_always_adds_though_another_sandbox_hangs(rig):
    assert rig.fetch("a.test").status == 403
    listing = cli("approve")
    assert listing.out.splitlines()[1].endswith("GET a.test:443/  allow a.test")
    assert '"hung" does not answer' in listing.err
    assert cli("approve", waiting()[0]["id"], "--always").out == "added: allow a.test\n"
    assert rig.fetch("a.test").status == 200


@pytest.mark.parametrize("args", [["--once"], ["abc123", "--always", "--deny"]])
def test_mistakes(folders, args):
    assert "hint:" in cli("approve", *args, status=2).err


def test_top_without_a_terminal(rig):
    rig.fetch("a.test")
    hung, shop = cli("top", "--json").json["sandboxes"]
    assert (hung["state"], shop["denied"]) == ("no answer", 1)
    assert "GET a.test:443/" in cli("top").out


def test_top_answers_the_request_that_was_chosen_however_the_list_moves(rig):
    async def use(app):
        async def shows(pattern):
            while not re.search(pattern, str(app.screen.query_one(Static).content), re.MULTILINE):
                await asyncio.sleep(0.02)

        async with app.run_test(size=(80, 24)) as pilot, asyncio.timeout(120):
            await shows("a.test:443")
            await pilot.press("a")
            await shows("no request is chosen")
            await pilot.press("down")
            for number in range(15):
                rig.fetch(f"host{number}.test", port=80)
            await shows(r"↑\d+ more[\s\S]*^> .*a.test:443/\[bold\]x")
            await app.on_burst(Burst([Key(each, each) for each in "add"]))
            await pilot.pause()
            assert rig.fetch("a.test").status == 403
            await pilot.press("a")
            await shows("added: allow a.test")

    rig.fetch("a.test", "/[bold]x")
    asyncio.run(use(Top(Board(interval=0.1), View())))
    assert (rig.fetch("a.test").status, rig.fetch("host14.test", port=80).status) == (200, 403)
