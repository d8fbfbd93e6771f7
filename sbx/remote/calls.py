"""What the API's calls do when their sandbox is on another machine. Their marks name these handlers."""

import contextlib
import inspect
from typing import Any

from sbx import events
from sbx.audit.log import note
from sbx.control import client
from sbx.control.routing import HANDLERS, handler, route_of
from sbx.errors import NotFoundError, SbxError
from sbx.mcp.grants import grants_path
from sbx.provision.steps.mcp import McpStep
from sbx.provision.steps.ports import PortStep
from sbx.remote import (
    creating,
    hosts,
    lending,
    served,
    stubs,
    work,  # noqa: F401 (registers its handlers)
)
from sbx.remote.host import Call, send_rules
from sbx.secrets import grants
from sbx.state import store
from sbx.state.sandbox import SandboxRecord


def dispatch(address: str, function: Any, args: Any, options: Any) -> Any:
    arguments = inspect.signature(function).bind(*args, **options).arguments
    return HANDLERS[route_of(function).via](Call(hosts.at(address), function, dict(arguments)))


def _stub(call: Call) -> SandboxRecord:
    return stubs.find(call.host.server(call.target), call.target)


@handler("forward")
def forward(call: Call) -> Any:
    return call.there()


@handler("waking")
def waking(call: Call) -> Any:
    """It may start the sandbox, which then needs its secrets, servers and ports."""
    stubs.accompany(stub := _stub(call))
    result = call.there()
    stubs.accompany(stub)
    return result


@handler("with_loans")
def with_loans(call: Call) -> Any:
    """It may start an attempt's machine, which then needs the trial's secrets."""
    return call.host.forward_with_loans(call)


@handler("on_stub")
def on_stub(call: Call) -> Any:
    stub = _stub(call)
    client.warm_up(stub)
    try:
        return call.changed(name=stub.id).here()
    finally:
        with contextlib.suppress(SbxError):  # they go with the next call
            stubs.send_records(call.host.server(call.target), stub)


@handler("on_own_stub")
def on_own_stub(call: Call) -> Any:
    if not stubs.is_own(stub := _stub(call)):
        raise creating.foreign(stub)
    return on_stub(call)


@handler("on_stub_if_any")
def on_stub_if_any(call: Call) -> Any:
    """For questions about a sandbox that may not exist yet."""
    try:
        name = _stub(call).id
    except NotFoundError:
        name = ""
    return call.changed(name=name).here()


@handler("with_records")
def with_records(call: Call) -> Any:
    """It reads the audit trail."""
    with contextlib.suppress(NotFoundError):
        stubs.send_records(call.host.server(call.target), _stub(call))
    return call.there()


@handler("rules")
def rules(call: Call) -> Any:
    """Global rules are this machine's, and hold for its sandboxes everywhere."""
    if not call.arguments.get("everywhere"):
        return call.there()
    result = call.here()
    for server in call.host.servers():
        send_rules(server)
    return result


@handler("list_sandboxes")
def list_sandboxes(call: Call) -> Any:
    before = [each for each in store.stubs() if each.host == call.host.address]
    found = call.there()
    for stub in before:
        if all(each.id != stubs.remote_id(stub) for each in found):
            stubs.forget_if_gone(call.host, stub)
    return found


@handler("inspect_sandbox")
def inspect_sandbox(call: Call) -> Any:
    return call.there() | PortStep().describe(_stub(call)) | {"host": call.host.address}


@handler("overview")
def overview(call: Call) -> Any:
    return [f"It runs on {call.host.address}.", *call.there(), *PortStep().overview(_stub(call))]


@handler("rename")
def rename(call: Call) -> None:
    sandbox_id = stubs.remote_id(_stub(call))
    call.there()
    stubs.find(call.host.server(sandbox_id), sandbox_id)


@handler("remove")
def remove(call: Call) -> Any:
    known = [each for each in store.stubs() if each.host == call.host.address]
    for stub in known:
        if call.target in (stub.name, stubs.remote_id(stub)):
            with contextlib.suppress(SbxError):
                stubs.send_records(call.host.server(call.target, wake=False), stub)
    result = call.there()
    for stub in known:
        if call.target in (None, stub.name, stubs.remote_id(stub)):
            stubs.forget_if_gone(call.host, stub)
    return result


@handler("fork")
def fork(call: Call) -> list[Any]:
    server, given = call.host.whole("A fork"), call.arguments
    parent, inherit = stubs.find(server, call.target), given.get("inherit_grants", False)
    loans = lending.loans(server.address, lending.held_by(parent))
    if (owner := given.get("owner")) is None:
        made = call.there(loans=loans)
    else:
        how = (given["copies"], given.get("snapshot"), inherit, given.get("share_memory", False))
        forks = server.using(loans=loans).call(served.temporary_forks, stubs.remote_id(parent), *how)
        owner.enter_context(afterwards := contextlib.ExitStack())
        made = call.as_result(owner.enter_context(forks))
    for each in made:
        found = server.call(served.describe, each.id)
        stub = stubs.record(server.address, found)
        if owner is not None:
            afterwards.callback(stubs.forget_if_gone, call.host, stub)
        lending.settle(stub, loans, found.lent)
        McpStep().fork(parent, stub, inherit)
        stubs.accompany(stub)
    return list(made)


@handler("grant_secrets")
def grant_secrets(call: Call) -> None:
    stub, names = _stub(call), call.arguments["secrets"]
    lending.allow(call.host.address, names)
    loans = lending.loans(call.host.address, names)
    for name in names:
        grants.grantable(name, use_environment=True)
    try:
        call.there(loans=loans)
    finally:
        taken = call.host.server(call.target).call(served.describe, call.target).lent
        lending.settle(stub, loans, taken)
        stubs.accompany(stub)


@handler("revoke_secrets")
def revoke_secrets(call: Call) -> None:
    stub, address = _stub(call), call.host.address
    for name in call.arguments["secrets"]:
        if grants.revoke(stub, name):
            note(stub, "secret", event="revoked", secret=name)
        if name in lending.allowed(address) and all(each.host != address for each in grants.holders(name)):
            lending.disallow(name, address)
            events.notice(f'{address} may no longer hold the secret "{name}"')
    call.there()
    client.reload(stub)


@handler("declassify")
def declassify(call: Call) -> Any:
    result = call.there()
    if grants_path(stub := _stub(call)).exists():
        client.reload(stub)
    return result
