"""The asyncio classes against those that they are made from."""

import asyncio
import inspect
import queue
import threading
from unittest.mock import Mock

import pytest

import sbx
from sbx import api


def calls(kind):
    methods = inspect.getmembers(kind, inspect.isfunction)
    return {name: inspect.signature(each).parameters for name, each in methods if not name.startswith("_")}


@pytest.mark.parametrize(
    ("plain", "awaited", "only_plain"),
    [
        (sbx.Client, sbx.AsyncClient, {"attempt", "trial"}),
        (sbx.Sandbox, sbx.AsyncSandbox, set()),
        (sbx.Files, sbx.AsyncFiles, set()),
        (sbx.RunningCommand, sbx.AsyncRunningCommand, {"close"}),
    ],
)
def test_both_have_the_same_calls_with_the_same_parameters(plain, awaited, only_plain):
    assert calls(awaited) == {name: each for name, each in calls(plain).items() if name not in only_plain}
    assert all(inspect.iscoroutinefunction(getattr(awaited, name)) for name in calls(awaited))


@pytest.mark.parametrize("call", ["create", "fork"])
def test_a_cancelled_call_removes_what_it_made(call, monkeypatch):
    cancelled, removed = threading.Event(), queue.Queue()
    made = Mock(id="made", error=None)

    def make(*_, **__):
        cancelled.wait()
        return [made] if call == "fork" else made

    monkeypatch.setattr(api.lifecycle, call, make)
    monkeypatch.setattr(sbx.Sandbox, "remove", lambda box, **how: removed.put((box.id, how)))

    async def cancel():
        client = sbx.AsyncClient()
        parent = sbx.AsyncSandbox(sbx.Sandbox(client.sync, "parent", "parent"))
        task = asyncio.create_task(parent.fork(share_memory=True) if call == "fork" else client.create())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(cancel())
    assert removed.get(timeout=60) == ("made", {"force": True, "purge": True})
