"""Stored rules: one file for all sandboxes, and one for each."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from sbx.base import paths
from sbx.base.errors import SbxError, explain
from sbx.base.files import Document, SandboxDocument, locked
from sbx.policy import presets
from sbx.policy.engine import Policy
from sbx.policy.presets import CommittedModules, Registries, registries_path
from sbx.policy.rules import Rule, check_stored
from sbx.sandbox import origin
from sbx.sandbox.record import SandboxRecord

# Marks a sandbox that has read sensitive data. The mark is on the host, so a rollback does not clear it.


class Mark(SandboxDocument):
    NAME: ClassVar[str] = "sensitive.json"

    servers: list[str] = []


def sensitive_servers(sandbox: SandboxRecord) -> tuple[str, ...]:
    """The servers that it has read from."""
    return tuple(Mark.of(sandbox).servers)


def mark_sensitive(sandbox: SandboxRecord, servers: Iterable[str]) -> tuple[str, ...]:
    with Mark.editing(sandbox) as stored:
        stored.servers = sorted({*stored.servers, *servers})
    return tuple(stored.servers)


def clear_sensitive(sandbox: SandboxRecord) -> tuple[str, ...]:
    """Returns what the mark was."""
    with Mark.editing(sandbox) as stored:
        before, stored.servers = stored.servers, []
    return tuple(before)


# Keeping only what restricts, and only the presets that two choices have in common.


def restrictions(rules: Iterable[Rule]) -> Iterator[Rule]:
    """The restricting part of each rule. Ask rules and push or size limits also restrict other rules."""
    for rule in rules:
        limits = rule.git_push or rule.max_request is not None or rule.max_response is not None
        if rule.effect == "deny":
            yield rule
        elif (limits or rule.effect == "ask") and not rule.audit_only:
            opening = dict.fromkeys(("tunnel", "private", "model", "registry", "login"), False)
            yield replace(rule, limits_only=True, **opening)


def presets_within(wanted: Sequence[str], within: Sequence[str]) -> tuple[list[str], list[Rule]]:
    """The presets that both name or include, and the restrictions of the other `wanted` ones."""
    offered, allowed = presets.expand(wanted), presets.expand(within)
    kept = [name for name in offered if name in allowed]
    included = {inner for name in kept for inner in offered[name].include}
    dropped = presets.rules_of([name for name in offered if name not in allowed], Registries())
    return [name for name in kept if name not in included] or kept or ["locked"], [*restrictions(dropped)]


class PolicyFile(Document, forbid_unknown_fields=True):
    revision: int = 0
    # None leaves the choice to the global file, and then to the default.
    presets: list[str] | None = None
    rules: list[Rule] = []

    def add(self, rules: Iterable[Rule]) -> None:
        """A rule that is there already gets the new expiry."""
        self.rules = list({rule.id: rule for rule in (*self.rules, *rules)}.values())


def path_of(sandbox: SandboxRecord | None) -> Path:
    return paths.config_dir() / "policy.json" if sandbox is None else sandbox.folder / "policy.json"


def read(sandbox: SandboxRecord | None) -> PolicyFile:
    """None is the global file."""
    return _read(path_of(sandbox), is_global=sandbox is None)


def _of_client(sandbox: SandboxRecord) -> list[Path]:
    """The copy of the global file of the client that made it."""
    return [folder / "policy.json"] if (folder := origin.client_folder(sandbox.project)) else []


def read_shared(sandbox: SandboxRecord) -> PolicyFile:
    """The global rules that hold for it: this machine's, and its client's."""
    shared = read(None)
    for theirs in (_read(path, is_global=True) for path in _of_client(sandbox)):
        shared.rules += theirs.rules
        shared.revision += theirs.revision
        if shared.presets is None:
            shared.presets = theirs.presets
        elif theirs.presets is not None:  # neither side opens what the other has shut
            both, limits = presets_within(theirs.presets, shared.presets)
            shared.rules += limits + presets_within(shared.presets, theirs.presets)[1]
            shared.presets = both
    return shared


def _read(path: Path, is_global: bool) -> PolicyFile:
    stored = PolicyFile.load_or_new(path)
    try:
        for rule in stored.rules:
            check_stored(rule)
    except SbxError as error:
        raise SbxError(f"{path} is damaged: {error.message}", "repair it, or move it away") from None
    if is_global:
        stored.rules = [msgspec.structs.replace(rule, source="global") for rule in stored.rules]
    return stored


@contextlib.contextmanager
def edit(sandbox: SandboxRecord | None) -> Iterator[PolicyFile]:
    """The revision rises, and the file is written, only if the block changes something."""
    path = path_of(sandbox)
    with locked(path.with_name(f".{path.name}.lock")):
        stored, now = read(sandbox), time.time()
        stored.rules = [rule for rule in stored.rules if rule.expires is None or rule.expires > now]
        before = msgspec.json.encode(stored)
        yield stored
        if msgspec.json.encode(stored) != before:
            for rule in stored.rules:
                check_stored(rule)
            stored.revision += 1
            stored.save(path)


def chosen_presets(shared: PolicyFile, own: PolicyFile) -> list[str]:
    return next(each for each in (own.presets, shared.presets, [presets.DEFAULT]) if each is not None)


def selector(sandbox: SandboxRecord) -> tuple[str, ...]:
    return () if sandbox.primary else ("-n", sandbox.name)


def stamp(sandbox: SandboxRecord) -> list[tuple[int, int, int] | None]:
    """Changes when a file that `load` reads does."""

    def of(path: Path) -> tuple[int, int, int] | None:
        try:
            found = path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    own_presets = sorted(presets.own_folder().glob("*.toml"))
    files = (path_of(None), path_of(sandbox), Mark.file(sandbox), presets.learned_path(), *own_presets)
    return list(map(of, (*files, *_of_client(sandbox))))


def load(sandbox: SandboxRecord, registries: Registries | None = None) -> Policy:
    """The sandbox's current policy. Raises SbxError if any part of it cannot be read."""
    try:
        return _load(sandbox, registries)
    except OSError as error:
        raise explain(error) or error from None


def _load(sandbox: SandboxRecord, registries: Registries | None) -> Policy:
    shared, own = read_shared(sandbox), read(sandbox)
    chosen = chosen_presets(shared, own)
    registries = registries or Registries.load_or_new(registries_path(sandbox))
    rules, now = [*own.rules, *shared.rules, *presets.rules_of(chosen, registries)], time.time()
    return Policy(
        (rule for rule in rules if rule.expires is None or rule.expires > now),
        name=sandbox.name,
        selector=selector(sandbox),
        revision=shared.revision + own.revision,
        presets=chosen,
        sensitive=sensitive_servers(sandbox),
        go_modules=CommittedModules.of(sandbox).modules,
    )
