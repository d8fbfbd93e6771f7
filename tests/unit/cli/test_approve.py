"""`sbx approve` and the keys of `sbx top`, against the real proxy and policy in this process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

from sbx.base.errors import SbxError
from sbx.cli.top import Board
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
    board = Board()
    rig.fetch("a.test", "/[bold]x")
    board.refresh()
    with pytest.raises(SbxError, match="no request is chosen"):
        board.press(["a"])
    board.press(["\x1b[B"])
    for number in range(15):
        rig.fetch(f"host{number}.test", port=80)
    board.refresh()
    console = Console(width=100, color_system=None)
    with console.capture() as screen:
        console.print(board.render(20))
    assert len(screen.get().splitlines()) <= 20
    assert [line for line in screen.get().splitlines() if line[:1] == ">" and "a.test:443/[bold]x" in line]
    board.press(list("add"))
    assert rig.fetch("a.test").status == 403
    board.press(["a"])
    assert board.message == "added: allow a.test"
