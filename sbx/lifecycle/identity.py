"""Changing a sandbox's name, and following its project to another folder."""

import os
from pathlib import Path

from msgspec.structs import replace

from sbx.audit import log
from sbx.base import events, files
from sbx.base.errors import SbxError
from sbx.lifecycle.steps import STEPS
from sbx.project import trust
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.vm.calls import stop_machine
from sbx.vm.status import state_of
from sbx.workspace import discovery, git, mounts, own_files
from sbx.workspace.checkpoints import Store
from sbx.workspace.record import Workspace
from sbx.workspace.sync.record import SyncState


def rename(sandbox: SandboxRecord, name: str) -> None:
    with store.changing(sandbox) as record:
        if (old := record.name) != name:
            with store.editing(record) as record:
                if store.lookup(name):
                    raise store.name_taken(name)
                record.name = name
            log.note(record, "lifecycle", event="rename", old=old, new=name)
            log.relabel(record)
            client.reload(record)
    for step in STEPS:
        step.listed(record)


def relocate(sandbox: SandboxRecord, project: str) -> None:
    with store.changing(sandbox) as sandbox:
        if project != sandbox.project or _is_replaced(sandbox):
            _move(sandbox, project)


def _is_replaced(sandbox: SandboxRecord) -> bool:
    """Whether something other than a synced or mounted project is at its path."""
    if sandbox.workspace == "mount":
        return discovery.is_mounted_replaced(sandbox)
    known, found = SyncState.of(sandbox).identity, discovery.identity_at(sandbox.project)
    return sandbox.workspace == "sync" and not discovery.is_same(sandbox, known, found)


def _follow_with_sync(sandbox: SandboxRecord, project: str) -> None:
    """With another folder or repository, nothing counts as agreed. So neither side loses anything."""
    found = discovery.identity_at(project)
    with SyncState.editing(sandbox) as state:
        if state.identity and not discovery.is_same(sandbox, state.identity, found):
            state.starts_over = True
            fresh = discovery.discover(replace(sandbox, project=project))
            with Workspace.editing(sandbox) as workspace:
                workspace.repositories, workspace.common_dir = fresh.repositories, fresh.common_dir
            events.notice(
                "This is a different copy of the project. Where the two differ, both versions will be kept."
            )
        state.identity, state.problem = found, None
    if (old := own_files.place(sandbox.project)).exists() and not own_files.place(project).exists():
        files.share(old, own_files.place(project))


def _move(sandbox: SandboxRecord, project: str) -> None:
    """The record changes last, so that an interrupted call can be repeated."""
    old = sandbox.project

    def moved(path: str) -> str:
        return project + path.removeprefix(old) if Path(path).is_relative_to(old) else path

    _check_move(sandbox, project)
    if (sandbox.is_live or sandbox.mounts) and state_of(sandbox) != "stopped":
        events.notice(f'Stopping "{sandbox.name}", which still has the old folder open')
        stop_machine(sandbox)
    with Workspace.editing(sandbox) as workspace:
        workspace.common_dir = workspace.common_dir and moved(workspace.common_dir)
        for repository in workspace.repositories:
            repository.git_dir = moved(repository.git_dir)
    if sandbox.workspace == "sync":
        _follow_with_sync(sandbox, project)
    elif sandbox.workspace == "mount":
        discovery.follow_mounted(sandbox, project)
    with Booted.editing(sandbox) as booted:
        booted.dependencies = list(map(moved, booted.dependencies))
    if (trusted := trust.load(Path(old))) and not trust.load(Path(project)):
        trust.save(Path(project), trusted)
    Store(old).follow(project)
    with store.editing(sandbox) as record:
        record.primary &= not any(
            each.primary and each.project == project and each.id != record.id for each in store.scan()[0]
        )
        record.guest_path, record.project = record.guest_path or old, project
        record.mounts = [replace(each, host=moved(each.host)) for each in record.mounts]
    log.note(record, "lifecycle", event="relocate", old=old, new=project)
    log.relabel(record)
    client.reload(record)
    if sandbox.primary and not record.primary:
        events.notice(f"This project has a sandbox already, so reach this one with -n {record.name}.")


def _check_move(sandbox: SandboxRecord, project: str) -> None:
    if os.path.exists(sandbox.project) and not _is_replaced(sandbox):
        raise SbxError(
            f'{sandbox.project}, the project of "{sandbox.name}", is still there',
            "a sandbox follows only a project that was moved; `sbx run` makes one for a copy",
        )
    if sandbox.workspace == "none":
        return
    mounts.check_shareable(project)
    if sandbox.is_live:
        mounts.check_case(project)
    # In the same place, the user can only mean that what is there now is the project.
    for repository in Workspace.of(sandbox).repositories[:1] if project != sandbox.project else ():
        git_dir = git.locate(project)
        if not git_dir or (
            repository.start and not git.Git(git_dir, project).resolve(f"{repository.start}^{{commit}}")
        ):
            raise SbxError(
                f'{project} is not the repository that "{sandbox.name}" was made from',
                "run this in the project's new place",
            )
