"""What a fork inherits: always the rules that restrict, and the rules that allow only on request."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from sbx.policy import sensitive, store
from sbx.policy.go_modules import CommittedModules
from sbx.policy.narrowing import presets_within, restrictions
from sbx.policy.registries import Registries, registries_path
from sbx.policy.rules import Rule
from sbx.state.sandbox import SandboxRecord


def pass_on(parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
    if marked := sensitive.marked(parent):
        sensitive.mark(child, marked)
    if registries_path(parent).exists():
        Registries.load(registries_path(parent)).save(registries_path(child))
    if (parent.folder / CommittedModules.NAME).exists():
        CommittedModules.of(parent).store(child)
    theirs = store.read(parent)
    if not inherit_grants:
        keep_restrictions(parent, theirs)
    with store.edit(child) as ours:
        ours.presets = theirs.presets
        ours.add(theirs.rules)


def keep_restrictions(sandbox: SandboxRecord, stored: store.PolicyFile) -> None:
    """Leave only what denies or limits, and no preset that a new sandbox would lack."""
    had, stored.rules = stored.rules, []
    stored.add(restrictions(had))
    if stored.presets is not None:
        usual = store.chosen_presets(store.read_shared(sandbox), store.PolicyFile())
        _limit_presets(stored, stored.presets, within=usual)


def _limit_presets(ours: store.PolicyFile, wanted: Sequence[str], within: Sequence[str]) -> None:
    ours.presets, limits = presets_within(wanted, within)
    ours.add(replace(rule, source="sandbox") for rule in limits)


def follow_presets(fork: SandboxRecord, ours: store.PolicyFile, wanted: Sequence[str] | None) -> None:
    """Apply the project's new presets, or the defaults for None. A fork never gains access from this."""
    shared = store.read_shared(fork)
    had = store.chosen_presets(shared, ours)
    _limit_presets(ours, wanted or store.chosen_presets(shared, store.PolicyFile()), within=had)


def follow_rules(had: Collection[Rule], wanted: Sequence[Rule]) -> list[Rule]:
    """A fork keeps the project rules that it already has, and takes only the restrictions of new ones."""
    return [rule for rule in wanted if rule in had] + [
        *restrictions(rule for rule in wanted if rule not in had)
    ]
