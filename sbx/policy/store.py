"""Stored rules, and changes to them. There is one file for all sandboxes, and one for each.

Where a function takes None for the sandbox, it means the file for all.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from sbx.audit.log import note
from sbx.base import events, paths
from sbx.base.errors import SbxError, explain
from sbx.base.files import Document, SandboxDocument, locked
from sbx.config.options import Options
from sbx.http.names import HOST_LOOPBACK
from sbx.policy import presets
from sbx.policy.engine import Policy
from sbx.policy.presets import CommittedModules, Registries
from sbx.policy.rules import (
    ANY_HOST,
    INHERITED,
    Rule,
    RuleSpec,
    check_stored,
    make_rule,
    split_hosts,
    unexpired,
)
from sbx.sandbox import following, remotes
from sbx.sandbox import store as sandboxes
from sbx.sandbox.record import SandboxRecord


class SensitiveMark(SandboxDocument):
    """Of a sandbox that has read sensitive data. It is on the host, so a rollback does not clear it."""

    NAME: ClassVar[str] = "sensitive.json"

    servers: list[str] = []


def sensitive_servers(sandbox: SandboxRecord) -> tuple[str, ...]:
    """The servers that it has read from."""
    return tuple(SensitiveMark.of(sandbox).servers)


def sensitive_in_force(sandbox: SandboxRecord) -> tuple[str, ...]:
    """For a task also those of its project, whose files it gets."""
    holders = (sandbox, *following.sources(sandbox))
    return tuple(sorted({server for each in holders for server in sensitive_servers(each)}))


def mark_sensitive(sandbox: SandboxRecord, servers: Iterable[str]) -> tuple[str, ...]:
    with SensitiveMark.editing(sandbox) as stored:
        stored.servers = sorted({*stored.servers, *servers})
    return tuple(stored.servers)


def clear_sensitive(sandbox: SandboxRecord) -> None:
    with SensitiveMark.editing(sandbox) as stored:
        stored.servers = []


class PolicyFile(Document, forbid_unknown_fields=True):
    revision: int = 0
    # None leaves the choice to the global file, and then to the default.
    presets: list[str] | None = None
    rules: list[Rule] = []

    def add(self, rules: Iterable[Rule]) -> None:
        """A rule that is there already gets the new expiry."""
        self.rules = list({rule.id: rule for rule in (*self.rules, *rules)}.values())


class Answered(SandboxDocument):
    """The rules that `sbx approve --always` added. They stay with the sandbox that asked."""

    NAME: ClassVar[str] = "answered.json"

    # By id, each with the rule that it replaced, if any.
    rules: dict[str, Rule | None] = {}


def path_of(sandbox: SandboxRecord | None) -> Path:
    return paths.config_dir() / "policy.json" if sandbox is None else sandbox.folder / "policy.json"


def read(sandbox: SandboxRecord | None) -> PolicyFile:
    return _read(path_of(sandbox), is_global=sandbox is None)


def _of_client(sandbox: SandboxRecord) -> list[Path]:
    """The copy of the global file of the client that made it."""
    return [folder / "policy.json"] if (folder := remotes.client_folder(sandbox.project)) else []


def read_shared(sandbox: SandboxRecord) -> PolicyFile:
    """The global rules that hold for it: this machine's, and its client's."""
    shared = read(None)
    for theirs in (_read(path, is_global=True) for path in _of_client(sandbox)):
        join(shared, theirs)
    return shared


def join(ours: PolicyFile, theirs: PolicyFile) -> None:
    ours.rules += theirs.rules
    ours.revision += theirs.revision
    if ours.presets is None:
        ours.presets = theirs.presets
    elif theirs.presets is not None:  # neither side opens what the other has shut
        both, limits = presets_within(theirs.presets, ours.presets)
        ours.rules += limits + presets_within(ours.presets, theirs.presets)[1]
        ours.presets = both


def _read(path: Path, is_global: bool) -> PolicyFile:
    stored = PolicyFile.load_or_new(path)
    try:
        for rule in stored.rules:
            check_stored(rule)
    except SbxError as error:
        raise SbxError(f"{path} is damaged: {error.message}", "repair it, or move it away") from None
    if is_global:
        stored.rules = [replace(rule, source="global") for rule in stored.rules]
    return stored


def for_tasks(holder: SandboxRecord) -> PolicyFile:
    """What tasks inherit from it: neither its agents' rules, nor what answered its own requests."""
    stored, answered = read(holder), Answered.of(holder).rules
    kept = (answered.get(rule.id, rule) for rule in stored.rules if not rule.agent)
    stored.rules = list(filter(None, kept))
    return stored


def read_with_inherited(sandbox: SandboxRecord) -> PolicyFile:
    """Its own rules, and for a task also those of its project."""
    own, sources = read(sandbox), following.sources(sandbox)
    if any(each.created for each in sources):  # that one says what sbx.toml still opens
        own.rules = [rule for rule in own.rules if rule.source != "project" or not rule.opens]
    inherited = list(map(for_tasks, sources))
    for theirs in inherited:
        own.add(
            replace(rule, source=INHERITED) if rule.source == "sandbox" else rule for rule in theirs.rules
        )
        own.revision += theirs.revision
    chosen = next((each.presets for each in inherited if each.presets is not None), None)
    if own.presets is None:
        own.presets = chosen
    elif chosen is not None:
        own.add(presets_within(chosen, own.presets)[1])
    return own


def _as_own(stored: PolicyFile) -> list[Rule]:
    return [replace(rule, source="sandbox") if rule.source == INHERITED else rule for rule in stored.rules]


def stop_following(sandbox: SandboxRecord) -> None:
    """Make its own all that it inherits today."""
    if following.follows(sandbox):
        mark_sensitive(sandbox, sensitive_in_force(sandbox))
        with edit(sandbox) as stored:
            whole = read_with_inherited(sandbox)
            stored.presets, stored.rules = whole.presets, []
            stored.add(_as_own(whole))


def hand_down(sandbox: SandboxRecord, holder: SandboxRecord, defaults: Options) -> None:
    """Give a task's stand-in the restrictions of the sandbox, and what it still has of `defaults`."""
    theirs, named = for_tasks(sandbox), set(map(make_rule, split_hosts(defaults.allow)))
    mark_sensitive(holder, sensitive_servers(sandbox))
    with edit(holder) as ours:
        ours.add(rule for rule in theirs.rules if rule in named)
        ours.add(restrictions(rule for rule in theirs.rules if rule.source != "project"))
        if theirs.presets is not None:
            usual = ours.presets or presets.checked(defaults.preset) or presets_of(None)
            _limit_presets(ours, theirs.presets, within=usual)


@contextlib.contextmanager
def edit(sandbox: SandboxRecord | None) -> Iterator[PolicyFile]:
    """The revision rises, and the file is written, only if the block changes something."""
    path = path_of(sandbox)
    with locked(path.with_name(f".{path.name}.lock")):
        stored = read(sandbox)
        stored.rules = unexpired(stored.rules, time.time())
        before = msgspec.json.encode(stored)
        yield stored
        if msgspec.json.encode(stored) != before:
            for rule in stored.rules:
                check_stored(rule)
            stored.revision += 1
            stored.save(path)


def _chosen_presets(*files: PolicyFile) -> list[str]:
    """The choice of the first file that makes one."""
    return next((each.presets for each in files if each.presets is not None), [presets.DEFAULT])


def presets_of(sandbox: SandboxRecord | None) -> list[str]:
    return _chosen_presets(
        *([read_with_inherited(sandbox), read_shared(sandbox)] if sandbox else [read(None)])
    )


def selector(sandbox: SandboxRecord) -> tuple[str, ...]:
    return () if sandbox.primary else ("-n", sandbox.name)


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def stamp(sandbox: SandboxRecord) -> list[tuple[int, int, int] | None]:
    """Changes when a file that `load` reads does, other than those that a task inherits."""
    files = [path_of(None), path_of(sandbox), SensitiveMark.file(sandbox), presets.learned_path()]
    files += sorted(presets.own_folder().glob("*.toml"))
    return list(map(stamp_of, files + _of_client(sandbox)))


def load(sandbox: SandboxRecord, registries: Registries | None = None) -> Policy:
    """The sandbox's current policy. Raises SbxError if any part of it cannot be read."""
    try:
        shared, own = read_shared(sandbox), read_with_inherited(sandbox)
        chosen = _chosen_presets(own, shared)
        rules = [*own.rules, *shared.rules, *presets.rules_of(chosen, registries or Registries.of(sandbox))]
        return Policy(
            unexpired(rules, time.time()),
            name=sandbox.name,
            selector=selector(sandbox),
            revision=shared.revision + own.revision,
            presets=tuple(chosen),
            sensitive=sensitive_in_force(sandbox),
            go_modules=tuple(CommittedModules.of(sandbox).modules),
        )
    except OSError as error:
        raise explain(error) or error from None


@contextlib.contextmanager
def recorded(sandbox: SandboxRecord | None) -> Iterator[PolicyFile]:
    """Edit the rules. A change that opens anything is not made unless it can be recorded."""
    with edit(sandbox) as stored:
        before, chosen = list(stored.rules), stored.presets
        yield stored
        old, new = set(before), set(stored.rules)
        added = [rule for rule in stored.rules if rule not in old]
        kept = {rule.id for rule in added}
        removed = [rule for rule in before if rule not in new and rule.id not in kept]
        changes: list[dict[str, Any]] = []
        for event, which in (("removed", removed), ("added", added)):
            if which:
                about = {"expires": which[0].expires, "source": which[0].source}
                changes.append({"event": event, "rules": list(map(str, which)), **about})
        if stored.presets != chosen:
            changes.append({"event": "preset", "presets": stored.presets})
        only_denies = stored.presets == chosen and not removed and all(r.effect == "deny" for r in added)
        for each in [sandbox] if sandbox else sandboxes.sandboxes():
            for change in changes:
                try:
                    note(each, "policy", **{key: value for key, value in change.items() if value is not None})
                except SbxError as error:
                    if not only_denies:
                        raise
                    events.warn(error.message)


def all_denied() -> list[Rule]:
    return [make_rule(each, deny=True) for each in (ANY_HOST, "0.0.0.0/0", "::/0", HOST_LOOPBACK)]


def deny_everything(sandbox: SandboxRecord) -> None:
    """Global rules too then open nothing."""
    with recorded(sandbox) as stored:
        stored.add(all_denied())


def set_rules(
    sandbox: SandboxRecord,
    source: str,
    allow: Iterable[str | RuleSpec] = (),
    deny: Iterable[str | RuleSpec] = (),
    *,
    model: Iterable[str | RuleSpec] = (),
    login: bool = False,
) -> None:
    """Replace the rules that come from a profile or the project."""
    wanted = [replace(make_rule(each, source=source), model=True) for each in model]
    wanted += [make_rule(each, source=source) for each in allow]
    wanted = [replace(rule, login=login) for rule in wanted]
    wanted += [make_rule(each, source=source, deny=True) for each in deny]
    with recorded(sandbox) as stored:
        had = {rule for rule in stored.rules if rule.source == source}
        if source == "project" and sandbox.parent:
            # A fork keeps the project rules that it has, and takes only the restrictions of new ones.
            new = [rule for rule in wanted if rule not in had]
            wanted = [*(rule for rule in wanted if rule in had), *restrictions(new)]
        if had != set(wanted):
            stored.rules = [rule for rule in stored.rules if rule.source != source]
            stored.add(wanted)


# What a fork inherits: always the rules that restrict, and the rules that allow only on request.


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


def pass_on(parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
    if marked := sensitive_in_force(parent):
        mark_sensitive(child, marked)
    for document in (Registries, CommittedModules):
        if document.file(parent).exists():
            document.of(parent).store(child)
    theirs = read_with_inherited(parent)
    theirs.rules = _as_own(theirs)
    if not inherit_grants:
        keep_restrictions(parent, theirs)
    with edit(child) as ours:
        ours.presets = theirs.presets
        ours.add(theirs.rules)


def keep_restrictions(sandbox: SandboxRecord, stored: PolicyFile) -> None:
    """Leave only what denies or limits, and no preset that a new sandbox would lack."""
    had, stored.rules = stored.rules, []
    stored.add(restrictions(had))
    if stored.presets is not None:
        _limit_presets(stored, stored.presets, within=_chosen_presets(read_shared(sandbox)))


def _limit_presets(ours: PolicyFile, wanted: Sequence[str], within: Sequence[str]) -> None:
    ours.presets, limits = presets_within(wanted, within)
    ours.add(replace(rule, source="sandbox") for rule in limits)


def follow_presets(fork: SandboxRecord, ours: PolicyFile, wanted: Sequence[str] | None) -> None:
    """Apply the project's new presets, or the defaults for None. A fork never gains access from this."""
    shared = read_shared(fork)
    _limit_presets(ours, wanted or _chosen_presets(shared), within=_chosen_presets(ours, shared))
