"""What the API's calls do when their sandbox is on another machine. Their marks name these handlers."""

import contextlib
import inspect
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sbx.base import events
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.mcp.grants import McpGrants
from sbx.mcp.step import McpStep
from sbx.ports.step import PortStep
from sbx.project.applied import Applied
from sbx.remote import creation, inheritance, loans, mirror, served, stubs  # noqa: F401 (creation has more handlers)
from sbx.remote.connection import Server, key_of
from sbx.remote.host import Call, send_rules
from sbx.remote.operations import host_at
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import HANDLERS, handler, route_of
from sbx.secrets import grants
from sbx.vm.records import Machine
from sbx.workspace import discovery, trees
from sbx.workspace.clone import pull
from sbx.workspace.guest_scripts import TransferLimit
from sbx.workspace.record import Workspace

# The calls that can change what a project's tasks inherit from its sandbox.
_FOR_TASKS_TOO = (
    *("policy.add", "policy.accept", "policy.remove", "policy.set_presets"),
    *(
        "secrets.revoke",
        "secrets.grant",
        "mcp.declassify",
        "lifecycle.ensure",
        "lifecycle.remove",
        "storage.restore",
    ),
)


def dispatch(address: str, function: Any, args: Any, options: Any) -> Any:
    route = route_of(function)
    if route.machine_only and address.startswith("k8s:"):
        raise UsageError(
            f"{route.machine_only} is not possible on Kubernetes, where each sandbox is alone in a pod",
            "use a machine for that: --host ssh://HOST, or --host local",
        )
    arguments = inspect.signature(function).bind(*args, **options).arguments
    call = Call(host_at(address), function, dict(arguments))
    if route.name not in _FOR_TASKS_TOO or arguments.get("everywhere"):
        return HANDLERS[route.via](call)
    with inheritance.passing_on(call.host, call.target):
        return HANDLERS[route.via](call)


def _stub(call: Call) -> SandboxRecord:
    return stubs.find(call.server(), call.target)


@handler("forward")
@handler("with_loans")
def forward(call: Call) -> Any:
    return call.there()


@handler("waking")
def waking(call: Call) -> Any:
    """It may start the sandbox, which then needs its secrets, servers and ports."""
    stubs.connect(stub := _stub(call))
    result = call.there()
    stubs.connect(stub)
    return result


@handler("on_stub")
def on_stub(call: Call) -> Any:
    stub = _stub(call)
    client.warm_up(stub)
    try:
        return call.changed(name=stub.id).here()
    finally:
        with contextlib.suppress(SbxError):  # they go with the next call
            stubs.send_records(call.server(), stub)


@handler("on_known_stub")
def on_known_stub(call: Call) -> Any:
    """It only reads the stub, so the other machine is not asked if the stub can be found without it."""
    known = [each for each in stubs.on_host(call.host.address) if call.target == stubs.remote_id(each)]
    return call.changed(name=(known[0] if known else _stub(call)).id).here()


@handler("on_own_stub")
def on_own_stub(call: Call) -> Any:
    stubs.require_own(_stub(call))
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
        stubs.send_records(call.server(), _stub(call))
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
    before = stubs.on_host(call.host.address)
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
    known = stubs.on_host(call.host.address)
    for stub in known:
        if call.target in (stub.name, stubs.remote_id(stub)):
            with contextlib.suppress(SbxError):
                stubs.send_records(call.server(wake=False), stub)
    result = call.there()
    for stub in known:
        if call.target in (None, stub.name, stubs.remote_id(stub)):
            stubs.forget_if_gone(call.host, stub)
    return result


@handler("fork")
def fork(call: Call) -> list[Any]:
    server, parent = call.server(), _stub(call)
    offered = loans.offer(server.address, loans.held_by(parent))
    afterwards = contextlib.ExitStack()
    if owner := call.arguments.get("owner"):
        owner.enter_context(afterwards)
    made = call.on(server.using(loans=offered))
    for each in made:
        found = server.call(served.describe, each.id)
        stub = stubs.record(server.address, found)
        if owner:
            afterwards.callback(stubs.forget_if_gone, call.host, stub)
        loans.record(stub, offered, found.lent)
        McpStep().fork(parent, stub, call.arguments.get("inherit_grants", False))
        stubs.connect(stub)
    return list(made)


@handler("grant_secrets")
def grant_secrets(call: Call) -> None:
    stub, names = _stub(call), call.arguments["secrets"]
    loans.allow(call.host.address, names)
    offered = loans.offer(call.host.address, names)
    for name in names:
        grants.grantable(name, use_environment=True)
    try:
        call.on(call.server().using(loans=offered))
    finally:
        loans.record(stub, offered, call.server().call(served.describe, call.target).lent)
        stubs.connect(stub)


@handler("revoke_secrets")
def revoke_secrets(call: Call) -> None:
    stub, address = _stub(call), call.host.address
    for name in call.arguments["secrets"]:
        grants.withdraw(stub, name)
        if name in loans.allowed(address) and all(each.host != address for each in grants.holders(name)):
            loans.disallow(name, address)
            events.notice(f'{address} may no longer hold the secret "{name}"')
    call.there()
    client.reload(stub)


@handler("cut_off")
def cut_off(call: Call) -> None:
    grants.revoke_all(stub := _stub(call))
    McpStep().withdraw(stub)
    with store.editing(stub) as stored:
        stored.is_cut_off = True
        Applied.file(stub).unlink(missing_ok=True)
    client.reload(stub)
    call.there()


@handler("declassify")
def declassify(call: Call) -> Any:
    result = call.there()
    if McpGrants.file(stub := _stub(call)).exists():
        client.reload(stub)
    return result


def _receive(source: trees.HostRepository, pieces: Iterable[bytes], commit: str) -> None:
    """Into the scratch repository. This machine checks the pack as it would any guest's."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
        raise SbxError(f"the other machine sent {commit!r} for a commit", "install the same sbx on both")
    limit = TransferLimit()
    with tempfile.TemporaryFile(dir=source.scratch.git_dir) as pack:
        for piece in pieces:
            limit.spend(pack.write(piece))
        pack.seek(0)
        source.scratch.index_pack(pack, "--fsck-objects" if source.partial else "--strict")
    source.scratch("rev-parse", "--verify", f"{commit}^{{commit}}")


def _with_workspace(server: Server, name: str | None) -> SandboxRecord:
    stub = stubs.find(server, name)
    if stub.workspace == "none":
        return stub
    stubs.require_own(stub)
    theirs, rollbacks = server.call(served.workspace, stubs.remote_id(stub))
    Machine(rollbacks=rollbacks).store(stub)
    with Workspace.editing(stub) as record:
        if theirs.branch and not record.branch:
            here = {each.path: each for each in discovery.discover(stub).repositories}
            record.repositories = []
            for each in theirs.repositories:
                if each.path not in here:
                    raise SbxError(f"{stub.project}/{each.path} is no longer a repository", "put it back")
                record.repositories.append(own := here[each.path])
                with trees.open_repository(stub, own) as source:
                    pack = server.call(mirror.first_files, stubs.remote_id(stub), each.path)
                    _receive(source, pack, str(each.sent))
                    own.sent, own.start = each.sent, source.scratch.resolve(f"{each.sent}^")
                    source.keep(str(each.sent))
        record.branch, record.subject = theirs.branch, theirs.subject
    return stub


@handler("review_work")
def review(call: Call) -> Any:
    return call.changed(name=_with_workspace(call.server(), call.target).id).here()


@handler("exchange_work")
def exchange(call: Call) -> Any:
    """`pull` and `push`. The other machine then learns what this one has, and so what is not pulled yet."""
    server = call.server()
    stub = _with_workspace(server, call.target)
    try:
        return call.changed(name=stub.id).here()
    finally:
        try:
            if stub.workspace == "clone":
                mirror.send_settings(server, stub)
                mirror.send_project(server, Path(stub.project), stubs.hidden(stub))
                pulled = {each.path: each.pulled for each in Workspace.of(stub).repositories}
                server.call(served.set_pulled, stubs.remote_id(stub), pulled)
            stubs.send_records(server, stub)
        except SbxError as error:
            events.warn(f"{server.address} will still count this work as not pulled: {error.message}")


@handler("accept_attempt")
def accept(call: Call) -> str:
    number = call.arguments["number"]
    server, trial_id = call.host.attempt(call.arguments["trial"], number)
    trial, path, key, _ = server.call(served.find_trial, trial_id)
    if key != key_of(path):
        raise SbxError(f"trial {trial.id} was started on another machine", "accept it there")
    planned = SandboxRecord(id="planned", name="planned", project=path, workspace="clone")
    commit = next(
        (each.result.commit for each in trial.attempts if each.number == number and each.result), ""
    )
    expect = call.arguments.get("expect")
    branch = call.arguments.get("branch") or trial.branch or f"sbx-try/{trial.id}"
    ref = f"refs/heads/{branch}"
    with mirror.open_original(Path(path), discovery.discover(planned).repositories[0]) as source:
        is_checked_out = source.real.maybe("symbolic-ref", "-q", "HEAD") == ref
        if (is_checked_out or source.refs.get(ref, commit) != commit) and trial.branch is None:
            raise AlreadyExistsError(f"there is a branch {branch} already", "name another with --branch")
        call.changed(trial=trial.id, expect=expect or commit or None).there()
        if expect and not commit.startswith(expect.strip().lower()):
            raise SbxError(f"attempt {number} is {commit[:10]}, not {expect[:10]}", "`sbx try ls` lists them")
        if ref not in source.refs:
            start = trial.repository.start if trial.repository else None  # git may have pruned it here
            known = [*source.tips[:1000], *source.existing([start])]
            _receive(source, server.call(mirror.result, trial.id, number, known), commit)
            pull.add_branch(source, ref, commit, "sbx try accept")
    return branch
