"""Interrupting a command at a chosen step, and finding what it left that nothing owns."""

import os
import subprocess

from sbx.base.files import is_locked
from sbx.vm.records import Machine
from tests.support.cli import REPOSITORY, heed_signals, wait_for

# A record that only reserves a name holds a few small files.
_RESERVATION = 64 << 10


def arm(sbx):
    """Call it before the first command, so that supervisors get the hook too."""
    sbx.plan = sbx.top / "fault"
    sbx.env["SBX_TEST_FAULT"] = str(sbx.plan)
    sbx.env["PYTHONPATH"] += f"{os.pathsep}{REPOSITORY}/tests/support/faults"


def strike(sbx, fault, step, *command):
    """What the fault struck, or None if the command was over before that step."""
    # The shell notes its own id, which the CLI then takes over.
    script = f'echo {fault} {step} $$ >"$SBX_TEST_FAULT"; exec "$@"'
    done = subprocess.run(
        ["sh", "-c", script, "sh", *sbx.command, *command],
        cwd=sbx.project,
        env=sbx.env,
        input="",
        capture_output=True,
        text=True,
        timeout=600,
        preexec_fn=heed_signals,
    )
    outcome = wait_for(sbx.plan.read_text, every=0.01)
    sbx.plan.unlink()
    assert "Traceback" not in done.stderr and "bug in sbx" not in done.stderr, (outcome, done.stderr)
    if not outcome.startswith("struck"):
        assert done.returncode == 0, done.stderr
        return None
    assert done.returncode in (0, 130) or done.returncode < 0 or "hint:" in done.stderr, (
        outcome,
        done.stderr,
    )
    return outcome


def _size(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def unowned(sbx):
    """The folders that hold data and that none of `ls`, `ls --trash` and `prune --dry-run` shows."""
    owned = {each["id"] for each in sbx.json("ls")}
    left = [path for path in sbx.data.glob("sandboxes/*") if path.name not in owned]
    if trashed := list(sbx.data.glob("trash/*")):
        owned = {each["id"] for each in sbx.json("ls", "--trash")}
        left += [path for path in trashed if path.name.partition("-")[2] not in owned]
    if left := [path for path in left if _size(path) > _RESERVATION and not is_locked(path / "owner.lock")]:
        prunable = [each for each in sbx.json("prune", "--dry-run") if each["kind"] in ("sandbox", "draft")]
        return left[len(prunable) :]
    return []


def litter(sbx):
    """Temporary files in the project and in the sandboxes' folders. Repeating a command must leave none."""
    found = [*sbx.project.rglob(".sbx-*"), *sbx.project.glob(".git/**/*.lock")]
    for folder in (sbx.data / "sandboxes" / each["id"] for each in sbx.json("ls")):
        layers = Machine.load_or_new(folder / Machine.NAME).layers
        found += [path for path in folder.glob("disks/*") if path.name not in layers]
        found += [*folder.glob("snapshots/.*"), *folder.glob("scratch-*")]
    return found


GUEST_LITTER = "find . -name '.sbx-*' -o -path './.git/sbx-??????' -type d -o -name index.lock"
