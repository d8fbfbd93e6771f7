"""Making running copies of a sandbox."""

import contextlib
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from sbx.audit.log import note
from sbx.errors import SbxError, UsageError
from sbx.provision import cloning, ownership, power, removal
from sbx.provision.reconcile import reconcile
from sbx.provision.spec import Spec
from sbx.provision.steps import STEPS
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.vm import host
from sbx.vm.calls import seed_forks

_PARALLEL_STARTS = 4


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
    cloning.finish(parent)
    with contextlib.ExitStack() as held:
        children = _reserve(parent, names, owner or held, temporary=owner is not None)
        try:
            source = seed_forks(parent, [each.id for each in children], label, share_memory)
            for child in children:
                origin = {"parent": parent.name, "parent_id": parent.id, "snapshot": source.id}
                note(child, "lifecycle", event="create", **origin)
            spec = Spec(parent=parent, inherit_grants=inherit_grants, start=False, restrict=restrict)
            children = [reconcile(child, spec).sandbox for child in children]
        except BaseException:
            for child in children:
                removal.remove(child, purge=True)
            raise
        with ThreadPoolExecutor(_PARALLEL_STARTS) as pool:
            starts = [pool.submit(contextvars.copy_context().run, _start, child) for child in children]
    return [(child, start.result()) for child, start in zip(children, starts, strict=True)]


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
            child.skips_trash &= temporary
            ownership.own(child, owner)
            owner.callback(ownership.remove_if_temporary, child)
            children.append(child)
    return children


def _start(child: SandboxRecord) -> SbxError | None:
    if not host.has_memory_for(child.memory // 8):
        return SbxError(
            f'"{child.name}" was made, but waits, since the host is short of memory',
            f"sbx start {child.name}",
        )
    try:
        power.start(child)
        for step in STEPS:
            step.forked(child)
    except SbxError as error:
        return SbxError(f'"{child.name}" was made, but did not start: {error.message}', error.hint)
    return None
