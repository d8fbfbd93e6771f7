"""Making or forking a sandbox, and giving one what flags and sbx.toml ask for."""

import contextlib
import time
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from sbx.audit.log import note
from sbx.config.options import Options
from sbx.control import client
from sbx.image import store as images
from sbx.provision import ownership, power, removal, workspace_access
from sbx.provision.spec import Spec
from sbx.provision.steps import STEPS
from sbx.provision.steps.base import Change
from sbx.provision.steps.hooks import set_up_began
from sbx.state import store
from sbx.state.sandbox import SandboxRecord


def reconcile(sandbox: SandboxRecord, spec: Spec) -> Change:
    """Make the sandbox what `spec` says. One that is only reserved is created: the caller must own it."""
    with store.changing(sandbox) as current:
        change = Change(sandbox=current, spec=spec, new=current.created is None, builder=builder)
        if change.new:
            _create(change)
        else:
            update(change)
    for step in STEPS if change.new else ():
        step.listed(change.sandbox)
    finish(change)
    return change


def finish(change: Change) -> None:
    """Call it outside the lock, since a project's set-up can take long and must not hold up a revocation."""
    if change.spec.start or change.needs_start:
        power.start(change.sandbox)
    if change.needs_sync:
        workspace_access.check_share(change.sandbox)
    if change.spec.start:
        for step in STEPS:
            step.started(change)
        for step in STEPS:
            step.ready(change)


def _create(change: Change) -> None:
    sandbox, spec = change.sandbox, change.spec
    if spec.parent:
        for step in STEPS:
            step.fork(spec.parent, sandbox, spec.inherit_grants)
        if spec.restrict:
            spec.restrict(sandbox)
    else:
        if not sandbox.primary:
            sandbox.project = str(spec.project or store.project_root())
        _resolve(change)
        for step in STEPS:
            step.check(change)
        for step in STEPS:
            step.apply(change)
        note(
            sandbox, "lifecycle", event="create", workspace=sandbox.workspace, image=images.of(sandbox).digest
        )
    sandbox.created = time.time()
    store.replace(sandbox)


def _resolve(change: Change) -> None:
    for step in STEPS:
        step.resolve(change)
    spec = change.spec
    if spec.default_agent:
        change.agent = spec.agent or (None if change.new else change.sandbox.agent)


def update(change: Change) -> None:
    """Call it under the sandbox's lock."""
    _resolve(change)
    try:
        for step in STEPS:
            step.revoke(change)
        for step in STEPS:
            step.check(change)
        try:
            for step in STEPS:
                step.apply(change)
        except BaseException:
            if change.spec.project_file is not None:  # or the next file would not know to take them back
                for step in STEPS:
                    step.revoke(replace(change, dropped=change.spec, old_defaults=None))
            raise
    finally:
        if change.spec.project_file is not None:
            client.reload(change.sandbox)


def ensure(name: str | None, spec: Spec) -> Change:
    """Reconcile the named sandbox, or else this project's. Of many callers at once, one creates it."""
    with ownership.claim(name) as (sandbox, earlier_files):
        try:
            return reconcile(sandbox, spec)
        except BaseException:
            if sandbox.created is None and not set_up_began(sandbox):
                removal.remove(ownership.latest(sandbox), back_to=earlier_files, purge=True)
            raise


def create(spec: Spec, name: str, exact: bool) -> Change:
    """A new sandbox, which is never the one that commands in its project act on by default."""
    with ownership.reserve_new(name, exact, temporary=False) as sandbox:
        try:
            return reconcile(sandbox, spec)
        except BaseException:
            if not set_up_began(sandbox):
                removal.remove(ownership.latest(sandbox), purge=True)
            raise


@contextlib.contextmanager
def temporary(spec: Spec, name: str, exact: bool = False, purge: bool = False) -> Iterator[Change]:
    """A new sandbox that goes to the trash afterwards, unless it is kept. `purge` deletes it instead.

    Its VM also ends if this process dies.
    """
    with ownership.reserve_new(name, exact, temporary=True, skips_trash=purge) as sandbox:
        try:
            yield reconcile(sandbox, spec)
        finally:
            ownership.remove_if_temporary(sandbox)


@contextlib.contextmanager
def builder(options: Options, name: str) -> Iterator[SandboxRecord]:
    """For sbx's own work. It has only what `options` say, and nothing from any settings file."""
    if (earlier := store.lookup(name)) and earlier.temporary and ownership.is_abandoned(earlier):
        ownership.remove_if_temporary(earlier)
    with temporary(Spec(**asdict(options), use_defaults=False, is_builder=True), name, purge=True) as change:
        yield change.sandbox
