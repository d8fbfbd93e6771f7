"""Making, starting, stopping, forking and removing sandboxes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from sbx.base import events
from sbx.base.errors import SbxError, UnsavedWorkError, UsageError
from sbx.base.values import Mode, checked_name
from sbx.config.options import Options
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord, TaskRef
from sbx.sandbox.routing import forwarded
from sbx.sandbox.step import Change, Spec
from sbx.vm.calls import force_stop, start_machine, stop_machine, suspend_machine
from sbx.vm.status import state_of


class Ready(msgspec.Struct):
    """A running sandbox."""

    id: str
    name: str
    new: bool
    workspace: Mode
    cpus: int
    memory: int
    # The agent that was prepared.
    agent: str | None


class Fork(msgspec.Struct):
    id: str
    name: str
    # Why it is not running. It exists all the same.
    error: SbxError | None


def _ready(change: Change) -> Ready:
    made = change.sandbox
    return Ready(made.id, made.name, change.new, made.workspace, made.cpus, made.memory, change.agent)


def options_from(values: dict[str, Any]) -> Options:
    """Options from values that are written as in sbx.toml, like {"memory": "4G"}. None means not set."""
    from sbx.config.reader import convert
    from sbx.config.settings import Defaults

    known = Options.__struct_fields__
    if unknown := values.keys() - set(known):
        raise UsageError(f"there is no option {min(unknown)!r}", f"there are: {', '.join(known)}")
    given = {key.rstrip("_"): value for key, value in values.items() if value is not None}
    try:
        found = convert(given, Defaults)
    except SbxError as error:
        raise UsageError(error.message, error.hint) from None
    return Options(**{key: getattr(found, key) for key in known})  # without the keys that only files have


@forwarded("lifecycle.ensure", via="ensure")
def ensure(
    name: str | None,
    options: Options,
    *,
    with_agent: bool = True,
    for_editor: bool = False,
    sign_in: bool = False,
) -> Ready:
    """Create the sandbox, or add the options' grants to the one that exists, and start it.

    With `sign_in`, the agent gets no key, and will hold a login of its own.
    """
    from sbx.lifecycle import reconcile

    spec = Spec(**asdict(options), default_agent=with_agent, for_editor=for_editor, sign_in=sign_in)
    return _ready(reconcile.ensure(name, spec))


@forwarded("lifecycle.create", via="create")
def create(
    name: str | None,
    options: Options,
    *,
    project: Path | None = None,
    use_defaults: bool = True,
    task: TaskRef | None = None,
) -> Ready:
    """Always a new sandbox. Without a name it is named after the project."""
    from sbx.lifecycle import reconcile

    project = project or store.project_root()
    spec = Spec(**asdict(options), project=project, default_agent=True, use_defaults=use_defaults, task=task)
    return _ready(reconcile.create(spec, name or project.name, exact=name is not None))


@forwarded("lifecycle.temporary", via="temporary")
@contextlib.contextmanager
def temporary(
    name: str | None,
    options: Options,
    *,
    project: Path | None = None,
    with_agent: bool = True,
    use_defaults: bool = True,
    purge: bool = False,
    sign_in: bool = False,
    task: TaskRef | None = None,
) -> Iterator[Ready]:
    """A new sandbox that goes to the trash after the block, unless it is kept. `purge` deletes it instead.

    It stops if this process dies.
    """
    from sbx.lifecycle import reconcile

    project = project or store.project_root()
    spec = Spec(
        **asdict(options),
        project=project,
        default_agent=with_agent,
        use_defaults=use_defaults,
        sign_in=sign_in,
        task=task,
    )
    wanted = name or f"{project.name[:40]}-tmp"
    with reconcile.temporary(spec, wanted, exact=name is not None, purge=purge) as change:
        yield _ready(change)


@forwarded("lifecycle.keep", cluster="keep")
def keep(name: str) -> None:
    """Turn a temporary sandbox into an ordinary one."""
    with store.editing(store.require(name)) as sandbox:
        sandbox.temporary = sandbox.skips_trash = False
    client.reload(sandbox)


@forwarded("lifecycle.cut_off", via="cut_off")
def cut_off(name: str, *, network: bool = False) -> None:
    """Take away its secrets, MCP servers, signing key and agents' keys. A task stops inheriting any.

    With `network` it keeps today's rules, but may only read. Without it, everything is denied.
    """
    from sbx.lifecycle import inheritance

    with store.changing(store.require(name)) as sandbox:
        try:
            inheritance.cut_off(sandbox, network)
        finally:
            client.reload(sandbox)


@forwarded("lifecycle.remove_if_temporary")
def remove_if_temporary(sandbox_id: str) -> None:
    from sbx.lifecycle import reconcile

    if sandbox := store.lookup(sandbox_id):
        reconcile.remove_if_temporary(sandbox)


@forwarded("lifecycle.start", via="waking", cluster="power")
def start(name: str | None) -> None:
    start_machine(store.require(name))


@forwarded("lifecycle.stop", cluster="power")
def stop(name: str | None, *, force: bool = False) -> None:
    """With `force`, cut the power without asking the guest."""
    sandbox = store.require(name)
    if force:
        force_stop(sandbox)
    stop_machine(sandbox)


@forwarded("lifecycle.restart", via="waking")
def restart(name: str | None) -> None:
    sandbox = store.require(name)
    stop_machine(sandbox)
    start_machine(sandbox)


@forwarded("lifecycle.suspend", cluster="power")
def suspend(name: str | None) -> None:
    sandbox = store.require(name)
    if state_of(sandbox) == "stopped":
        raise SbxError(f'sandbox "{sandbox.name}" is stopped, so there is nothing to suspend', "sbx start")
    suspend_machine(sandbox)


@forwarded("lifecycle.resume", via="waking", cluster="power")
def resume(name: str | None) -> None:
    sandbox = store.require(name)
    if state_of(sandbox) == "stopped":
        events.notice(f'Sandbox "{sandbox.name}" has no saved memory, so it boots.')
    start_machine(sandbox)


@forwarded("lifecycle.fork", via="fork", machine_only="A fork")
def fork(
    name: str | None,
    copies: list[str] | int,
    *,
    snapshot: str | None = None,
    inherit_grants: bool = False,
    share_memory: bool = False,
    owner: contextlib.ExitStack | None = None,
) -> list[Fork]:
    """`copies` is their names or their number. With an `owner` they are removed when that closes."""
    from sbx.lifecycle import reconcile

    copies = copies if isinstance(copies, int) else list(map(checked_name, copies))
    made = reconcile.fork(store.require(name), copies, snapshot, inherit_grants, owner, share_memory)
    return [Fork(child.id, child.name, error) for child, error in made]


def _removable(name: str | None) -> SandboxRecord:
    """Also one that is only reserved, and by its id one whose record is damaged."""
    if name is not None and name in (*store.scan()[1], *store.without_record()):
        return store.unreadable_in_trash(name)
    return store.require_reserved(name)


@forwarded("lifecycle.identify", cluster="identify")
def identify(name: str | None) -> tuple[str, str]:
    """The id and the name of the sandbox that `remove` would take."""
    sandbox = _removable(name)
    return sandbox.id, sandbox.name


@forwarded("lifecycle.unsaved_work")
def unsaved_work(name: str | None) -> str | None:
    """What removing it would lose, in a few words. It may be started to find out."""
    from sbx.workspace import step

    return step.unsaved_work(_removable(name))


@forwarded("lifecycle.remove", via="remove", cluster="remove")
def remove(name: str | None, *, force: bool = False, purge: bool = False) -> bool:
    """Raises UnsavedWorkError if it holds work, unless that is forced. Returns whether it is in the trash."""
    from sbx.lifecycle import removal
    from sbx.workspace import step

    sandbox = _removable(name)
    if not force and (work := step.unsaved_work(sandbox)):
        raise UnsavedWorkError(
            f'"{sandbox.name}" holds work that would be lost: {work}',
            "`sbx cp` copies files out, and `git stash branch NAME` there saves a stash; or pass --force"
            if sandbox.workspace == "sync"
            else "`sbx pull` saves it, after `sbx resume LABEL` if it is in a snapshot; or pass --force",
        )
    removal.remove(sandbox, purge=purge)
    removal.expire_trash()
    return any(each.id == sandbox.id for each in store.in_trash())
