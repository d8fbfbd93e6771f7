"""What one policy permits and another does not. Both decide on the same sample requests."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from sbx.config.units import show_size
from sbx.policy import samples
from sbx.policy.decision import READ_METHODS, Decision, Programs, Request
from sbx.policy.engine import Policy
from sbx.policy.git import git_operation
from sbx.policy.names import Address, Host
from sbx.policy.rules import DOWNLOADS, WEB_PORTS, Rule
from sbx.text import one_line

_MAX_REQUESTS = 300_000
_FREEDOM = ("deny", "ask", "allow")


class Excess(msgspec.Struct, frozen=True):
    request: Request
    rule: Rule | None
    # What the other policy lacks, if it permits the request itself.
    detail: str = ""

    @property
    def writes(self) -> bool:
        return _writes(self.request)

    def __str__(self) -> str:
        request = self.request
        notes = [f"{'deleting' if ref.deletes else 'pushing'} {ref.name}" for ref in request.refs or ()]
        notes += [":".join([str(each), *each.arguments]) for each in request.operations or ()]
        notes += ["with GraphQL that cannot be read"] * bool(request.unreadable)
        notes += [f"with the query {request.target.partition('?')[2]}"] * ("?" in request.target)
        notes += [f"of type {request.content_type}"] * bool(request.content_type)
        notes += [f"with a body of {request.size} B"] * bool(request.size)
        notes += ["as a WebSocket"] * request.upgrade
        notes += [f"from {program}" for program, made_it in request.programs if made_it]
        return one_line(", ".join(filter(None, [str(request), *notes, self.detail])))


def _writes(request: Request) -> bool:
    if request.operations:
        return any(each.kind == "mutation" for each in request.operations)
    git = git_operation(request.method, request.path, "")
    return request.method not in READ_METHODS and not (git and git.step == "read")


def excess(policy: Policy, boundary: Policy, also_at: Sequence[Host] = ()) -> Iterator[Excess]:
    """For each kind of host, a read and a write that only `policy` permits, where there are such.

    `also_at` names hosts to report by name, even if only a wildcard matches them.
    """
    comparison = _Comparison(policy, boundary)
    for host in dict.fromkeys([*samples.hosts([*policy.rules, *boundary.rules]), *also_at]):
        yield from comparison.at(host)


class _Comparison:
    def __init__(self, policy: Policy, boundary: Policy) -> None:
        # The sensitive mark can be cleared at any time, so it does not count.
        self._policy, self._boundary = policy.at(-math.inf, ()), boundary.at(-math.inf, ())
        self._addresses = samples.reachable_addresses([*policy.rules, *boundary.rules])
        self._any_name = samples.unnamed_host(boundary.rules)

    def at(self, host: Host) -> list[Excess]:
        rules = [rule for each in (self._policy, self._boundary) for rule in each.rules_at(host, 0).of_host]
        named = sorted({rule.port for rule in rules if rule.port} - set(WEB_PORTS))
        spare = next(port for port in itertools.count(1) if port not in (*named, *WEB_PORTS))
        has_own_80 = any(rule.port in WEB_PORTS for rule in rules)
        found: dict[bool, Excess] = {}
        for port in (443, *[80] * has_own_80, *named, spare):
            if self._policy.rules_at(host, port).opening and not self._same_at(host, port):
                for programs in _programs(rules):
                    self._search(Request(host, port, programs=programs), rules, found)
        return list(found.values())

    def _same_at(self, host: Host, port: int) -> bool:
        places = {host, Host(host.removeprefix("api.")), *(Host(each) for each in self._addresses)}

        def bearing(policy: Policy, place: Host) -> list[Rule]:
            rules = policy.rules_at(place, port).of_host
            # A rule for every host does not bear on the address that a name leads to.
            return [_essence(r) for r in rules if place == host or not place.address or r.host != "**"]

        return all(set(bearing(self._policy, each)) == set(bearing(self._boundary, each)) for each in places)

    def _search(self, connection: Request, rules: list[Rule], found: dict[bool, Excess]) -> None:
        def check(request: Request) -> None:
            if _writes(request) in found or (ours := self._policy.decide(request)).effect == "deny":
                return
            if (detail := self._lack(ours, self._boundary.decide(request), resolving)) is not None:
                found[_writes(request)] = Excess(request, ours.rule, detail)

        resolving = functools.cache(functools.partial(self._address_only_for_us, connection))
        if self._policy.decide(connection).mode != "inspect":
            check(connection)
        for count, request in enumerate(self._requests(connection, rules)):
            if len(found) == 2:
                return
            if count > _MAX_REQUESTS:
                raise samples.TooComplexError
            check(request)

    def _requests(self, connection: Request, rules: list[Rule]) -> Iterator[Request]:
        named = {method for rule in rules for method in rule.methods}
        spare = next(each for each in ("PUT", "PATCH", "DELETE", "X" * 33) if each not in named)
        methods = dict.fromkeys(["GET", "POST", spare, *READ_METHODS, *sorted(named)])
        # A rule that restricts also matches a method in other letter case.
        odd = [each.lower() for rule in rules if rule.effect != "allow" for each in rule.methods]
        limits = sorted({rule.max_request + 1 for rule in rules if rule.max_request is not None})
        api_less = Host(connection.host.removeprefix("api."))
        pushes = [
            r for p in (self._policy, self._boundary) for r in p.rules_at(api_less, 443).of_host if r.git_push
        ]
        paths, refs = samples.paths([*rules, *pushes]), samples.refs(rules)
        operations = samples.graphql_operations(rules)
        extras = [("", False), ("?service=git-receive-pack", False), ("", True)]
        for (query, upgrade), size, content_type, method, path in itertools.product(
            extras, [0, 1, *limits], samples.content_types(rules), dict.fromkeys([*methods, *odd]), paths
        ):
            request = replace(
                connection,
                method=method,
                target=path + query,
                content_type=content_type,
                size=size,
                upgrade=upgrade,
            )
            both = (self._policy.decide(request), self._boundary.decide(request))
            if both[0].needs_refs:
                yield from (replace(request, refs=(ref,)) for ref in refs)
                yield replace(request, refs=())
            elif both[0].needs_operations or (both[0].effect != "deny" and both[1].needs_operations):
                yield from (replace(request, operations=(each,)) for each in operations)
                yield replace(request, operations=(), unreadable="it is not JSON")
            else:
                yield request

    def _lack(
        self, ours: Decision, theirs: Decision, resolving: Callable[[bool, bool], Address | None]
    ) -> str | None:
        """None if `theirs` permits all that `ours` does."""
        request = ours.request
        if request.host.address and self._policy.check_address(ours, request.host.address).effect == "deny":
            return None
        if not request.method and theirs.mode not in ("tunnel", ours.mode):
            return "as a tunnel" if ours.mode == "tunnel" else "as raw TCP"
        if _FREEDOM.index(ours.effect) > _FREEDOM.index(theirs.effect):
            return "without approval" if theirs.effect == "ask" else ""
        if theirs.max_response is not None and (ours.max_response or math.inf) > theirs.max_response:
            return f"with an answer of over {show_size(theirs.max_response)}"
        if address := resolving(ours.private, theirs.private):
            return f"where the name leads to {address}"
        if _follows_redirects(ours) and not _follows_redirects(theirs):
            anywhere = self._boundary.decide(Request(self._any_name, 443, request.method, "/"))
            return None if anywhere.allowed else "and a redirect from it to any host"
        return None

    def _address_only_for_us(self, connection: Request, ours: bool, theirs: bool) -> Address | None:
        def reaches(policy: Policy, private: bool, address: Address) -> bool:
            return policy.check_address(Decision(connection, "allow", private=private), address).allowed

        if connection.host.endswith(".sbx.internal"):
            return None
        for address in [connection.host.address] if connection.host.address else self._addresses:
            if reaches(self._policy, ours, address) and not reaches(self._boundary, theirs, address):
                return address
        return None


def _follows_redirects(decision: Decision) -> bool:
    return bool(decision.rule and decision.rule.registry and decision.request.method in DOWNLOADS)


def _essence(rule: Rule) -> Rule:
    """Without what has no bearing on a decision. A preset's rules are read more narrowly than others."""
    return replace(rule, source="preset:" * rule.source.startswith("preset:"), expires=None, model=False)


def _programs(rules: list[Rule]) -> Iterator[Programs]:
    """Every answer that a guest could give, and first none."""
    named = sorted({program for rule in rules for program in rule.programs})
    if len(named) > 8:
        raise samples.TooComplexError
    yield ()
    for answers in itertools.product((False, True), repeat=len(named)) if named else ():
        yield tuple(zip(named, answers, strict=True))
