"""Requests that wait for the user's answer or were just refused, and each sandbox's traffic."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import msgspec

from sbx.api.routing import forwarded
from sbx.control import client, messages
from sbx.control.status import memory_used, state_of
from sbx.errors import NotRunningError, SbxError
from sbx.policy.approvals import Item
from sbx.state import store
from sbx.state.sandbox import SandboxRecord

_ORDER = ("held", "unanswered", "denied")

How = Literal["once", "always", "deny"]


class Pending(msgspec.Struct):
    sandbox_id: str
    sandbox: str
    item: Item


class Traffic(msgspec.Struct):
    """Totals count from the start of the sandbox's supervisor."""

    id: str
    name: str
    state: str
    memory: int = 0
    allowed: int = 0
    denied: int = 0
    held: int = 0
    sent: int = 0
    received: int = 0
    problem: str = ""


class Activity(msgspec.Struct):
    sandboxes: list[Traffic]
    # What is held comes first, then the newest.
    requests: list[Pending]


@forwarded
def activity(name: str | None = None, *, timeout: float = 5) -> Activity:
    """Of all sandboxes, or of one. One that hangs delays no other, and has the state "no answer"."""
    sandboxes = store.sandboxes() if name is None else [store.require(name)]
    with ThreadPoolExecutor(max(len(sandboxes), 1)) as pool:
        found = list(pool.map(lambda each: _ask(each, timeout), sandboxes))
    requests = [Pending(traffic.id, traffic.name, item) for traffic, items in found for item in items]
    requests.sort(key=lambda each: (_ORDER.index(each.item.state), -each.item.time))
    return Activity([traffic for traffic, _ in found], requests)


def _ask(sandbox: SandboxRecord, timeout: float) -> tuple[Traffic, list[Item]]:
    try:
        traffic = Traffic(sandbox.id, sandbox.name, state_of(sandbox), memory_used(sandbox))
    except (SbxError, OSError) as error:
        traffic = Traffic(sandbox.id, sandbox.name, "unknown", problem=str(error))
    try:
        status = client.send(sandbox, messages.GetPolicyStatus(), timeout=timeout)
    except NotRunningError:
        return traffic, []
    except (SbxError, OSError) as error:
        silent = f'the supervisor of "{sandbox.name}" does not answer'
        return Traffic(sandbox.id, sandbox.name, "no answer", problem=getattr(error, "message", silent)), []
    held, problem = sum(item.state == "held" for item in status.items), status.problem or traffic.problem
    return msgspec.structs.replace(traffic, held=held, problem=problem, **status.totals), status.items


@forwarded
def answer(request: Pending, how: How) -> bool:
    """Returns whether the guest was still waiting. Otherwise an approval applies when it is sent again."""
    message = messages.AnswerApproval(request.item.id, how)
    return client.send(store.require(request.sandbox_id), message, timeout=30) == "released"
