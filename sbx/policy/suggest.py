"""The narrowest rules that cover what a sandbox asked for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.policy.decision import Decision, RefUpdate, Request
from sbx.policy.engine import Policy
from sbx.policy.git import git_call
from sbx.policy.matching import narrowest
from sbx.policy.names import canonical_host
from sbx.policy.rules import Rule
from sbx.policy.urlpaths import read_path

# More different names than this at one level of a path are taken for a variable.
_MOST_LITERAL = 4
_MOST_PATHS = 5000


class Suggestion(NamedTuple):
    rule: Rule
    requests: int


def _request(record: Mapping[str, Any]) -> Request | None:
    try:
        host = canonical_host(record["host"])
    except (SbxError, KeyError):
        return None
    refs = tuple(
        RefUpdate(ref.lstrip(":"), "1", "0" if ref[:1] == ":" else "1") for ref in record.get("refs", ())
    )
    target = record.get("path", "") + ("?service=git-receive-pack" if record.get("push") else "")
    if record.get("method") and not target:
        return None
    return Request(
        host, record["port"], record.get("method", ""), target, refs=refs, upgrade="upgrade" in record
    )


def _is_loose(decision: Decision, denied_only: bool) -> bool:
    """Whether no rule covers it, or only one that covers much more."""
    if decision.remedy or (decision.audited and decision.rule):
        return True
    broad = decision.allowed and decision.rule is not None and not decision.rule.selective
    return (
        broad
        and not denied_only
        and decision.rule is not None
        and not decision.rule.source.startswith("profile:")
    )


def suggest(
    policy: Policy, records: Iterable[Mapping[str, Any]], denied_only: bool = False
) -> list[Suggestion]:
    """What a deny rule stopped is left out: the user meant that."""
    counts: Counter[Rule] = Counter()
    paths: dict[Rule, set[str]] = defaultdict(set)
    refs: dict[Rule, set[str]] = defaultdict(set)
    for record in records:
        request = _request(record) if "port" in record else None
        if request is None or not _is_loose(decision := policy.decide(request), denied_only):
            continue
        if not decision.remedy and record["decision"] == "deny":
            continue  # a rule has mended it since, or no rule can
        path = read_path(request.path)
        rule = narrowest(request, git_call(request.method, path.bare, request.target) if path else None)
        rule = replace(rule, private=bool(decision.rule and decision.rule.private))
        if record.get("mode") == "tunnel":
            rule = replace(rule, tunnel=True)
        key = replace(rule, git_push=("",)) if rule.git_push else replace(rule, paths=())
        counts[key] += record.get("count", 1)
        if rule.git_push:
            refs[key].update(rule.git_push)
        elif rule.methods:
            paths[key].update(rule.paths if rule.paths and len(paths[key]) < _MOST_PATHS else ["/**"])
    whole = {(rule.host, rule.port) for rule in counts if rule.selective}
    found = []
    for key, count in counts.items():
        # A refused connection says less than the requests that were seen at the same place.
        if not key.selective and not key.tunnel and key.port is None and (key.host, key.port) in whole:
            continue
        globs = () if "/**" in paths[key] else generalise(paths[key])
        rule = replace(key, git_push=tuple(sorted(refs[key]))) if key.git_push else replace(key, paths=globs)
        found.append(Suggestion(rule, count))
    return sorted(found, key=lambda each: (each.rule.host, str(each.rule)))


def generalise(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(_below([path.split("/")[1:] for path in paths])))


def _below(tails: list[list[str]]) -> set[str]:
    groups = defaultdict(list)
    for tail in filter(None, tails):
        groups[tail[0]].append(tail[1:])
    found = {""} if [] in tails else set()
    if len(groups) <= _MOST_LITERAL:
        return found | {f"/{name}{rest}" for name, group in groups.items() for rest in _below(group)}
    rests = _below([tail[1:] for tail in tails if tail])
    # An escaped slash is one segment to some servers and two to others.
    if len(rests) > _MOST_LITERAL or any("%2f" in name.lower() for name in groups):
        return {"/**"}
    return found | {f"/*{rest}" for rest in rests}
