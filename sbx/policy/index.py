"""Finds the few rules that could match a request, at a cost independent of the total number of rules."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from urllib.parse import unquote

from msgspec.structs import replace

from sbx.policy.addresses import effective_address
from sbx.policy.decision import Programs
from sbx.policy.names import Address, Host
from sbx.policy.rules import ANY_HOST, ANY_PORT, WEB_PORTS, Rule
from sbx.policy.urlpaths import index_keys


class _Node:
    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.below: dict[str, _Node] = {}


class HostRules:
    """The rules for one host and port, in a tree by the segments of their paths."""

    def __init__(self, of_host: list[Rule], port: int) -> None:
        self.of_host, self._port = of_host, port
        self.programs = sorted({program for rule in of_host for program in rule.programs})
        self._by_programs: dict[Programs, HostRules] = {}
        named = {rule.host for rule in of_host if rule.port == port and rule.effect != "deny"}
        # `deny example.com` also blocks its other ports, except those allowed as `example.com:PORT`.
        rules = [
            rule
            for rule in of_host
            if rule.port in (port, ANY_PORT)
            or (
                rule.port is None
                and (port in WEB_PORTS or (rule.effect == "deny" and rule.host not in named))
            )
        ]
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
        self._by_path, self._by_repository = _Node(), _Node()
        for rule in rules:
            if not (rule.git_push or rule.graphql):
                _insert(self._by_path, rule)
        # A limit on pushes holds on whichever port the repository is served.
        self.on_port = frozenset(rules)
        for rule in of_host:
            if rule.git_push:
                _insert(self._by_repository, rule)

    def for_programs(self, answers: Programs) -> "HostRules":
        """The rules as they apply to one connection."""
        if answers not in self._by_programs:
            if len(self._by_programs) > 64:
                self._by_programs.clear()
            kept = (_for_programs(rule, dict(answers)) for rule in self.of_host)
            self._by_programs[answers] = HostRules(list(filter(None, kept)), self._port)
        return self._by_programs[answers]

    def for_path(self, decoded: str) -> list[Rule]:
        return _lookup(self._by_path, decoded)

    def for_repository(self, key: str) -> list[Rule]:
        return _lookup(self._by_repository, key)


def _for_programs(rule: Rule, answers: dict[str, bool]) -> Rule | None:
    """If the program is not known, a rule only restricts. A limit on pushes holds for every program."""
    verdicts = [answers.get(each) for each in rule.programs]
    if not verdicts or any(verdicts):
        return rule
    if rule.effect == "deny":
        return rule if None in verdicts else None
    return replace(rule, limits_only=True, private=False) if None in verdicts or rule.git_push else None


def _insert(root: _Node, rule: Rule) -> None:
    for glob in rule.paths or ("/**",):
        node = root
        for segment in glob.casefold().split("/")[1:]:
            key = unquote(segment).casefold()
            if key in ("", "**") or "/" in key or ";" in key:
                break
            node = node.below.setdefault("*" if "*" in key else key, _Node())
        node.rules.append(rule)


def _lookup(root: _Node, path: str) -> list[Rule]:
    """The most specific come first."""
    found, level = root.rules, [root]
    for key in index_keys(path) if root.below else ():
        level = [node.below[each] for node in level for each in {key, "*"} if each in node.below]
        if not level:
            break
        found = [rule for node in level for rule in node.rules] + found
    return found


class RuleIndex:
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
            yield from self._ranges(effective_address(host.address))
        else:
            yield host
            labels = host.split(".")
            yield ".".join(["*", *labels[1:]])
            yield from (".".join(["**", *labels[at:]]) for at in range(1, len(labels)))
        yield ANY_HOST

    def _ranges(self, address: Address) -> Iterator[str]:
        yield str(address)
        for version, bits in sorted(self._prefixes, reverse=True):
            if version == address.version:
                yield str(ip_network((address, bits), strict=False))
