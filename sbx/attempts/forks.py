"""The two kinds of fork of a trial's prepared machine: an attempt's, and a judge's."""

import contextlib
import time
from collections.abc import Callable

from sbx.agents import records
from sbx.attempts.record import Attempt, Trial
from sbx.audit.log import note
from sbx.egress.trust import authority_path
from sbx.errors import SbxError
from sbx.mcp.grants import grants_path
from sbx.provision import forking, removal
from sbx.provision.rules import deny_everything, set_rules
from sbx.secrets import grants
from sbx.secrets.git_signing import SigningGrant
from sbx.state import store
from sbx.state.container import Container
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line
from sbx.vm import host
from sbx.workspace.record import Workspace


def base_of(trial: Trial) -> SandboxRecord:
    if not (base := store.lookup(trial.base_id or trial.base)):
        raise SbxError(f'the prepared sandbox "{trial.base}" is gone', "discard the trial, and try again")
    return base


def judge_name(attempt: Attempt) -> str:
    return f"{attempt.sandbox}-check"


def _fork(
    trial: Trial,
    name: str,
    restrict: Callable[[SandboxRecord], None],
    grant: bool,
    owner: contextlib.ExitStack | None = None,
) -> SandboxRecord:
    if left := store.lookup(name):  # by a runner that died
        removal.remove(left, purge=True)

    def held(child: SandboxRecord) -> None:
        child.holds_writes = True
        restrict(child)

    base = base_of(trial)
    while not host.has_memory_for(base.memory // 4):
        time.sleep(1)
    # By its id, in case the user has taken another snapshot with that label.
    ((child, error),) = forking.fork(
        base, [name], trial.snapshot, grant, owner, share_memory=True, restrict=held
    )
    if error:
        raise error
    return child


def _drop_agents(child: SandboxRecord, but: str | None) -> None:
    agents = records.prepared(child)
    kept = agents[but].key if but else None
    for name, prepared in agents.items():
        if name != but:
            set_rules(child, f"profile:{name}")
            if prepared.key not in (None, kept) and grants.revoke(child, str(prepared.key)):
                note(child, "secret", event="revoked", secret=prepared.key)
    with records.SandboxAgents.editing(child) as roster:
        roster.agents = {name: each for name, each in agents.items() if name == but}


def for_attempt(trial: Trial, attempt: Attempt) -> SandboxRecord:
    """It has the prepared machine's grants, and no other agent's key."""

    def restrict(child: SandboxRecord) -> None:
        _drop_agents(child, but=attempt.agent)
        child.agent = attempt.agent
        if key := records.prepared(child)[attempt.agent].key:
            grants.renew(child, key)
        # Whatever ran in the prepared machine may have loaded its CA for good.
        if not (GuestHooks.file(child).exists() or Container.of(child).source):
            authority_path(child).unlink(missing_ok=True)
        with Workspace.editing(child) as workspace:
            workspace.subject = one_line(trial.task.strip().partition("\n")[0], 200)

    return _fork(trial, attempt.sandbox, restrict, grant=True)


def for_judge(trial: Trial, attempt: Attempt, owner: contextlib.ExitStack) -> SandboxRecord:
    """It has no secret and no MCP server, and goes when `owner` closes."""

    def restrict(child: SandboxRecord) -> None:
        _drop_agents(child, but=None)
        for name in grants.revoke_all(child):
            note(child, "secret", event="revoked", secret=name)
        grants_path(child).unlink(missing_ok=True)
        (child.folder / SigningGrant.NAME).unlink(missing_ok=True)
        if not trial.check_network:
            deny_everything(child)

    return _fork(trial, judge_name(attempt), restrict, grant=trial.check_network, owner=owner)
