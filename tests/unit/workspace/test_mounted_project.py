"""A sandbox that mounts its project does not take another folder for it."""

import asyncio
import os
import subprocess
from unittest.mock import Mock

import pytest

from sbx.base.errors import SbxError
from sbx.lifecycle.reconcile import reconcile
from sbx.sandbox import store
from sbx.sandbox.step import Spec
from sbx.workspace import boot_settings
from sbx.workspace.mount.service import WorkspaceService
from sbx.workspace.record import Workspace
from tests.support.inline import cli
from tests.unit.project import test_step as test_project
from tests.unit.project.test_step import create

file = test_project.file
COMMIT = "git init -q; git add -A; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m"
REPLACE = "cd ..; mv shop old; mkdir shop; cd shop"


@pytest.fixture
def host(file):
    def run(script):
        subprocess.run(["sh", "-ec", script], cwd=file.parent, check=True)
        os.chdir(file.parent)

    return run


def starts(sandbox):
    """Whether the supervisor gets as far as the boot."""
    service = WorkspaceService(Mock(sandbox=store.by_id(sandbox.id)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises((InterruptedError, SbxError)) as stopped:
        patch.setattr(boot_settings, "decide", Mock(side_effect=InterruptedError))
        asyncio.run(service.prepare(adopting=False))
    assert stopped.type is InterruptedError or "sbx relocate shop" in stopped.value.hint
    return stopped.type is InterruptedError


@pytest.mark.parametrize("change", [REPLACE, f"mv .git ../git; rm .env; {COMMIT} Other"])
def test_another_project_is_mounted_only_after_relocate(file, host, change):
    host(f"touch .env; {COMMIT} First")
    sandbox = create(file, workspace="mount")
    host(change)
    assert not starts(sandbox)
    with pytest.raises(SbxError, match="is not the one"):
        reconcile(sandbox, Spec(allow=["a.test"]))
    cli("relocate", "shop")
    assert starts(sandbox) and not Workspace.of(sandbox).tracked_secrets


def test_ordinary_work_and_a_move_raise_no_alarm(file, host):
    sandbox = create(file, workspace="mount")
    host(f"{COMMIT} First; touch new; chmod 750 .")
    assert starts(sandbox)
    host("mv ../shop ../moved; mkdir ../shop")
    os.chdir(file.parent.with_name("moved"))
    cli("relocate", "shop")
    assert starts(sandbox) and store.by_id(sandbox.id).project.endswith("/moved")


def test_a_sandbox_from_before_is_judged_by_git_once(file, host):
    host(f"{COMMIT} First")
    sandbox = create(file, workspace="mount")
    with Workspace.editing(sandbox) as record:
        record.identity = []
    host(f"{REPLACE}; {COMMIT} Other")
    assert not starts(sandbox)
    host("cd ..; mv shop other; mv old shop")
    assert starts(sandbox)
    host("cd ..; mv shop old; git clone -q old shop")
    assert not starts(sandbox)
