"""Saving a new sandbox as it is just after its set-up, so that the project's next one starts from that.

It is saved before any agent has run or got the user's files, and only if nothing private can have got in.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from sbx.audit import reader
from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import SbxError, explain
from sbx.base.text import one_line, some
from sbx.config.settings import load_settings
from sbx.images import store as images
from sbx.policy import store as rules
from sbx.policy.rules import INHERITED, Rule, make_rule, split_hosts
from sbx.project import devcontainer, file, trust
from sbx.proxy.step import authority_path
from sbx.sandbox import remotes
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Container, GuestHooks
from sbx.sandbox.step import Change, Step
from sbx.secrets.grants import SigningGrant
from sbx.tree import nofollow
from sbx.vm.calls import replace_state, save_set_up
from sbx.workspace import boot_settings, git
from sbx.workspace.record import Workspace
from sbx.workspace.review import touched_since
from sbx.workspace.sync.record import SyncState

# Tags like `latest` and version ranges move on, and no digest of the project's files shows that.
_MAX_AGE = 14 * 86400
_MAX_KEPT = 2
_AUTHORITY = "authority.pem"


class Products(files.Document):
    """The files that a set-up wrote in a project that is synced or mounted."""

    NAME: ClassVar[str] = "products.json"

    paths: list[str] = []
    # What `_origin` gave for the sandbox that saved it, and the tag of its sync.
    origin: list[str] = []
    tag: str | None = None
    # Whether git in its guest may be set to sign.
    signs: bool = False


def set_ups_dir() -> Path:
    """By project, and then by the digest of their inputs."""
    return paths.cache_dir() / "set-ups"


def name_of(project: str) -> str:
    return hashlib.sha256(os.fsencode(project)).hexdigest()[:32]


def _is_fresh(folder: Path) -> bool:
    try:
        return time.time() - folder.stat().st_mtime < _MAX_AGE
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """A temporary folder to fill. It replaces `folder`, and the project's oldest ones go."""
    with files.locked(paths.private(folder.parent) / ".lock"):
        with files.staging_folder(folder) as draft:
            yield draft
            shutil.rmtree(folder, ignore_errors=True)
        kept = sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime)
        for old in (*kept[:-_MAX_KEPT], *folder.parent.glob(".*.draft")):
            shutil.rmtree(old, ignore_errors=True)


def stale() -> list[Path]:
    return [folder for folder in set_ups_dir().glob("*/[!.]*") if not _is_fresh(folder)]


class WarmStep(Step):
    def apply(self, change: Change) -> None:
        sandbox = change.sandbox
        hooks, source = GuestHooks.of(sandbox), Container.of(sandbox).source
        if not change.new or not (hooks.packages or hooks.setup or source):
            return
        if why := _private_input(change):
            events.notice(f"The set-up is not saved for the next sandbox, since it can read {why}.")
            return
        change.inputs = _inputs(sandbox)
        places = _places(sandbox, change.inputs)
        if change.spec.cache is False:
            for each in places:
                shutil.rmtree(each.parent, ignore_errors=True)
            return
        own = change.saved_set_up = places[0]
        if sandbox.task and not _is_fresh(own):
            # What the user has allowed the project since its set-up is no reason to run that again.
            places += _places(sandbox, change.inputs, _rules_at_first(change))
        if not any(map(_is_fresh, places)):
            _take_turn(change, own)
        if found := next(filter(_is_fresh, places), None):
            change.set_up_lock.close()
            if _start_from(sandbox, found):
                change.is_warm, change.saved_set_up = True, found


def _take_turn(change: Change, folder: Path) -> None:
    """Of several sandboxes with the same inputs, the first runs the set-up while the others wait.

    They wait only once. If it saves nothing, they all run their own at the same time.
    """
    lock, has_waited = paths.private(folder.parent) / f".{folder.name}.lock", False

    def waiting() -> None:
        nonlocal has_waited
        has_waited = True
        events.notice("Waiting for another sandbox of this project, which is running the same set-up")

    with contextlib.suppress(FileNotFoundError):  # --no-cache has removed the folder
        change.set_up_lock.enter_context(files.locked(lock, waiting))
        change.set_up_lock.callback(lock.unlink, missing_ok=True)
    if has_waited or not _may_save(change.sandbox):
        change.set_up_lock.close()
    # `sbx trust` does not reach a sandbox that is not created yet.
    if has_waited and change.spec.project_file not in (None, trust.text_for(change.sandbox)):
        raise SbxError(f"the trust in {file.NAME} changed while this sandbox was waiting", "try again")


def _start_from(sandbox: SandboxRecord, folder: Path) -> bool:
    try:
        products = Products.load_or_new(folder / Products.NAME)
        # After a `git clean`, or in a new worktree, only a new set-up brings them back.
        if missing := [each for each in products.paths if not os.path.lexists(f"{sandbox.project}/{each}")]:
            events.notice(
                f"The saved set-up is not used, since this folder lacks {one_line(some(missing))}, which it "
                "wrote. Commit or ignore such files."
            )
            return False
        if sandbox.workspace == "sync" and products.origin != _origin(sandbox):
            with SyncState.editing(sandbox) as state:
                state.inherits_from = products.tag
        # Its running programs have loaded that CA, as a fork's have.
        files.write_atomic(authority_path(sandbox), (folder / _AUTHORITY).read_bytes())
        replace_state(sandbox, folder)
    except (SbxError, OSError) as error:
        events.warn(f"the project's saved set-up is of no use, and is dropped: {explain(error) or error}")
        shutil.rmtree(folder, ignore_errors=True)
        return False
    # The guest of another saver would keep that folder's files, since the sync knows only this one's tag.
    if Products.load_or_new(folder / Products.NAME) != products:
        raise SbxError("the project's saved set-up was replaced just now", "try again")
    if products.signs and not (sandbox.task or SigningGrant.holder_for(sandbox)):
        SigningGrant().store(sandbox)  # an empty grant resets git's settings, as in a fork
    boot_settings.decide(sandbox, load_settings())
    note(sandbox, "lifecycle", event="warm", inputs=folder.name)
    events.notice("Starting from the project's saved set-up. --no-cache sets it up anew.")
    return True


def _origin(sandbox: SandboxRecord) -> list[str]:
    """While this is the same, a sync can go on from what the saved guest had agreed on."""
    from sbx.workspace import discovery

    return [*discovery.identity_at(sandbox.project), sandbox.git]


def _may_save(sandbox: SandboxRecord) -> bool:
    """Not from files that a task's agent wrote. The next check would start from that."""
    if sandbox.task:
        return not (sandbox.task.is_check or sandbox.task.is_foreign)
    return not Path(sandbox.project).is_relative_to(paths.worktrees_dir())


def _private_input(change: Change) -> str | None:
    sandbox = change.sandbox
    committed = file.parse(change.spec.project_file or "", Path(sandbox.project)).env
    found = {
        "variables from outside sbx.toml": sandbox.env.items() - committed.items(),
        "an env file": change.spec.env_file,
        "folders outside the project": sandbox.mounts,
        "ignored files that you chose to include": sandbox.include,
        "secret files that you chose to show": load_settings().files.show
        or [glob for glob in sandbox.hide if glob.strip().startswith("!")],
    }
    return next((why for why, present in found.items() if present), None)


def _inputs(sandbox: SandboxRecord) -> dict[str, str]:
    commands, source = GuestHooks.of(sandbox).setup, Container.of(sandbox).source
    unseen = set() if sandbox.workspace == "mount" else set(_unseen(sandbox))
    return devcontainer.set_up_inputs(sandbox.project, commands, source, unseen)


def _unseen(sandbox: SandboxRecord) -> Iterator[str]:
    """What git ignores, and worktrees inside the project. They would set a checkout apart from its tasks."""
    for each in Workspace.of(sandbox).repositories:
        repository = git.Git(each.git_dir, os.path.join(sandbox.project, each.path))
        ignored = repository("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        yield from (os.path.join(each.path, path.rstrip("/")) for path in git.split(ignored))
        for entry in Path(git.common_dir(each.git_dir)).glob("worktrees/*"):
            back = nofollow.read(f"{entry}/gitdir", 4096)
            if back and (
                inside := nofollow.below(os.path.dirname(git.follow(str(entry), back)), sandbox.project)
            ):
                yield inside


def _rules_at_first(change: Change) -> list[Rule]:
    """A task's rules, without those that were added to its project by hand and allow something."""
    usual = {str(make_rule(each)) for each in split_hosts(change.defaults.allow if change.defaults else [])}
    found = rules.load(change.sandbox).rules
    return [
        each for each in found if each.source != INHERITED or each.effect != "allow" or str(each) in usual
    ]


def _owners(sandbox: SandboxRecord) -> list[str]:
    """The folders whose set-ups it may start from. What it saves belongs to the first.

    A worktree may hold an agent's or a stranger's code, so the main checkout never starts from its set-up.
    """
    main = f"{remotes.client_folder(sandbox.project) or ''}{sandbox.guest_path or sandbox.project}"
    if sandbox.task:
        return [main, sandbox.users_folders[0]]
    return [sandbox.project, main] if (remotes.origin_of(sandbox.project) or sandbox).checkout else [main]


def _places(
    sandbox: SandboxRecord, inputs: dict[str, str], with_rules: list[Rule] | None = None
) -> list[Path]:
    from sbx.vm import domain

    settings = load_settings()
    hooks, source, policy = GuestHooks.of(sandbox), Container.of(sandbox).source, rules.load(sandbox)
    # An agent's own rules lead only to its model, which set-up cannot use without a secret.
    found = policy.rules if with_rules is None else with_rules
    opened = {str(rule) for rule in found if not rule.source.startswith(("preset:", "profile:"))}
    parts = [
        (images.of(sandbox).digest, domain.software_key(images.guest_archive()), settings.accel),
        (sandbox.cpus, int(sandbox.memory), int(sandbox.disk), sandbox.workspace, sandbox.hide),
        # Only a mount's guest differs if git is read-only.
        sandbox.git if sandbox.workspace == "mount" else None,
        (sandbox.env, hooks.packages, hooks.setup, source, policy.presets, sorted(opened)),
        sandbox.include,
        boot_settings.wanted(sandbox, settings),
        sandbox.guest_root,
        inputs,
    ]
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
    return [set_ups_dir() / name_of(each) / digest for each in _owners(sandbox)]


def mark_done(change: Change) -> None:
    """Only once the workspace is in place. After an interruption before that, set-up runs in full."""
    assert change.saved_set_up
    with contextlib.suppress(FileNotFoundError):
        Container.load(change.saved_set_up / Container.NAME).store(change.sandbox)
    with GuestHooks.editing(change.sandbox) as hooks:
        hooks.installed, hooks.done = hooks.packages, hooks.setup


def _private_use(sandbox: SandboxRecord) -> str | None:
    """What the audit trail shows that could have left something private, or an agent's work, in the guest."""
    hooks, commands = GuestHooks.of(sandbox), 0
    kinds = ["egress", "mcp", "signature", "command", "helper", "lifecycle"]
    for record in reader.records(sandbox.id, kinds):
        if record.get("include"):
            return "ignored files were included while it ran"
        if record.get("secrets"):
            return "it used a secret"
        if record["kind"] in ("mcp", "signature"):
            return "it used an MCP server or a signing key"
        commands += record["kind"] == "command" or record.get("job") == "copy_in"
    return "another command ran beside it" if commands > len(hooks.setup) + bool(hooks.packages) else None


def _products(sandbox: SandboxRecord) -> Products:
    written: Iterable[str] = ()
    if sandbox.workspace == "mount":
        written = touched_since(sandbox.project, sandbox.created or 0)
    elif sandbox.workspace == "sync":  # not what the user wrote meanwhile, which no worktree would have
        from sbx.workspace.undo.delta import changes_since

        changed = changes_since(sandbox.project, sandbox.id, sandbox.created or 0).files
        written = (each.path for each in changed if os.path.lexists(f"{sandbox.project}/{each.path}"))
    origin = _origin(sandbox) if sandbox.workspace == "sync" else []
    signs = SigningGrant.holder_for(sandbox) is not None
    return Products(
        paths=list(filter(nofollow.is_utf8, written)), origin=origin, tag=sandbox.id[:8], signs=signs
    )


def save(change: Change) -> None:
    """A failure costs only the next sandbox's time."""
    sandbox, folder = change.sandbox, change.saved_set_up
    if folder is None or not _may_save(sandbox):
        return
    try:
        # It may have added some itself, such as a first lock file, and the next sandbox will find those.
        if sandbox.is_live and (now := _inputs(sandbox)).items() > change.inputs.items():
            folder = _places(sandbox, now)[0]
        with writing(folder) as draft:
            if not (why := _private_use(sandbox)):
                events.notice("Saving the set-up, for this project's next sandbox")
                save_set_up(sandbox, draft)
            if why := why or _private_use(sandbox):
                raise SbxError(why)
            files.write_atomic(draft / _AUTHORITY, authority_path(sandbox).read_bytes())
            _products(sandbox).save(draft / Products.NAME)
            if (stored := Container.of(sandbox)).source:
                stored.save(draft / Container.NAME)
    except (SbxError, OSError) as error:
        said = explain(error)
        events.notice(f"The set-up is not saved for the next sandbox: {said.message if said else error}.")
