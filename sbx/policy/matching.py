"""Whether one rule covers one request, and the narrowest rule that would."""

from msgspec.structs import replace

from sbx.policy import operations
from sbx.policy.addresses import effective_address
from sbx.policy.decision import READ_METHODS, RefUpdate, Request
from sbx.policy.git import GitOperation, ref_matches
from sbx.policy.index import HostRules
from sbx.policy.names import HOST_LOOPBACK
from sbx.policy.rules import DOWNLOADS, METHOD, WEB_PORTS, Rule
from sbx.policy.urlpaths import PathReadings, as_glob, compiled, read_path, wildcard

_PUSH_TYPE = "application/x-git-receive-pack-request"
_MAX_IN_HINT = 20


def covers(rule: Rule, request: Request, path: PathReadings | None, loosely: bool) -> bool:
    """With `loosely`, an ambiguous request matches. Rules that restrict are matched this way."""
    if rule.methods:
        if (request.method.upper() if loosely else request.method) not in rule.methods:
            return False
        if not loosely and (rule.registry or rule.source.startswith("preset:")) and _carries_more(request):
            return False
    if rule.content_types and not _covers_type(rule, request, loosely):
        return False
    if not rule.paths:
        return True
    globs = map(compiled, rule.paths)
    return path is not None and any(
        glob.may_match(path) if loosely else glob.always_matches(path) for glob in globs
    )


def _carries_more(request: Request) -> bool:
    """Presets only allow reading. Whether this GET could upload data, or this POST could call an API."""
    if request.method in READ_METHODS:
        return request.upgrade or request.size != 0
    return request.upgrade or "?" in request.target


def _covers_type(rule: Rule, request: Request, loosely: bool) -> bool:
    if not request.content_type:
        return request.size == 0 and not loosely
    # Repeated headers arrive joined by commas, and a server may believe any of them.
    given = [each.partition(";")[0].strip().lower() for each in request.content_type.split(",")]
    fits = (any(wildcard(glob.split("*"), each) for glob in rule.content_types) for each in given)
    return any(fits) if loosely else all(fits)


def _general(request: Request, host_rules: HostRules, path: PathReadings | None) -> list[Rule]:
    candidates = host_rules.for_path(path.decoded if path else "")
    if path and path.kept != path.decoded:
        candidates = candidates + host_rules.for_path(path.kept)
    matched = [
        rule
        for rule in candidates
        if not rule.selective or covers(rule, request, path, loosely=rule.effect == "deny")
    ]
    # An ask rule also applies to ambiguous matches, but only if another rule allows the request.
    if any(rule.effect != "deny" for rule in matched):
        matched += [r for r in candidates if r.effect == "ask" and covers(r, request, path, loosely=True)]
    return matched


def _of_repository(host_rules: HostRules, operation: GitOperation) -> list[Rule]:
    key = PathReadings(operation.repository, operation.repository, operation.repository)
    return [
        rule
        for rule in host_rules.for_repository(operation.repository)
        if not rule.paths or any(compiled(glob).always_matches(key) for glob in rule.paths)
    ]


def rules_for(
    request: Request, host_rules: HostRules, path: PathReadings | None, operation: GitOperation | None
) -> list[Rule]:
    matched = _general(request, host_rules, path)
    if operation and path and path.kept == path.bare:
        # A rule that allows pushing also allows reading. Its --ask applies only to pushes.
        readers = [r for r in _of_repository(host_rules, operation) if r.opens and r in host_rules.on_port]
        matched += [replace(rule, effect="allow") for rule in readers]
    return matched


def rules_for_push(
    request: Request, host_rules: HostRules, path: PathReadings, operation: GitOperation
) -> tuple[list[Rule], list[Rule]]:
    """The rules for the request, and those for its refs. The "offer" step is checked like the push itself."""
    general = _general(request, host_rules, path)
    if operation.step == "offer":
        target = request.path.rstrip("/")[: -len("info/refs")] + "git-receive-pack"
        push = replace(request, method="POST", target=target, content_type=_PUSH_TYPE)
        ahead = [rule for rule in _general(push, host_rules, read_path(target)) if rule.opens]
        general = [rule for rule in general if ahead or not rule.opens]
    return general, _of_repository(host_rules, operation)


def rules_for_ref(limits: list[Rule], ref: RefUpdate) -> list[Rule]:
    def names(rule: Rule, loosely: bool) -> bool:
        if loosely:
            return any(ref_matches(glob.casefold(), ref.name.casefold()) for glob in rule.git_push)
        return (rule.git_delete or not ref.deletes) and any(ref_matches(g, ref.name) for g in rule.git_push)

    matched = [rule for rule in limits if names(rule, loosely=rule.effect == "deny")]
    if any(rule.effect != "deny" for rule in matched):
        matched += [rule for rule in limits if rule.effect == "ask" and names(rule, loosely=True)]
    return matched


def rules_for_endpoint(host_rules: HostRules, path: PathReadings) -> list[Rule]:
    """The rules on GraphQL operations at this path. One that matches only loosely only restricts."""
    found = []
    for rule in host_rules.graphql:
        globs = list(map(compiled, rule.paths))
        if any(glob.always_matches(path) for glob in globs):
            found.append(rule)
        elif any(glob.may_match(path) for glob in globs):
            found.append(rule if rule.effect == "deny" else replace(rule, limits_only=True))
    return found


def rules_for_operation(limits: list[Rule], operation: operations.Operation | None) -> list[Rule]:
    """None stands for a request that cannot be read, which every restriction applies to."""
    if operation is None:
        return [rule if rule.effect == "deny" else replace(rule, limits_only=True) for rule in limits]
    return [rule for rule in limits if any(operations.covers(each, operation) for each in rule.graphql)]


def explicitly_allows_write(rule: Rule) -> bool:
    """False for a blanket allow of a git host or pattern, which was not meant to allow the host's API."""
    return rule.effect != "allow" or rule.selective or rule.host.startswith("api.")


def reaches_private(rule: Rule) -> bool:
    """Whether the rule allows private addresses, by its flag or by naming an address or range."""
    numeric = ":" in rule.host or "/" in rule.host or rule.host.rpartition(".")[2].isdigit()
    return rule.private or (numeric and not rule.limits_only)


def is_download(request: Request) -> bool:
    return request.package_client and request.method in DOWNLOADS and not _carries_more(request)


def narrowest(request: Request, operation: GitOperation | None) -> Rule:
    rule = Rule(
        effect="allow",
        host=str(effective_address(request.host.address) if request.host.address else request.host),
        port=None if request.port in WEB_PORTS and request.host != HOST_LOOPBACK else request.port,
    )
    if operation and operation.step in ("offer", "push"):
        refs = (request.refs or ())[:_MAX_IN_HINT]
        return replace(
            rule,
            paths=(as_glob(operation.repository.replace("%", "%25")).lower(),),
            git_push=tuple(ref.name for ref in refs) or ("refs/heads/agent/*",),
            git_delete=any(ref.deletes for ref in refs),
        )
    if not request.method:
        return rule
    if is_download(request):
        return replace(rule, methods=DOWNLOADS, registry=True)
    usable = read_path(request.path) and len(request.path) <= 300
    if request.operations:
        # One query field is seldom all that a client needs, and none changes anything.
        named = {"query" if each.kind == "query" else str(each) for each in request.operations[:_MAX_IN_HINT]}
        usual = request.path.endswith("/graphql") or not usable
        path = operations.DEFAULT_PATH if usual else as_glob(request.path)
        return replace(rule, graphql=tuple(sorted(named)), paths=(path,))
    methods = (request.method,) if METHOD.fullmatch(request.method) else ()
    return replace(rule, methods=methods, paths=(as_glob(request.path),) if usable else ())
