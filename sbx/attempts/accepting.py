"""Bringing one attempt home, and sending the actions that the user approves."""

from sbx.attempts import record, results, runner
from sbx.attempts.record import Attempt, Trial
from sbx.audit.actions import Ledger
from sbx.audit.log import note
from sbx.errors import AlreadyExistsError, SbxError, UsageError
from sbx.policy.calls import send_action
from sbx.provision import power
from sbx.provision.steps.secrets import offer_environment
from sbx.state import store
from sbx.vm.status import state_of
from sbx.workspace import pull


def place(trial: Trial, attempt: Attempt, branch: str | None) -> str:
    """Put its commit on a new branch, and end the other attempts. Repeating that changes nothing."""
    assert attempt.result
    commit = attempt.result.commit
    with record.editing(trial.id) as stored, results.opened(trial) as source:
        if stored.accepted not in (None, attempt.number):
            raise SbxError(
                f"attempt {stored.accepted} was accepted already",
                "only one attempt of a trial can be accepted",
            )
        name = branch or stored.branch or f"sbx-try/{trial.id}"
        ref = f"refs/heads/{name}"
        if name.startswith("-") or name == "HEAD" or source.real.maybe("check-ref-format", ref) is None:
            raise UsageError(f"{name!r} is not a valid branch name", "write it like fix-dates")
        if (tip := source.refs.get(ref)) is None:
            if source.real.maybe("symbolic-ref", "-q", "HEAD") == ref:
                raise AlreadyExistsError(f"{name} is checked out", "name another with --branch")
            pull.add_branch(source, ref, commit, "sbx try accept")
        elif tip != commit and name != stored.branch:
            raise AlreadyExistsError(f"there is a branch {name} already", "name another with --branch")
        if stored.accepted is None and (sandbox := store.lookup(attempt.sandbox_id or "")):
            note(sandbox, "pull", branches=[name], applied=False, commit=commit)
        stored.accepted, stored.branch = attempt.number, name
    runner.cancel(trial)
    return name


def send(attempt: Attempt, digests: list[str]) -> None:
    """In order, up to the first that does not succeed: later ones may build on it."""
    sandbox = store.require(attempt.sandbox_id)
    ledger, was_stopped = Ledger(sandbox), state_of(sandbox) == "stopped"
    try:
        for digest in (each for each in digests if not ledger.outcome(each)):
            power.start(sandbox)
            offer_environment(sandbox)
            try:
                send_action(sandbox, digest)
            except SbxError as error:
                if ledger.outcome(digest):
                    return
                raise SbxError(f"action {digest[:12]} was not sent: {error.message}", error.hint) from None
            if (outcome := ledger.outcome(digest)) is None or outcome.state != "done":
                return
    except KeyboardInterrupt:
        was_stopped = False  # so that an answer that is on its way still gets recorded
        raise
    finally:
        if was_stopped:
            power.cut(sandbox, flush=True)
