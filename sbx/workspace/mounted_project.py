"""Whether the folder at a mounted project's path is still the one that the sandbox was made for."""

import os

from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.state.sandbox import SandboxRecord
from sbx.workspace import discovery
from sbx.workspace.record import Workspace
from sbx.workspace.sync import support


def is_replaced(sandbox: SandboxRecord) -> bool:
    return not support.is_same(sandbox, Workspace.of(sandbox).identity, support.identity_at(sandbox.project))


def check(sandbox: SandboxRecord) -> None:
    """An older record has no identity, and gets it here."""
    if sandbox.workspace != "mount" or not os.path.isdir(sandbox.project):
        return
    known, found = Workspace.of(sandbox).identity, support.identity_at(sandbox.project)
    if not support.is_same(sandbox, known, found):
        raise SbxError(
            f'{sandbox.project} or its repository is not the one that "{sandbox.name}" was made for',
            f"run `sbx relocate {sandbox.name}` in the folder that is the project now, which then gets the "
            f"sandbox's grants; or `sbx rm {sandbox.name}`",
        )
    if not known:
        with Workspace.editing(sandbox) as record:
            record.identity = found


def follow(sandbox: SandboxRecord, project: str) -> None:
    """The user has said that this is the project now."""
    found, moved = support.identity_at(project), replace(sandbox, project=project)
    fresh = (
        None if support.is_same(moved, Workspace.of(sandbox).identity, found) else discovery.discover(moved)
    )
    with Workspace.editing(sandbox) as record:
        record.identity = found
        if fresh:
            record.repositories, record.common_dir = fresh.repositories, fresh.common_dir
            # What the old repository tracked can be a real secret here.
            record.tracked_secrets = [
                each for each in record.tracked_secrets if each in fresh.tracked_secrets
            ]
