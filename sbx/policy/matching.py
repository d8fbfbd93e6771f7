"""Whether one rule covers one request, and the narrowest rule that would."""

from msgspec.structs import replace

from sbx.policy.addresses import meant
from sbx.policy.decision import READ_METHODS, RefUpdate, Request
from sbx.policy.git import GitCall, ref_matches
from sbx.policy.index import Site
from sbx.policy.names import HOST_LOOPBACK
from sbx.policy.rules import METHOD, WEB_PORTS, Rule
from sbx.policy.urlpaths import Readings, as_glob, compiled, read_path, wildcard

_PUSH_TYPE = "application/x-git-receive-pack-request"
_MAX_REFS_IN_HINT = 20


def covers(rule: Rule, request: Request, path: Readings | None, loosely: bool) -> bool:
    """`loosely` gives the benefit of any doubt to the rule, as one that restricts must have."""
    if rule.methods:
        if (request.method.upper() if loosely else request.method) not in rule.methods:
            return False
        if not loosely and rule.source.startswith("preset:") and _carries_more(request):
            return False
    if rule.content_types and not _covers_type(rule, request, loosely):
        return False
    if not rule.paths:
        return True
    globs = map(compiled, rule.paths)
    return path is not None and any(glob.possibly(path) if loosely else glob.surely(path) for glob in globs)


def _carries_more(request: Request) -> bool:
    """A preset is for reading. With these its GET would send data, and its POST could be a call to an API."""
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


def _general(request: Request, site: Site, path: Readings | None) -> list[Rule]:
    candidates = site.for_path(path.decoded if path else "")
    if path and path.kept != path.decoded:
        candidates = candidates + site.for_path(path.kept)
    matched = [
        rule
        for rule in candidates
        if not rule.selective or covers(rule, request, path, loosely=rule.effect == "deny")
    ]
    # An ask rule also holds what it only might match, but never opens the way to that.
    if any(rule.effect != "deny" for rule in matched):
        matched += [r for r in candidates if r.effect == "ask" and covers(r, request, path, loosely=True)]
    return matched


def _of_repository(site: Site, call: GitCall) -> list[Rule]:
    key = Readings(call.repository, call.repository, call.repository)
    return [
        rule
        for rule in site.for_repository(call.repository)
        if not rule.paths or any(compiled(glob).surely(key) for glob in rule.paths)
    ]


def rules_for(request: Request, site: Site, path: Readings | None, call: GitCall | None) -> list[Rule]:
    matched = _general(request, site, path)
    if call and path and path.kept == path.bare:
        # Whoever may push may read, and --ask on such a rule is about pushes alone.
        readers = [r for r in _of_repository(site, call) if r.opens and r in site.on_port]
        matched += [replace(rule, effect="allow") for rule in readers]
    return matched


def rules_for_push(
    request: Request, site: Site, path: Readings, call: GitCall
) -> tuple[list[Rule], list[Rule]]:
    """The rules on the request, and those on its refs. The offer is judged as the push that it leads to."""
    general = _general(request, site, path)
    if call.step == "offer":
        target = request.path.rstrip("/")[: -len("info/refs")] + "git-receive-pack"
        push = replace(request, method="POST", target=target, content_type=_PUSH_TYPE)
        ahead = [rule for rule in _general(push, site, read_path(target)) if rule.opens]
        general = [rule for rule in general if ahead or not rule.opens]
    return general, _of_repository(site, call)


def rules_for_ref(limits: list[Rule], ref: RefUpdate) -> list[Rule]:
    def names(rule: Rule, loosely: bool) -> bool:
        if loosely:
            return any(ref_matches(glob.casefold(), ref.name.casefold()) for glob in rule.git_push)
        return (rule.git_delete or not ref.deletes) and any(ref_matches(g, ref.name) for g in rule.git_push)

    matched = [rule for rule in limits if names(rule, loosely=rule.effect == "deny")]
    if any(rule.effect != "deny" for rule in matched):
        matched += [rule for rule in limits if rule.effect == "ask" and names(rule, loosely=True)]
    return matched


def spells_out_write(rule: Rule) -> bool:
    """An allow for a whole git host, or for a pattern, was not written with the hosting API in mind."""
    return rule.effect != "allow" or rule.selective or rule.host.startswith("api.")


def reaches_private(rule: Rule) -> bool:
    """A rule that names an address or a range says where it may go."""
    numeric = ":" in rule.host or "/" in rule.host or rule.host.rpartition(".")[2].isdigit()
    return rule.private or (numeric and not rule.limits_only)


def narrowest(request: Request, call: GitCall | None) -> Rule:
    rule = Rule(
        effect="allow",
        host=str(meant(request.host.address) if request.host.address else request.host),
        port=None if request.port in WEB_PORTS and request.host != HOST_LOOPBACK else request.port,
    )
    if call and call.step in ("offer", "push"):
        refs = (request.refs or ())[:_MAX_REFS_IN_HINT]
        return replace(
            rule,
            paths=(as_glob(call.repository.replace("%", "%25")).lower(),),
            git_push=tuple(ref.name for ref in refs) or ("refs/heads/agent/*",),
            git_delete=any(ref.deletes for ref in refs),
        )
    if not request.method:
        return rule
    usable = read_path(request.path) and len(request.path) <= 300
    methods = (request.method,) if METHOD.fullmatch(request.method) else ()
    return replace(rule, methods=methods, paths=(as_glob(request.path),) if usable else ())
