"""Which rules cover a request, and the narrowest rule that would. No I/O."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from urllib.parse import unquote

from msgspec.structs import replace

from sbx.http.names import HOST_LOOPBACK, Host, effective_address
from sbx.http.urlpaths import PathReadings, as_glob, compiled, index_keys, read_path, wildcard
from sbx.policy.decision import READ_METHODS, Programs, RefUpdate, Request
from sbx.policy.rules import (
    ANY_HOST,
    ANY_PORT,
    DOWNLOADS,
    GRAPHQL_PATH,
    METHOD,
    WEB_PORTS,
    GitOperation,
    Rule,
)


class _PathTree:
    """Rules by the segments of their paths."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules: list[Rule] = []
        self.below: dict[str, _PathTree] = {}
        for rule in rules:
            for glob in rule.paths or ("/**",):
                self._node_for(glob).rules.append(rule)

    def _node_for(self, glob: str) -> "_PathTree":
        node = self
        for segment in glob.casefold().split("/")[1:]:
            key = unquote(segment).casefold()
            if key in ("", "**") or "/" in key or ";" in key:
                break
            node = node.below.setdefault("*" if "*" in key else key, _PathTree())
        return node

    def lookup(self, path: str) -> list[Rule]:
        """The most specific come first."""
        found, level = self.rules, [self]
        for key in index_keys(path) if self.below else ():
            level = [node.below[each] for node in level for each in {key, "*"} if each in node.below]
            if not level:
                break
            found = [rule for node in level for rule in node.rules] + found
        return found


class HostRules:
    """The rules for one host and port."""

    def __init__(self, of_host: list[Rule], port: int) -> None:
        self.of_host, self._port = of_host, port
        self.programs = sorted({program for rule in of_host for program in rule.programs})
        self._by_programs: dict[Programs, HostRules] = {}
        named = {rule.host for rule in of_host if rule.port == port and rule.effect != "deny"}

        def holds_here(rule: Rule) -> bool:
            if rule.port is not None:
                return rule.port in (port, ANY_PORT)
            # `deny example.com` also blocks its other ports, except those allowed as `example.com:PORT`.
            return port in WEB_PORTS or (rule.effect == "deny" and rule.host not in named)

        rules = list(filter(holds_here, of_host))
        self.unconditional = [rule for rule in rules if not rule.selective]
        self.opening = next((rule for rule in rules if rule.opens), None)
        self.audit_only_allow = next(
            (rule for rule in rules if rule.audit_only and rule.effect == "allow"), None
        )
        self.reads_paths = any(rule.paths or rule.git_push for rule in rules)
        self.limits_pushes = any(rule.git_push and not rule.audit_only for rule in of_host)
        self.inspected = self.limits_pushes or any(rule.needs_inspection for rule in rules)
        self.has_path_rule = any(rule.paths for rule in of_host)
        self.graphql = [rule for rule in rules if rule.graphql]
        self.on_port = frozenset(rules)
        self.by_path = _PathTree(rule for rule in rules if not (rule.git_push or rule.graphql))
        # A limit on pushes holds on whichever port the repository is served.
        self.by_repository = _PathTree(rule for rule in of_host if rule.git_push)

    def for_programs(self, answers: Programs) -> "HostRules":
        """The rules as they apply to one connection."""
        if answers not in self._by_programs:
            if len(self._by_programs) > 64:
                self._by_programs.clear()
            kept = (_for_programs(rule, dict(answers)) for rule in self.of_host)
            self._by_programs[answers] = HostRules(list(filter(None, kept)), self._port)
        return self._by_programs[answers]


def _for_programs(rule: Rule, answers: dict[str, bool]) -> Rule | None:
    """If the program is not known, a rule only restricts. A limit on pushes holds for every program."""
    verdicts = [answers.get(each) for each in rule.programs]
    if not verdicts or any(verdicts):
        return rule
    if rule.effect == "deny":
        return rule if None in verdicts else None
    return replace(rule, limits_only=True, private=False) if None in verdicts or rule.git_push else None


class RuleIndex:
    """Finds the few rules that could match a request, at a cost independent of the number of rules."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_host: dict[str, list[Rule]] = defaultdict(list)
        self._prefixes: set[tuple[int, int]] = set()
        for rule in rules:
            self._by_host[rule.host].append(rule)
            if "/" in rule.host:
                network = ip_network(rule.host)
                self._prefixes.add((network.version, network.prefixlen))
        self._ports = {rule.port for rules in self._by_host.values() for rule in rules} | set(WEB_PORTS)
        self.host_rules = functools.lru_cache(maxsize=2048)(self._host_rules)
        self._shared = functools.lru_cache(maxsize=2048)(self._build)

    def _host_rules(self, host: Host, port: int) -> HostRules:
        patterns = tuple(each for each in self._patterns(host) if each in self._by_host)
        return self._shared(patterns, port if port in self._ports else -1, host.endswith(".sbx.internal"))

    def _build(self, patterns: tuple[str, ...], port: int, internal: bool) -> HostRules:
        rules = [rule for pattern in patterns for rule in self._by_host[pattern]]
        # A wildcard can deny the host's loopback, but never allow it.
        return HostRules([rule for rule in rules if not (internal and rule.opens and "*" in rule.host)], port)

    def _patterns(self, host: Host) -> Iterator[str]:
        """Every pattern that matches, the narrowest first."""
        if host.address:
            address = effective_address(host.address)
            yield str(address)
            for version, bits in sorted(self._prefixes, reverse=True):
                if version == address.version:
                    yield str(ip_network((address, bits), strict=False))
        else:
            yield host
            labels = host.split(".")
            yield ".".join(["*", *labels[1:]])
            yield from (".".join(["**", *labels[at:]]) for at in range(1, len(labels)))
        yield ANY_HOST


_PUSH_TYPE = "application/x-git-receive-pack-request"
_MAX_IN_HINT = 20
# More different names than this at one level of a path are taken for a variable.
_MAX_LITERAL = 4
_MAX_SEGMENTS = 30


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
    candidates = host_rules.by_path.lookup(path.decoded if path else "")
    if path and path.kept != path.decoded:
        candidates = candidates + host_rules.by_path.lookup(path.kept)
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
    found = host_rules.by_repository.lookup(operation.repository)
    return [r for r in found if not r.paths or any(compiled(glob).always_matches(key) for glob in r.paths)]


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
    """As in a refspec, `*` crosses slashes."""

    def names(rule: Rule, loosely: bool) -> bool:
        if ref.deletes and not (loosely or rule.git_delete):
            return False
        fold = str.casefold if loosely else str
        return any(wildcard(fold(glob).split("*"), fold(ref.name)) for glob in rule.git_push)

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
            found.append(only_restricting(rule))
    return found


def only_restricting(rule: Rule) -> Rule:
    return rule if rule.effect == "deny" else replace(rule, limits_only=True)


def explicitly_allows_write(rule: Rule) -> bool:
    """False for a blanket allow of a git host or pattern, which was not meant to allow the host's API."""
    return rule.effect != "allow" or rule.selective or rule.host.startswith("api.")


def reaches_private(rule: Rule) -> bool:
    """Whether the rule allows private addresses, by its flag or by naming an address or range."""
    numeric = ":" in rule.host or "/" in rule.host or rule.host.rpartition(".")[2].isdigit()
    return rule.private or (numeric and not rule.limits_only)


def narrowest(request: Request, operation: GitOperation | None = None) -> Rule:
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
    if request.package_client and request.method in DOWNLOADS and not _carries_more(request):
        return replace(rule, methods=DOWNLOADS, registry=True)
    usable = read_path(request.path) and len(request.path) <= 300
    if request.operations:
        # One query field is seldom all that a client needs, and none changes anything.
        named = {"query" if each.kind == "query" else str(each) for each in request.operations[:_MAX_IN_HINT]}
        usual = request.path.endswith("/graphql") or not usable
        path = GRAPHQL_PATH if usual else as_glob(request.path)
        return replace(rule, graphql=tuple(sorted(named)), paths=(path,))
    methods = (request.method,) if METHOD.fullmatch(request.method) else ()
    return replace(rule, methods=methods, paths=(as_glob(request.path),) if usable else ())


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
