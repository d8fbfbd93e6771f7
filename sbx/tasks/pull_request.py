"""Pushing a task's checked commit, and opening a pull request, with the user's own git and gh.

An agent may have written the project's hooks and scripts, so both run in an empty folder, with no hook.
"""

import json
import os
import re
import shutil
from pathlib import Path

from sbx.base import events, paths, process
from sbx.base.errors import SbxError
from sbx.base.text import counted, one_line
from sbx.tasks.record import Task
from sbx.tasks.worktrees import repository_at
from sbx.tree.git_values import BRANCHES
from sbx.workspace import git, objects
from sbx.workspace.record import writable_folders

_MAX_BODY = 60_000


class Remote:
    """The target's. Making it finds what would fail anyway, before the check is waited for."""

    def __init__(self, task: Task, target: str) -> None:
        self._task, self._real = task, repository_at(task.project)
        settings = dict(self._real.settings())
        self.name = settings.get(f"branch.{target}.remote", "origin")
        self._base = settings.get(f"branch.{target}.merge", target).removeprefix(BRANCHES)
        if not (address := self._real.maybe("remote", "get-url", "--", self.name)):
            raise SbxError(f"{target} has no remote", f"git push --set-upstream REMOTE {target}")
        # Other users can read a command's arguments.
        self._address = re.sub(r"^(https?://)[^/]*@", r"\1", address)
        path = process.clean_path([*writable_folders(), Path(task.project)])
        if not (gh := shutil.which("gh", path=path)):
            raise SbxError("--pr needs GitHub's command gh", "install it, and run `gh auth login`")
        self._gh, self._env = gh, os.environ | {"PATH": path}
        unpushed = f"refs/remotes/{self.name}/{self._base}..{BRANCHES}{target}"
        if count := int(self._real.maybe("rev-list", "--count", unpushed) or 0):
            raise SbxError(
                f"{self.name} lacks {counted(count, 'commit')} of {target}, which --pr would publish",
                f"push {target} first",
            )

    def _git(self, *args: str) -> str:
        done = process.run(
            self._real.argv(args),
            what=f"`git {args[0]}`",
            hint=f"`git push {self.name}` must work in this project; then land the task again",
            cwd=paths.empty_dir(),
            env=self._env | {"GIT_DIR": self._real.git_dir},
        )
        return os.fsdecode(done.stdout).strip()

    def tip(self) -> str:
        """Of the task's branch there, or empty. Raises SbxError unless the task put it there."""
        ref, address = BRANCHES + self._task.branch, self._git("remote", "get-url", "--push", "--", self.name)
        listed = map(str.split, self._git("ls-remote", "--", address, ref).splitlines())
        found = next((commit for commit, name in listed if name == ref), "")
        if found and all(each.commit != found for each in self._task.pushes):
            raise SbxError(
                f"{self._task.branch} on {self.name} has commits that this task did not push",
                "merge them into the task and delete that branch, or push by hand",
            )
        return found

    def push(self, commit: str, onto: str, expected: str) -> None:
        ref = BRANCHES + self._task.branch
        how = ("--no-verify", "--no-follow-tags", "--recurse-submodules=no")
        self._git("push", *how, f"--force-with-lease={ref}:{expected}", "--", self.name, f"{commit}:{ref}")
        if objects.lfs_objects_named_in(self._real, git.revision_range([commit], [onto])):
            events.warn(f"the LFS files are not uploaded yet: git lfs push {self.name} {commit}")

    def open_request(self, commit: str, onto: str) -> str:
        """Returns its address. One that is open already stays as it is."""
        shape = ("--reverse", "--no-commit-header", "--format=%B")
        body = self._real("rev-list", *shape, commit, f"^{onto}").decode(errors="replace")[:_MAX_BODY].strip()
        title = one_line(body.partition("\n")[0], 200) or self._task.name
        try:
            found = json.loads(self._pr("list", "--json=url,isCrossRepository"))
            own = [str(each["url"]) for each in found if not each["isCrossRepository"]]
        except (ValueError, TypeError, KeyError):
            raise SbxError("the branch is pushed, but gh's answer cannot be read", "upgrade gh") from None
        return one_line(own[0] if own else self._pr("create", f"--title={title}", "--body-file=-", body=body))

    def _pr(self, *args: str, body: str = "") -> str:
        where = (f"--repo={self._address}", f"--head={self._task.branch}", f"--base={self._base}")
        done = process.run(
            [self._gh, "pr", *args, *where],
            what=f"the branch is pushed, but `gh pr {args[0]}`",
            hint="see `gh auth status`, and run the command again",
            cwd=paths.empty_dir(),
            env=self._env,
            input=body.encode(),
        )
        return done.stdout.decode(errors="replace").strip()
