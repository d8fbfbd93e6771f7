"""The narrowest rules that cover what a sandbox asked for."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.http.names import canonical_host
from sbx.http.urlpaths import read_path
from sbx.policy.decision import RefUpdate, Request
from sbx.policy.engine import Policy
from sbx.policy.matching import narrowest
from sbx.policy.rules import Operation, Rule, git_operation

# More different names than this at one level of a path are taken for a variable.
_MAX_LITERAL = 4
_MAX_PATHS = 5000
_MAX_SEGMENTS = 30


class Suggestion(NamedTuple):
    rule: Rule
    requests: int


def _request(policy: Policy, record: Mapping[str, Any]) -> Request | None:
    """None for a condensed record that has lost its path."""
    method, path = record.get("method", ""), record.get("path", "")
    if "port" not in record or (method and not path):
        return None
    try:
        host = canonical_host(record["host"])
    except SbxError:
        return None
    target = f"{path}?service=git-receive-pack" if "push" in record else path
    refs = tuple(map(RefUpdate.named, record.get("refs", ())))
    named = policy.rules_at(host, record["port"]).programs
    return Request(
        host,
        record["port"],
        method,
        target,
        refs=refs,
        upgrade="upgrade" in record,
        operations=tuple(map(Operation.named, record.get("graphql", ()))) or None,
        programs=tuple((each, each in record.get("programs", ())) for each in named),
        package_client="package_client" in record,
    )


def _wanted(policy: Policy, request: Request, was_denied: bool, denied_only: bool) -> Rule | None:
    """A rule to suggest, if no rule covers the request or only a much broader one does."""
    decision = policy.decide(request)
    by = decision.rule
    if request.operations and decision.remedy:
        # The log has no arguments, so a rule that names one cannot be seen to match.
        return decision.remedy if was_denied else None
    if decision.remedy and request.method and decision.remedy.host != request.host:
        return decision.remedy  # for the host of a Go module
    if not decision.remedy:
        # Skip requests that a deny rule blocks on purpose, and denials that a newer rule has since allowed.
        if not decision.allowed or was_denied or by is None:
            return None
        if not decision.audited and (denied_only or by.selective or by.source.startswith("profile:")):
            return None
    path = read_path(request.path)
    rule = narrowest(request, git_operation(request.method, path.bare, request.target) if path else None)
    rule = replace(
        rule,
        private=bool(by and by.private),
        tunnel=decision.mode == "tunnel",
        programs=by.programs if by else (),
    )
    return None if by and replace(by, expires=None, source=rule.source) == rule else rule


def suggest(
    policy: Policy, records: Iterable[Mapping[str, Any]], denied_only: bool = False
) -> list[Suggestion]:
    wanted = functools.lru_cache(maxsize=20_000)(functools.partial(_wanted, policy, denied_only=denied_only))
    counts: Counter[Rule] = Counter()
    paths: dict[Rule, set[str]] = defaultdict(set)
    refs: dict[Rule, set[str]] = defaultdict(set)
    for record in records:
        request = _request(policy, record)
        if request is None or (rule := wanted(request, record["decision"] == "deny")) is None:
            continue
        if rule.graphql:  # one for each operation, so that each can be declined
            counts.update({replace(rule, graphql=(each,)): record.get("count", 1) for each in rule.graphql})
            continue
        key = replace(rule, git_push=("",)) if rule.git_push else replace(rule, paths=())
        counts[key] += record.get("count", 1)
        refs[key].update(rule.git_push)
        if not rule.git_push:
            paths[key].update(rule.paths if rule.paths and len(paths[key]) < _MAX_PATHS else ["/**"])
    detailed = {(rule.host, rule.port) for rule in counts if rule.selective}
    found = []
    for key, count in counts.items():
        if key.graphql:
            found.append(Suggestion(key, count))
        elif key.git_push:
            # The first step of a push names no ref, so its guessed glob gives way to the real refs.
            named = {ref for ref in refs[key] if "*" not in ref}
            found.append(Suggestion(replace(key, git_push=tuple(sorted(named or refs[key]))), count))
        # Prefer the rules for requests to a rule for a denied connection to the same host.
        elif key.selective or key.tunnel or (key.host, key.port) not in detailed:
            globs = () if "/**" in paths[key] else generalise(paths[key])
            found.append(Suggestion(replace(key, paths=globs), count))
    return sorted(found, key=lambda each: (each.rule.host, str(each.rule)))


def generalise(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(_below([path.split("/")[1:] for path in paths], _MAX_SEGMENTS)))


def _below(tails: list[list[str]], depth: int) -> set[str]:
    if depth == 0:
        return {"/**"}
    groups = defaultdict(list)
    for tail in filter(None, tails):
        groups[tail[0]].append(tail[1:])
    found = {""} if [] in tails else set()
    if len(groups) <= _MAX_LITERAL:
        return found | {f"/{name}{rest}" for name, some in groups.items() for rest in _below(some, depth - 1)}
    rests = _below([tail[1:] for tail in tails if tail], depth - 1)
    # An escaped slash is one segment to some servers and two to others.
    if len(rests) > _MAX_LITERAL or any("%2f" in name.lower() for name in groups):
        return {"/**"}
    return found | {f"/*{rest}" for rest in rests}
