"""Keeping only what restricts, and only the presets that two choices have in common."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from sbx.policy import presets
from sbx.policy.registries import Registries
from sbx.policy.rules import Rule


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
