"""Workspaces without a VM: a folder stands in for the guest's disk, and its scripts run on the host."""

import os
import subprocess
from pathlib import Path

from sbx.workspace import access, guest_commands
from sbx.workspace.guest_scripts import GuestScripts
from sbx.workspace.journal import Journal
from sbx.workspace.step import IncludeStep, ShareStep, WorkspaceStep, unsaved_work
from tests.support.inline import change_of, stopped_sandbox

LFS_SETTINGS = (
    '[filter "lfs"]\nprocess = git-lfs filter-process\nclean = git-lfs clean -- %f\nrequired = true\n'
)


def shell(script, cwd, env=None):
    done = subprocess.run(["bash", "-ec", script], cwd=cwd, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return os.fsdecode(done.stdout).rstrip()


def files_in(top):
    """The content of each working file, and where each link leads."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files) if name != ".git"):
            if path.is_symlink() or path.is_file():
                found[str(path.relative_to(top))] = (
                    os.readlink(path) if path.is_symlink() else path.read_bytes()
                )
        folders[:] = [name for name in folders if name != ".git"]
    return found


def in_journal(project):
    """Every content that the project's turns hold."""
    for log in Journal(str(project)).logs():
        for digest in log.contents:
            with log.opened("", digest) as item:
                yield item.data()


class Bench:
    """Use it with the `folders` fixture."""

    def __init__(self, folders, monkeypatch):
        self.top, self.project = folders.top, folders.project
        self.root = self.top / "guest" / "shop"
        self.root.parent.mkdir()
        (self.root.parent / ".gitconfig").write_text(
            f"[user]\nname = Agent\nemail = agent@example.test\n{LFS_SETTINGS}"
        )
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.root.parent), "GIT_CONFIG_NOSYSTEM": "1"}
        # Replaces what the guest prints, given the script's name and its honest output.
        self.forge = None
        self._monkeypatch = monkeypatch
        for module in (guest_commands, access):
            monkeypatch.setattr(module, "scripts_in", lambda *_: GuestScripts(self._run, str(self.root)))

    def _run(self, script, argv, stdin, stdout):
        given = {"input": stdin} if isinstance(stdin, bytes) else {"stdin": stdin}
        done = subprocess.run(argv, env=self.env, cwd="/", capture_output=True, **given)
        printed = self.forge(script, done.stdout) if self.forge else done.stdout
        if stdout:
            stdout.write(printed)
        return done.returncode, b"" if stdout else printed, done.stderr

    def host(self, script):
        return shell(script, self.project)

    def guest(self, script):
        return shell(script, self.root, self.env)

    def move_to(self, project):
        self.project = self.top / project
        self._monkeypatch.chdir(self.project)

    def create(self, workspace="clone", name=None, **options):
        sandbox = stopped_sandbox(name)
        plan = change_of(sandbox, workspace=workspace, **options)
        step = WorkspaceStep()
        ShareStep().check(plan)
        IncludeStep().check(plan)
        sandbox.store()
        ShareStep().apply(plan)
        step.apply(plan)
        step.started(plan)
        self.sandbox = sandbox
        return sandbox

    def unsaved(self):
        return unsaved_work(self.sandbox)
