"""Saving a new sandbox as it is just after its set-up, so that the project's next one starts from that.

It is saved before any agent has run or got the user's files, and only if nothing private can have got in.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from sbx.audit import reader
from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import SbxError, explain
from sbx.config.settings import load_settings
from sbx.images import store as images
from sbx.policy import store as rules
from sbx.project import devcontainer, file
from sbx.proxy.step import authority_path
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Container, GuestHooks
from sbx.sandbox.step import Change, Step
from sbx.tree.nofollow import is_utf8
from sbx.vm.calls import replace_state, save_set_up
from sbx.workspace import boot_settings
from sbx.workspace.review import touched_since

# Tags like `latest` and version ranges move on, and no digest of the project's files shows that.
_MAX_AGE = 14 * 86400
_MAX_KEPT = 2
_AUTHORITY = "authority.pem"


class Products(files.Document):
    """The files that a set-up wrote in a project that is synced or mounted."""

    NAME: ClassVar[str] = "products.json"

    paths: list[str] = []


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
        folder = change.saved_set_up = _place(sandbox, change.inputs)
        if change.spec.cache is False:
            shutil.rmtree(folder.parent, ignore_errors=True)
            change.saved_set_up = None
        if not _is_fresh(folder):
            return
        try:
            products = Products.load_or_new(folder / Products.NAME)
            if not all(os.path.lexists(f"{sandbox.project}/{each}") for each in products.paths):
                return  # after a `git clean`, say, only a new set-up brings them back
            # Its running programs have loaded that CA, as a fork's have.
            files.write_atomic(authority_path(sandbox), (folder / _AUTHORITY).read_bytes())
            replace_state(sandbox, folder)
        except (SbxError, OSError) as error:
            events.warn(f"the project's saved set-up is of no use, and is dropped: {explain(error) or error}")
            shutil.rmtree(folder, ignore_errors=True)
            return
        boot_settings.decide(sandbox, load_settings())
        change.is_warm = True
        note(sandbox, "lifecycle", event="warm", inputs=folder.name)
        events.notice("Starting from the project's saved set-up. --no-cache sets it up anew.")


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
    return devcontainer.set_up_inputs(sandbox.project, commands, source)


def _place(sandbox: SandboxRecord, inputs: dict[str, str]) -> Path:
    from sbx.vm import domain

    settings = load_settings()
    hooks, source, policy = GuestHooks.of(sandbox), Container.of(sandbox).source, rules.load(sandbox)
    # An agent's own rules lead only to its model, which set-up cannot use without a secret.
    opened = [str(rule) for rule in policy.rules if not rule.source.startswith(("preset:", "profile:"))]
    parts = [
        (images.of(sandbox).digest, domain.software_key(images.guest_archive()), settings.accel),
        (sandbox.cpus, int(sandbox.memory), int(sandbox.disk), sandbox.workspace, sandbox.git, sandbox.hide),
        (sandbox.env, hooks.packages, hooks.setup, source, policy.presets, sorted(opened)),
        sandbox.include,
        boot_settings.wanted(sandbox, settings),
        inputs,
    ]
    return set_ups_dir() / name_of(sandbox.project) / hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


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


def save(change: Change) -> None:
    """A failure costs only the next sandbox's time."""
    sandbox, folder = change.sandbox, change.saved_set_up
    if folder is None:
        return
    try:
        # It may have added some itself, such as a first lock file, and the next sandbox will find those.
        if sandbox.is_live and (now := _inputs(sandbox)).items() > change.inputs.items():
            folder = _place(sandbox, now)
        with writing(folder) as draft:
            if not (why := _private_use(sandbox)):
                events.notice("Saving the set-up, for this project's next sandbox")
                save_set_up(sandbox, draft)
            if why := why or _private_use(sandbox):
                raise SbxError(why)
            files.write_atomic(draft / _AUTHORITY, authority_path(sandbox).read_bytes())
            written = touched_since(sandbox.project, sandbox.created or 0) if sandbox.is_live else {}
            Products(paths=list(filter(is_utf8, written))).save(draft / Products.NAME)
            if (stored := Container.of(sandbox)).source:
                stored.save(draft / Container.NAME)
    except (SbxError, OSError) as error:
        said = explain(error)
        events.notice(f"The set-up is not saved for the next sandbox: {said.message if said else error}.")
