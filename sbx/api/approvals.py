"""Requests that wait for the user's answer or were just refused, and each sandbox's traffic."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import msgspec

from sbx.control.routing import forwarded
from sbx.errors import NotRunningError, SbxError, UsageError
from sbx.policy.approvals import Item
from sbx.policy.calls import answer_approval, policy_status
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line
from sbx.vm.status import memory_used, state_of

FILE = "file"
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


@forwarded("approvals.activity", cluster="activity")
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
        status = policy_status.using(timeout=timeout)(sandbox)
    except NotRunningError:
        return traffic, _held_files(sandbox)
    except (SbxError, OSError) as error:
        silent = f'the supervisor of "{sandbox.name}" does not answer'
        return Traffic(sandbox.id, sandbox.name, "no answer", problem=getattr(error, "message", silent)), []
    items = status.items + _held_files(sandbox)
    held, problem = sum(item.state == "held" for item in items), status.problem or traffic.problem
    return msgspec.structs.replace(traffic, held=held, problem=problem, **status.totals), items


def _held_files(sandbox: SandboxRecord) -> list[Item]:
    from sbx.workspace.sync.record import SyncState

    try:
        held = [each for each in SyncState.of(sandbox).held if not each.is_answered(sandbox)]
    except SbxError:
        return []
    return [
        Item(
            id=each.id,
            state="held",
            kind=FILE,
            summary=str(each),
            time=each.time,
            reason=one_line(each.why),
            digest=each.new,
        )
        for each in held
    ]


@forwarded("approvals.patch")
def patch(request: Pending) -> str:
    """What approving a change to a file would do."""
    from sbx.provision import held_changes

    if request.item.kind != FILE:
        raise UsageError(f"{request.item.id} is no change to a file", "`sbx approve --json` describes it")
    return held_changes.patch(store.require(request.sandbox_id), request.item.id)


@forwarded("approvals.answer")
def answer(request: Pending, how: How) -> bool:
    """Returns whether the guest was still waiting. Otherwise an approval applies when it is sent again."""
    if request.item.kind == FILE:
        from sbx.provision import held_changes

        if how == "always":
            raise UsageError("each change to a file is approved by itself", "leave out --always")
        held_changes.answer(store.require(request.sandbox_id), request.item.id, how == "once")
        return True
    return answer_approval(store.require(request.sandbox_id), request.item.id, how)
