"""The calls that a client makes for itself, besides the user's. They run on the serving side."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import msgspec

from sbx.agents.model_access import offer_environment
from sbx.audit import chain
from sbx.audit.log import AuditLog, note
from sbx.base import events, files, paths, process
from sbx.base.errors import NotFoundError, NotRunningError, SbxError
from sbx.base.files import SandboxDocument
from sbx.base.units import Mode, checked_name
from sbx.lifecycle import identity, listing, removal
from sbx.lifecycle import reconcile as lifecycle_reconcile
from sbx.lifecycle.reconcile import reconcile
from sbx.mcp.grants import McpGrants, grants_path
from sbx.policy.store import PolicyFile
from sbx.project.applied import Applied, follows_a_file
from sbx.sandbox import client, origin, store, wire
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import for_clients
from sbx.sandbox.step import Spec
from sbx.secrets import bindings, grants
from sbx.tasks import record as trials
from sbx.tasks.record import TrialInfo, info_of
from sbx.vm.records import Machine
from sbx.vm.status import state_of
from sbx.workspace.record import Workspace


class Description(msgspec.Struct, kw_only=True):
    id: str
    name: str
    created: float
    workspace: Mode
    primary: bool
    agent: str | None
    parent: str | None = None
    # The sbx.toml that it follows, if it follows any.
    project_file: str | None = None
    hide: list[str]
    guest_root: str
    # Where its project is on the machine that made it, and that machine's key for it.
    path: str
    key: str | None
    running: bool
    lent: list[str]


class TrialDescription(msgspec.Struct, kw_only=True):
    id: str
    path: str
    key: str
    branch: str | None
    # By the attempt's number.
    commits: dict[str, str]
    lent: list[str]


class _Received(SandboxDocument):
    """How far each stub's audit trail has been copied into the sandbox's."""

    NAME: ClassVar[str] = "received.json"

    last: dict[str, int] = {}
    # The numbers here of the calls that have no outcome yet.
    calls: dict[str, int] = {}


def _client_folder() -> Path:
    return paths.private(paths.private(origin.top()) / store.project_root().parents[1].name)


@for_clients("client.set_global_rules")
def set_global_rules(rules: PolicyFile) -> None:
    path = _client_folder() / "policy.json"
    with contextlib.suppress(SbxError):
        if PolicyFile.load_or_new(path) == rules:
            return
    rules.save(path)
    for sandbox in store.sandboxes():
        if origin.client_folder(sandbox.project) == path.parent:
            try:
                client.reload(sandbox)
            except SbxError as error:
                events.warn(error)


@for_clients("client.set_personal_files")
def set_personal_files(agent: str, upload: IO[bytes]) -> None:
    """`upload` is a tar archive of them."""
    folder = paths.private(_client_folder() / "personal") / checked_name(agent)
    with files.locked(folder.with_name(".lock")), files.staging_folder(folder) as draft:
        process.run(["tar", "-xm", "-C", draft], input=upload.read())
        shutil.rmtree(folder, ignore_errors=True)


@for_clients("client.prepare")
def prepare(variables: dict[str, str]) -> None:
    """Before a sandbox is made or run. `variables` are those that choose an agent's model."""
    from sbx.supervisor import unit

    os.environ.update(variables)
    if unit.available() and not unit.lingers():
        events.warn(
            "on that machine, sandboxes suspend when your last connection ends; "
            "`loginctl enable-linger` there keeps them running"
        )


@for_clients("client.describe")
def describe(name: str | None) -> Description:
    sandbox = store.require(name)
    source = origin.of(sandbox.project)
    shared = {key: getattr(sandbox, key) for key in Description.__struct_fields__ if hasattr(sandbox, key)}
    return Description(
        **shared,
        path=source.path if source else sandbox.project,
        key=Path(sandbox.project).parent.name if source else None,
        project_file=Applied.of(sandbox).text if follows_a_file(sandbox) else None,
        running=state_of(sandbox) in ("running", "paused"),
        lent=grants.lent(sandbox),
    )


@for_clients("client.listed")
def listed(name: str) -> dict[str, Any] | None:
    """As `sbx ls` has it, if it exists."""
    try:
        return dict(wire.to_builtins(listing.info_of(store.require(name))))
    except NotFoundError:
        return None


@for_clients("client.reserve_primary")
def reserve_primary(name: str) -> None:
    """Give the project's own sandbox this name, since a pod cannot know which others are taken."""
    with store.catalogue_lock():
        if store.lookup(name) is None:
            project = str(store.project_root())
            SandboxRecord(id=store.new_id(), name=checked_name(name), project=project, primary=True).store()


@for_clients("client.removed_size")
def removed_size(name: str) -> int | None:
    """The space that it takes in the trash. None if it is not there."""
    return next((files.total_size([each.folder]) for each in removal.matching_in_trash(name)), None)


@for_clients("client.restore_removed")
def restore_removed(which: str, name: str) -> None:
    """Bring a pod's sandbox back under this name."""
    if sandbox := store.lookup(which):  # `rm` could not reach the pod, so it still has its grants
        removal.remove(sandbox)
    if (sandbox := removal.restore(which)).name != name:
        identity.rename(sandbox, name)


@for_clients("client.workspace")
def workspace(sandbox_id: str) -> tuple[Workspace, int]:
    """With the number of its rollbacks."""
    sandbox = store.require(sandbox_id)
    return Workspace.of(sandbox), Machine.of(sandbox).rollbacks


@for_clients("client.set_pulled")
def set_pulled(sandbox_id: str, pulled: dict[str, dict[str, str]]) -> None:
    """By repository, the branches that the client has. Their commits must be in the project's copy."""
    with Workspace.editing(store.require(sandbox_id)) as record:
        for each in record.repositories:
            each.pulled = pulled.get(each.path, each.pulled)


@for_clients("client.follow_project_file")
def follow_project_file(sandbox_id: str, text: str) -> None:
    if follows_a_file(sandbox := store.require(sandbox_id)) and not Applied.of(sandbox).is_only(text):
        reconcile(sandbox, Spec(project_file=text, start=False))


@for_clients("client.set_grants")
def set_grants(sandbox_id: str, revoked: list[str], servers: McpGrants | None) -> bool:
    """Also takes the call's loans as the present values of those that it has. Returns whether it runs."""
    sandbox = store.require(sandbox_id)
    for name in grants.lent(sandbox):
        if name in revoked:
            grants.revoke(sandbox, name)
            note(sandbox, "secret", event="revoked", secret=name)
        elif name in bindings.held_loans():
            grants.grant(sandbox, name)
    if servers and origin.client_folder(sandbox.project):
        servers.save(grants_path(sandbox))
    client.reload(sandbox)
    with contextlib.suppress(NotRunningError):
        offer_environment(sandbox)
    return state_of(sandbox) in ("running", "paused")


@for_clients("client.add_records")
def add_records(sandbox_id: str, source: str, records: list[dict[str, Any]]) -> None:
    """Those that have come before are skipped."""
    sandbox = store.require(sandbox_id)
    with _Received.editing(sandbox) as received, AuditLog(sandbox.id, sandbox.name) as log:
        for record in (each for each in records if each["n"] > received.last.get(source, 0)):
            fields = {
                key: record[key] for key in record if key not in ("n", "time", "kind", "generation", "hash")
            }
            if "request" in fields:
                fields["request"] = received.calls.pop(f"{source} {fields['request']}", 0)
            number = log.append(record["kind"], fields | {"client_time": record["time"]})
            if record["kind"] == "mcp" and fields.get("decision") == "allow":
                received.calls[f"{source} {record['n']}"] = number
            received.last[source] = record["n"]


@for_clients("client.trail_files")
def trail_files(sandbox_id: str) -> list[str]:
    return [each.name for each in chain.trails_dir().glob(f"{checked_name(sandbox_id)}/[!.]*")]


@for_clients("client.trail_file")
def trail_file(sandbox_id: str, name: str) -> Iterator[bytes]:
    yield (chain.trails_dir() / checked_name(sandbox_id) / checked_name(name)).read_bytes()


@for_clients("client.find_trial")
def find_trial(trial_id: str | None) -> TrialDescription:
    trial = trials.find(trial_id)
    base, source = store.lookup(trial.base_id or ""), origin.of(trial.project)
    return TrialDescription(
        id=trial.id,
        path=source.path if source else trial.project,
        key=Path(trial.project).parent.name,
        branch=trial.branch,
        commits={str(each.number): each.result.commit for each in trial.attempts if each.result},
        lent=grants.lent(base) if base else [],
    )


@for_clients("client.trial_info")
def trial_info(trial_id: str) -> TrialInfo:
    return info_of(trials.by_id(trial_id))


@for_clients("client.cancel_trial")
def cancel_trial(trial_id: str) -> None:
    from sbx.tasks import runner

    runner.cancel(trials.by_id(trial_id))


@for_clients("client.temporary_forks")
@contextlib.contextmanager
def temporary_forks(
    name: str, copies: list[str] | int, snapshot: str | None, inherit_grants: bool, share_memory: bool
) -> Iterator[list[dict[str, Any]]]:
    copies = copies if isinstance(copies, int) else list(map(checked_name, copies))
    with contextlib.ExitStack() as owner:
        made = lifecycle_reconcile.fork(
            store.require(name), copies, snapshot, inherit_grants, owner, share_memory
        )
        yield [{"id": child.id, "name": child.name, "error": error} for child, error in made]
