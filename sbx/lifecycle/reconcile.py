"""Making or forking a sandbox, and giving one what flags and sbx.toml ask for."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import asdict, replace

from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import SbxError, UsageError
from sbx.base.values import checked_name
from sbx.config.options import Options
from sbx.environment.step import set_up_began
from sbx.images import store as images
from sbx.lifecycle import removal
from sbx.lifecycle.steps import STEPS
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Spec
from sbx.vm import host
from sbx.vm.calls import seed_forks, start_machine
from sbx.workspace import access, clone

_PARALLEL_STARTS = 4


def _own(sandbox: SandboxRecord, owner: contextlib.ExitStack) -> None:
    """Store a new record, and hold its owner lock until `owner` closes. Call it under the catalogue lock."""
    paths.private(sandbox.folder)
    owner.enter_context(files.locked(sandbox.owner_lock))
    sandbox.store()


@contextlib.contextmanager
def _reserve_new(
    name: str, exact: bool, temporary: bool, skips_trash: bool = False
) -> Iterator[SandboxRecord]:
    """Unless the name must be `exact`, one that is taken gets a number."""
    with contextlib.ExitStack() as owner:
        with store.catalogue_lock():
            if exact and store.lookup(checked_name(name)):
                raise store.name_taken(name)
            name = name if exact else store.free_name(name)
            sandbox = SandboxRecord(
                id=store.new_id(), name=name, project="", temporary=temporary, skips_trash=skips_trash
            )
            _own(sandbox, owner)
        yield sandbox


def _latest(sandbox: SandboxRecord) -> SandboxRecord:
    """The record as it is now, or as it was if it is gone."""
    with contextlib.suppress(FileNotFoundError):
        return store.by_id(sandbox.id)
    return sandbox


def is_abandoned(sandbox: SandboxRecord) -> bool:
    """Made for one command that has since died. One that may hold work is left for `rm`."""
    may_hold_work = sandbox.workspace in ("clone", "sync") and sandbox.created is not None
    left = sandbox.temporary and not may_hold_work and not files.is_locked(sandbox.owner_lock)
    return left or store.is_interrupted_fork(sandbox)


def remove_if_temporary(sandbox: SandboxRecord) -> None:
    if (sandbox := _latest(sandbox)).temporary:
        removal.remove(sandbox, purge=sandbox.skips_trash)
        if not sandbox.skips_trash:
            removal.expire_trash()


def reconcile(sandbox: SandboxRecord, spec: Spec) -> Change:
    """Make the sandbox what `spec` says. One that is only reserved is created: the caller must own it."""
    with contextlib.ExitStack() as held:
        with store.changing(sandbox) as current:
            change = Change(sandbox=current, spec=spec, new=current.created is None, builder=builder)
            held.push(change.set_up_lock)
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
        start_machine(change.sandbox)
    if change.needs_sync:
        access.flush(change.sandbox)
    if change.spec.start:
        for step in STEPS:
            step.started(change)
        for step in STEPS:
            step.ready(change)


def _create(change: Change) -> None:
    sandbox = change.sandbox
    if not sandbox.primary:
        sandbox.project = str(change.spec.project or store.project_root())
    sandbox.task = change.spec.task
    sandbox.checkout = store.checkout_for(sandbox.project, sandbox.task)
    _resolve(change)
    for step in STEPS:
        step.check(change)
    for step in STEPS:
        step.apply(change)
    note(sandbox, "lifecycle", event="create", workspace=sandbox.workspace, image=images.of(sandbox).digest)
    sandbox.created = time.time()
    store.replace(sandbox)


def _resolve(change: Change) -> None:
    change.flags = change.spec
    for step in STEPS:
        step.resolve(change)
    if change.spec.default_agent:
        change.agent = change.spec.agent or (None if change.new else change.sandbox.agent)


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


def _reconcile_or_remove(sandbox: SandboxRecord, spec: Spec, back_to: list[tuple[str, bytes]]) -> Change:
    try:
        return reconcile(sandbox, spec)
    except BaseException:
        if sandbox.created is None and not set_up_began(sandbox):
            removal.remove(_latest(sandbox), back_to, purge=True)
        raise


def ensure(name: str | None, spec: Spec) -> Change:
    """Reconcile the named sandbox, or else this project's. Of many callers at once, one creates it."""
    name = None if name is None else checked_name(name)
    with contextlib.ExitStack() as owner:
        while True:
            known = store.lookup(name) is not None
            for error in () if known else store.scan()[1].values():
                events.warn(f"a sandbox cannot be read, and is left alone: {error.message}")
            sandbox = store.reserve(name, despite_damage=True)
            if sandbox.temporary and sandbox.created:
                break  # another process owns it for life
            with contextlib.suppress(FileNotFoundError):
                owner.enter_context(files.locked(sandbox.owner_lock))
                sandbox = store.by_id(sandbox.id)
                if sandbox.created or not (sandbox.parent or sandbox.temporary):
                    break
                removal.remove(sandbox)  # its creator died
            owner.close()
        stored = filter(Path.is_file, sandbox.folder.iterdir()) if known and sandbox.created is None else ()
        earlier = [(each.name, each.read_bytes()) for each in stored if each.suffix != ".lock"]
        return _reconcile_or_remove(sandbox, spec, earlier)


def create(spec: Spec, name: str, exact: bool) -> Change:
    """A new sandbox, which is never the one that commands in its project act on by default."""
    with _reserve_new(name, exact, temporary=False) as sandbox:
        return _reconcile_or_remove(sandbox, spec, [])


@contextlib.contextmanager
def temporary(spec: Spec, name: str, exact: bool = False, purge: bool = False) -> Iterator[Change]:
    """A new sandbox that goes to the trash afterwards, unless it is kept. `purge` deletes it instead.

    Its VM also ends if this process dies.
    """
    with _reserve_new(name, exact, temporary=True, skips_trash=purge) as sandbox:
        try:
            yield reconcile(sandbox, spec)
        finally:
            remove_if_temporary(sandbox)


@contextlib.contextmanager
def builder(options: Options, name: str) -> Iterator[SandboxRecord]:
    """For sbx's own work. It has only what `options` say, and nothing from any settings file."""
    if (earlier := store.lookup(name)) and earlier.temporary and is_abandoned(earlier):
        remove_if_temporary(earlier)
    with temporary(Spec(**asdict(options), use_defaults=False, is_builder=True), name, purge=True) as change:
        yield change.sandbox


def fork(
    parent: SandboxRecord,
    names: list[str] | int,
    label: str | None,
    inherit_grants: bool,
    owner: contextlib.ExitStack | None = None,
    share_memory: bool = False,
    restrict: Callable[[SandboxRecord], None] = lambda child: None,
) -> list[tuple[SandboxRecord, SbxError | None]]:
    """Makes all of them or none. Returns each with the error that kept it from starting, if any.

    With an `owner` they are temporary, and are removed when it closes. `restrict` takes from each what it
    should not have, before it counts as made.
    """
    refuse_shared(parent)
    clone.finish(parent)
    with contextlib.ExitStack() as held:
        children = _reserve(parent, names, owner or held, temporary=owner is not None)
        try:
            source = seed_forks(parent, [each.id for each in children], label, share_memory)
            for child in children:
                origin = {"parent": parent.name, "parent_id": parent.id, "snapshot": source.id}
                note(child, "lifecycle", event="create", **origin)
            children = [inherit(parent, child, inherit_grants, restrict) for child in children]
        except BaseException:
            for child in children:
                removal.remove(child, purge=True)
            raise
        with ThreadPoolExecutor(_PARALLEL_STARTS) as pool:
            starts = [pool.submit(contextvars.copy_context().run, _start, child) for child in children]
    return [(child, start.result()) for child, start in zip(children, starts, strict=True)]


def inherit(
    parent: SandboxRecord, child: SandboxRecord, grants: bool, restrict: Callable[[SandboxRecord], None]
) -> SandboxRecord:
    """Make a reserved record a fork, with the parent's settings and fewer grants."""
    with store.changing(child) as child:
        for step in STEPS:
            step.fork(parent, child, grants)
        restrict(child)
        child.created = time.time()
        store.replace(child)
    for step in STEPS:
        step.listed(child)
    return child


def refuse_shared(parent: SandboxRecord) -> None:
    if parent.is_live:
        raise SbxError(
            f'"{parent.name}" shares the project, so its copies would all write to the same files',
            "make a clone and fork that: `sbx create --clone -n base`, then `sbx fork -n base A B`",
        )
    if writable := [mount.host for mount in parent.mounts if not mount.read_only]:
        raise SbxError(
            f'"{parent.name}" can write to {writable[0]}, and so would all its copies',
            "fork a sandbox whose mounts are all :ro",
        )


def _reserve(
    parent: SandboxRecord, names: list[str] | int, owner: contextlib.ExitStack, temporary: bool
) -> list[SandboxRecord]:
    given = [] if isinstance(names, int) else names
    if len(set(given)) < len(given):
        raise UsageError("a name is given twice", "give each copy a name of its own")
    count = names if isinstance(names, int) else len(names)
    if count < 1:
        raise UsageError("there is no copy to make", "ask for at least one")
    for left in filter(None, map(store.lookup, given)):
        if store.is_interrupted_fork(left):
            removal.remove(left)
    children = []
    with store.catalogue_lock():
        if taken := next(filter(store.lookup, given), None):
            raise store.name_taken(taken)
        for at in range(count):
            name = given[at] if given else store.free_name(parent.name)
            child = replace(parent, id=store.new_id(), name=name, primary=False, created=None)
            child.parent, child.temporary = parent.name, temporary
            child.skips_trash, child.task = child.skips_trash and temporary, None
            _own(child, owner)
            owner.callback(remove_if_temporary, child)
            children.append(child)
    return children


def _start(child: SandboxRecord) -> SbxError | None:
    if not host.has_memory_for(child.memory // 8):
        return SbxError(
            f'"{child.name}" was made but not started, since the host is short of memory',
            f"sbx start {child.name}",
        )
    try:
        start_machine(child)
        for step in STEPS:
            step.forked(child)
    except SbxError as error:
        return SbxError(f'"{child.name}" was made, but did not start: {error.message}', error.hint)
    return None
