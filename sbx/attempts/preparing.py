"""Making the machine that every attempt and every check is forked from."""

import re
import shutil
from pathlib import Path

from msgspec.structs import asdict

from sbx import events
from sbx.agents import profile
from sbx.attempts import results
from sbx.attempts.record import PREPARED, Trial
from sbx.config.defaults import layered
from sbx.config.options import Options
from sbx.errors import UsageError
from sbx.provision import model_access, reconcile
from sbx.provision.forking import refuse_shared
from sbx.provision.spec import Spec
from sbx.provision.steps import ports
from sbx.state import store
from sbx.state.ports import published
from sbx.state.sandbox import SandboxRecord
from sbx.vm.calls import stop_machine, take_snapshot
from sbx.workspace import sources
from sbx.workspace.record import Workspace


def name_for(project: str, trial_id: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(project).name).strip("-")[:30] or "project"
    return f"{stem}-try-{trial_id}"


def _for_agent(name: str, options: Options) -> Spec:
    """Nobody is there to sign in, and copies of one login would log each other out."""
    takes_login = options.auth != "key"
    return Spec(agent=name, default_agent=True, secret=options.secret, auth="key", takes_login=takes_login)


def check(trial: Trial, options: Options) -> None:
    """Before anything slow is done."""
    planned = SandboxRecord(id=store.new_id(), name=trial.base, project=trial.project)
    for name in dict.fromkeys(each.agent for each in trial.attempts):
        if "{task}" not in (agent := profile.load(name)).task_args:
            raise UsageError(f"the profile of {name} does not say how it takes a task", "give it `task_args`")
        model_access.choose(planned, name, agent, _for_agent(name, options))
    results.protection(trial)


def prepare(trial: Trial, options: Options) -> None:
    """No agent runs in it. Whatever is left after an interruption goes with the trial."""
    first, *others = dict.fromkeys(each.agent for each in trial.attempts)
    wanted = asdict(layered(Options, options, Options(workspace="clone", agent=first, auth="key")))
    spec = Spec(**wanted, project=Path(trial.project), default_agent=True, takes_login=options.auth != "key")
    events.notice("Preparing the machine that every attempt starts from")
    base = reconcile.create(spec, trial.base, exact=True).sandbox
    refuse_shared(base)
    if opened := published(base):
        ports.unpublish(base, *opened)
    for name in others:
        reconcile.reconcile(base, _for_agent(name, options))
    snapshot = take_snapshot(base, PREPARED)
    stop_machine(base)
    shutil.copytree(sources.kept_dir(base), sources.kept_dir(trial))
    trial.base_id, trial.snapshot, trial.repository = base.id, snapshot.id, Workspace.of(base).repositories[0]
    trial.store()
