"""What a fork takes over. Whatever restricts always passes on; what allows passes only on request."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sbx.policy import presets, sensitive, store
from sbx.policy.registries import Registries, registries_path
from sbx.policy.rules import Rule
from sbx.state.sandbox import Sandbox


def restrictions(rules: Iterable[Rule]) -> Iterator[Rule]:
    """A rule that asks, or limits pushes or sizes, also binds other allows. Dropping it would free those."""
    for rule in rules:
        limits = rule.git_push or rule.max_request is not None or rule.max_response is not None
        if rule.effect == "deny":
            yield rule
        elif (limits or rule.effect == "ask") and not rule.audit_only:
            yield replace(rule, limits_only=True, tunnel=False, private=False, model=False, registry=False)


def pass_on(parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
    if marked := sensitive.marked(parent):
        sensitive.mark(child, marked)
    if registries_path(parent).exists():
        Registries.load(registries_path(parent)).save(registries_path(child))
    theirs, shared = store.read(parent), store.read(None)
    with store.edit(child) as ours:
        if inherit_grants:
            ours.presets = theirs.presets
            ours.add(theirs.rules)
            return
        ours.add(restrictions(theirs.rules))
        if theirs.presets is not None:
            usual = presets.expand(store.chosen_presets(shared, store.PolicyFile()))
            had = presets.expand(theirs.presets)
            ours.presets = [name for name in had if name in usual] or ["locked"]
            dropped = presets.rules_of([name for name in had if name not in usual], Registries())
            ours.add(replace(rule, source="sandbox") for rule in restrictions(dropped))
