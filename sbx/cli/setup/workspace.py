"""The workspace's part in making, forking, describing and removing a sandbox."""

import os

from sbx.cli.setup.step import Plan, Step
from sbx.errors import SbxError, UsageError


class WorkspaceStep(Step):
    def check(self, plan: Plan) -> None:
        if plan.new:
            _settle(plan)
        elif differing := _differing_flag(plan):
            raise SbxError(
                f'sandbox "{plan.sandbox.name}" was made without {differing}, and what it shares is fixed',
                "make another with -n NAME, or `sbx rm` this one first",
            )

    def apply(self, plan: Plan) -> None:
        if plan.new:
            from sbx.workspace import pinning

            record = pinning.pin(plan.sandbox)
            record.save(record.path(plan.sandbox))


def _settle(plan: Plan) -> None:
    """Fill in what a new sandbox shares, if it may."""
    from sbx.workspace import git, mounts, pinning, secrecy

    sandbox, options = plan.sandbox, plan.options
    sandbox.workspace, sandbox.git = options.workspace or "mount", options.git or "rw"
    sandbox.mounts = list(dict.fromkeys(map(mounts.parse, options.mount)))
    sandbox.hide = [secrecy.normal_glob(glob, sandbox.project) for glob in options.hide]
    places = [mount.guest for mount in sandbox.mounts] + [sandbox.guest_root]
    shared = [mount.host for mount in sandbox.mounts]
    if sandbox.workspace == "none":
        places.pop()  # a mount may stand in for the empty workspace
    else:
        shared.append(sandbox.project)
    if sandbox.workspace == "mount" and (git_dir := git.locate(sandbox.project)):
        shared.append(git.common_dir(git_dir))
    for path in shared:
        if not pinning.is_utf8(path):
            raise UsageError(f"the name of {path!r} is not UTF-8", "rename it")
        mounts.vet(path)
    mounts.check_guest_paths(places)
    if (
        sandbox.workspace == "mount"
        and sandbox.git == "ro"
        and not os.path.lexists(f"{sandbox.project}/.git")
    ):
        raise SbxError(f"--git ro needs a repository, and {sandbox.project} is none", "run `git init` first")


def _differing_flag(plan: Plan) -> str | None:
    sandbox, options = plan.sandbox, plan.options
    if options.workspace not in (None, sandbox.workspace):
        return f"--workspace {options.workspace}"
    if options.git not in (None, sandbox.git):
        return f"--git {options.git}"
    if options.mount or options.hide:
        from sbx.workspace import mounts, secrecy

        for text in options.mount:
            if mounts.parse(text) not in sandbox.mounts:
                return f"--mount {text}"
        for glob in options.hide:
            if secrecy.normal_glob(glob, sandbox.project) not in sandbox.hide:
                return f"--hide {glob}"
    return None
