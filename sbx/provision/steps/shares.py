"""Choosing, checking and changing what a sandbox shares with the host."""

import os
import shlex
from pathlib import Path

from msgspec.structs import replace

from sbx import events
from sbx.audit.log import note
from sbx.config.settings import load_settings
from sbx.errors import CannotSyncError, ConfirmationNeededError, NotFoundError, SbxError, UsageError
from sbx.provision import power
from sbx.provision.steps.base import Change, Step
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some
from sbx.vm.calls import stop_machine
from sbx.vm.status import state_of


class ShareStep(Step):
    def check(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
            _choose(change)
            _mention_moved(sandbox)
        elif spec.reshare:
            _check_change(change)
        elif differing := _differing_flag(change):
            flag, _, value = differing.partition(" ")
            hint = "make another with -n NAME, or `sbx rm` this one first"
            if flag in ("--mount", "--hide"):
                hint = shlex.join(["sbx", flag[2:], "add", value, "-n", sandbox.name])
            raise SbxError(f'sandbox "{sandbox.name}" was made without {differing}', hint)
        elif change.hide:
            _follow_file(change)

    def apply(self, change: Change) -> None:
        if not change.new and (not change.spec.reshare or not _reshare(change)):
            return
        if folder := _holding_sbx(change.sandbox):
            events.warn(
                f"{folder} holds sbx itself, so whatever runs in this sandbox can run code on the host. "
                "Give an agent --clone here"
            )


def _wanted(change: Change) -> SandboxRecord:
    """The record with the spec's mounts and globs."""
    from sbx.workspace import mounts, secret_files

    sandbox, spec = change.sandbox, change.spec
    kept, globs = list(sandbox.mounts), list(sandbox.hide)
    for text in spec.unmount:
        names = (text.rstrip("/"), os.path.realpath(os.path.expanduser(text)))
        if not (found := [each for each in kept if each.host in names or each.guest in names]):
            raise NotFoundError(f"{text} is not mounted", "`sbx mount ls` lists the mounts")
        kept = [each for each in kept if each not in found]
    for glob in (secret_files.normal_glob(each, sandbox.project) for each in spec.unhide):
        if glob not in globs:
            raise NotFoundError(f"{glob} is not among the hidden globs", "`sbx hide ls` lists them")
        globs.remove(glob)
    added = list(map(mounts.parse, spec.mount))
    # Adding a mount again changes whether it is read-only.
    kept = [each for each in kept if replace(each, read_only=not each.read_only) not in added]
    globs += [secret_files.normal_glob(each, sandbox.project) for each in spec.hide]
    return replace(sandbox, mounts=list(dict.fromkeys(kept + added)), hide=list(dict.fromkeys(globs)))


def _follow_file(change: Change) -> None:
    """Hide what sbx.toml adds. No glob is dropped here, or the agent could do so by editing the file."""
    from sbx.workspace.secret_files import normal_glob

    sandbox, spec = change.sandbox, change.spec
    added = [glob for glob in change.hide if normal_glob(glob, sandbox.project) not in sandbox.hide]
    if not added:
        return
    globs = one_line(some(added))
    # To wake it and ask for its programs would hand it those very files.
    if spec.may_interrupt or (state_of(sandbox) != "suspended" and not power.has_programs(sandbox)):
        events.notice(f'sbx.toml hides {globs}, so "{sandbox.name}" does too from now on.')
        change.spec = replace(spec, hide=[*spec.hide, *added], reshare=True)
    elif spec.start:  # `trust` goes on with the rest of the file, and warns
        raise SbxError(
            f'sbx.toml hides {globs}, which "{sandbox.name}" can do only after a restart',
            f"`sbx stop {sandbox.name}` ends its programs; then try again",
        )


def _check_change(change: Change) -> None:
    sandbox, wanted = change.sandbox, _wanted(change)
    if added := [each.host for each in wanted.mounts if each not in sandbox.mounts]:
        _check_places(wanted, added, added)
    must_ask = wanted != sandbox and state_of(sandbox) != "stopped" and not change.spec.may_interrupt
    must_sleep = state_of(sandbox) == "suspended" and sandbox.workspace == "sync" and change.spec.hide
    if must_ask and (must_sleep or power.has_programs(sandbox)):
        raise ConfirmationNeededError(f'Restart "{sandbox.name}"? Its running programs will end.')


def _reshare(change: Change) -> bool:
    sandbox, wanted, state = change.sandbox, _wanted(change), state_of(change.sandbox)
    if wanted == sandbox:
        return False
    if state != "stopped":
        events.notice(f'Restarting "{sandbox.name}". Its disk, with any login and history, is kept.')
    change.needs_start = state != "stopped"
    note(sandbox, "lifecycle", event="reshare", mounts=list(map(str, wanted.mounts)), hide=wanted.hide)
    stop_machine(sandbox)
    with store.editing(sandbox) as change.sandbox:
        change.sandbox.mounts, change.sandbox.hide = wanted.mounts, wanted.hide
        change.sandbox.reshared += 1
    if state_of(sandbox) != "stopped":  # another command started it meanwhile, with the old shares
        stop_machine(sandbox)
    if set(wanted.hide) - set(sandbox.hide):
        events.notice("What the guest has read already may still be on its disk, and in its snapshots.")
    return True


def _check_places(sandbox: SandboxRecord, shared: list[str], by_name: list[str]) -> None:
    """`by_name` are those of the `shared` paths in which files are protected by their names."""
    from sbx.tree import nofollow
    from sbx.workspace import casing, mounts

    for path in shared:
        if not nofollow.is_utf8(path):
            raise UsageError(f"the name of {path!r} is not UTF-8", "rename it")
        mounts.check_shareable(path)
    for folder in by_name:
        casing.check_shareable(folder)
    # A mount may stand in for the empty workspace.
    mounts.check_guest_paths(
        [each.guest for each in sandbox.mounts] + [sandbox.guest_root] * (sandbox.workspace != "none")
    )


def _choose(change: Change) -> None:
    """Fill in what a new sandbox shares, if it may."""
    from sbx.workspace import discovery, git

    sandbox, options, wanted = change.sandbox, change.spec, _wanted(change)
    sandbox.git, sandbox.mounts, sandbox.hide = options.git or "rw", wanted.mounts, wanted.hide
    # A mount exposes more, so nothing implies one: an untrusted file can set `git`, or bloat the project.
    sandbox.workspace = options.workspace or "sync"
    extra = [mount.host for mount in sandbox.mounts]
    shared = extra + [sandbox.project] * (sandbox.workspace != "none")
    if sandbox.is_live and (git_dir := git.locate(sandbox.project)):
        shared.append(git.common_dir(git_dir))
    _check_places(sandbox, shared, extra + [sandbox.project] * sandbox.is_live)
    if sandbox.workspace == "sync":
        _check_sync(change)
    if sandbox.workspace == "clone" and not git.locate(sandbox.project):
        raise discovery.no_repository(sandbox)
    if sandbox.is_live and sandbox.git == "ro" and not os.path.lexists(f"{sandbox.project}/.git"):
        raise SbxError(f"--git ro needs a repository, and {sandbox.project} is none", "run `git init` first")


def _check_sync(change: Change) -> None:
    from sbx.project import file
    from sbx.workspace.sync import support

    sandbox = change.sandbox
    own = file.parse(change.spec.project_file or "", Path(sandbox.project)).guest_only
    if why := support.obstacle(sandbox.project, load_settings().files, own):
        raise CannotSyncError(
            f"{sandbox.project} cannot be synced: {why}",
            "use --workspace mount to share the folder itself, or --clone for a private copy",
        )


def _differing_flag(change: Change) -> str | None:
    sandbox, options = change.sandbox, change.spec
    if options.workspace not in (None, sandbox.workspace):
        return f"--workspace {options.workspace}"
    if options.git not in (None, sandbox.git):
        return f"--git {options.git}"
    if options.mount or options.hide:
        from sbx.workspace import mounts, secret_files

        for text in options.mount:
            if mounts.parse(text) not in sandbox.mounts:
                return f"--mount {text}"
        for glob in options.hide:
            if secret_files.normal_glob(glob, sandbox.project) not in sandbox.hide:
                return f"--hide {glob}"
    return None


def _mention_moved(sandbox: SandboxRecord) -> None:
    for other in store.sandboxes() if sandbox.primary else ():
        if (
            other.primary
            and Path(other.project).name == Path(sandbox.project).name
            and not os.path.exists(other.project)
        ):
            events.notice(
                f"If this project was {other.project}, `sbx relocate {other.name}` brings its sandbox here."
            )


def _holding_sbx(sandbox: SandboxRecord) -> str | None:
    """A checkout of sbx, or a project whose virtual environment has it."""
    writable = [each.host for each in sandbox.mounts if not each.read_only]
    writable += [sandbox.project] if sandbox.is_live else []
    return next(filter(Path(__file__).resolve().is_relative_to, writable), None)
