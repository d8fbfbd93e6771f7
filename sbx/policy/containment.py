"""What one policy permits and another does not. Both decide on the same sample requests.

The samples stand for all paths, refs, hosts and so on, as far as the rules can tell them apart. Globs become
finite automata. A search of their product finds one text for each combination of globs that any text
matches, so two policies that agree on the samples agree everywhere.
"""

import functools
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_network
from urllib.parse import quote, unquote

import interegular
import msgspec
from interegular.fsm import anything_else
from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.http import names
from sbx.http.names import Address, Host
from sbx.policy.decision import READ_METHODS, Decision, Programs, RefUpdate, Request
from sbx.policy.engine import Policy
from sbx.policy.rules import (
    ANY_HOST,
    DOWNLOADS,
    OPERATION_KINDS,
    WEB_PORTS,
    Operation,
    Rule,
    git_operation,
    valid_ref,
)

_MAX_STEPS = 3_000_000
# Stands for an escaped slash, which some servers take for a separator.
_SLASH = "\x01"
_GIT_STEP = "/(info/refs|git-upload-pack|git-receive-pack|info/lfs/objects/batch)/?"


class TooComplexError(SbxError):
    def __init__(self) -> None:
        super().__init__("the rules of one host are too intricate to compare", "use fewer globs with stars")


class _Automaton:
    def __init__(self, regex: str) -> None:
        machine = interegular.parse_pattern(regex).to_fsm()
        self.initial: int = machine.initial
        self.finals: set[int] = machine.finals
        self.letters: set[str] = set(machine.alphabet) - {anything_else}
        live = set(filter(machine.islive, machine.states))
        # By state and letter. None where no match can follow.
        self.moves: dict[int, dict[object, int | None]] = {
            state: {
                letter: after if (after := machine.map.get(state, {}).get(key)) in live else None
                for letter, key in machine.alphabet.items()
            }
            for state in machine.states
        }

    def step(self, state: int, letter: str) -> int | None:
        return self.moves[state].get(letter if letter in self.letters else anything_else)


_automaton = functools.lru_cache(maxsize=4096)(_Automaton)


@functools.lru_cache(maxsize=256)
def _texts(universe: str, regexes: frozenset[str]) -> tuple[str, ...]:
    """For each subset of `regexes`, the shortest text of `universe` that matches just those, if any does."""
    machines = [_automaton(each) for each in (universe, *sorted(regexes))]
    named = {letter for each in machines for letter in each.letters}
    spare = next(
        each for each in itertools.chain("xzqj", map(chr, itertools.count(0x4E00))) if each not in named
    )
    letters = [spare, *sorted(named, key=lambda letter: (not letter.islower(), letter))]
    start = tuple((each, each.initial) for each in machines)
    seen, waiting, steps = {start}, deque([(start, "")]), 0
    found: dict[frozenset[_Automaton], str] = {}
    while waiting:
        states, text = waiting.popleft()
        matched = frozenset(each for each, state in states if state in each.finals)
        if machines[0] in matched:
            found.setdefault(matched, text)
        for letter in letters:
            after = tuple(
                [(each, to) for each, state in states if (to := each.step(state, letter)) is not None]
            )
            if after and after[0][0] is machines[0] and after not in seen:
                seen.add(after)
                waiting.append((after, text + letter))
        steps += len(states) * len(letters)
        if steps > _MAX_STEPS:
            raise TooComplexError
    return tuple(found.values())


def _literal(text: str, any_case: bool = False) -> str:
    def letter(each: str) -> str:
        if any_case and each.isalpha():
            return f"[{''.join(sorted({each, each.lower()[0], each.upper()[0]}))}]"
        return f"\\{each}" if each in r"\.+*?()[]{}|^$" else each

    return "".join(map(letter, text))


def _any_case(regex: str) -> str:
    return re.sub("[a-z]", lambda match: _literal(match[0], any_case=True), regex)


def _wildcard(glob: str, any_case: bool = False) -> str:
    return ".*".join(_literal(piece, any_case) for piece in glob.split("*"))


def _path_regex(glob: str, reading: str, any_case: bool) -> str:
    """Matches the paths of which this reading matches the glob. See `PathReadings`."""
    separator, star = ("/", "[^/]*") if reading == "kept" else (f"[/{_SLASH}]", f"[^/{_SLASH}]*")
    glob = re.sub("(?i)%2f", _SLASH if reading == "kept" else "/", glob)
    end = ""
    if reading == "bare":
        glob, end, star = re.sub("(?i)(;|%3b)[^/]*", "", glob), f"(;{star})?", f"[^/{_SLASH};]*"
    segments = (glob.removesuffix("/") if any_case else glob).split("/")[1:]
    return "".join(
        f"({separator}{star}{end})*"
        if segment == "**"
        else separator + star.join(_literal(unquote(each), any_case) for each in segment.split("*")) + end
        for segment in segments
    )


def _sample_paths(rules: Collection[Rule]) -> list[str]:
    """Escaped slashes and ;parameters occur only if a rule holds them. Elsewhere they open nothing more."""
    ambiguous = any(re.search("(?i)%2f|%3b|;", glob) for rule in rules for glob in rule.paths)
    regexes = {".*/graphql"}
    steps = (_any_case(f".*/{each}/?") for each in _GIT_STEP[2:-3].split("|"))
    regexes |= {*steps} if any(rule.git_push for rule in rules) else {".*/git-receive-pack"}
    if len({rule.registry for rule in rules if rule.opens}) > 1:  # only a registry rule limits Go modules
        regexes.add(r".*/any\.any/@latest")
    for rule in rules:
        for glob in rule.paths:
            if rule.git_push:
                repository = _path_regex(glob, "bare" if ambiguous else "kept", any_case=True)
                regexes |= {repository + _any_case(r"(/?\.git)*" + _GIT_STEP), _any_case("/api/.*")}
                regexes.add(_any_case(r".*\.git" + _GIT_STEP))
                continue
            for reading in ("kept", "decoded", "bare") if ambiguous else ("kept",):
                regexes.add(_path_regex(glob, reading, any_case=False))
                if rule.effect != "allow" or rule.graphql:
                    regexes.add(_path_regex(glob, reading, any_case=True) + "/?")
    if ambiguous:
        regexes.add(".*;.*")
        segment = f"[/{_SLASH}][. ]*[^/{_SLASH}. ;][^/{_SLASH}]*"
    else:
        segment = "/[. ]*[^/. ][^/]*"
    found = _texts(f"/|({segment})+/?", frozenset(regexes))
    spelled = (quote(each, safe=f"/{_SLASH}@:+,=;!$&'()").replace(_SLASH, "%2F") for each in found)
    return [*spelled, "/a/../b"]


def _sample_refs(rules: Iterable[Rule]) -> list[RefUpdate]:
    regexes = {"refs/heads/.*", r".*\.lock(/.*)?"}
    for rule in rules:
        for glob in rule.git_push:
            regexes |= {_wildcard(glob), _wildcard(glob, any_case=rule.effect != "allow")}
    names = _texts(r"refs(/[^/.]+(\.[^/.]+)*)+", frozenset(regexes))
    names = tuple(sorted(filter(valid_ref, names), key=lambda name: not name.startswith("refs/heads/")))
    return [RefUpdate.named(mark + name) for mark in ("", ":") for name in names]


def _sample_operations(rules: Iterable[Rule]) -> list[Operation]:
    named = [Operation.named(pattern) for rule in rules for pattern in rule.graphql]
    found = []
    for kind in OPERATION_KINDS:
        own = [each for each in named if each.kind == kind]
        for field in _texts(".+", frozenset(_wildcard(each.field) for each in own)):
            arguments = dict.fromkeys([(), *(each.arguments for each in own)])
            found += [Operation(kind, field, each) for each in arguments]
    return found


def _spare_label(rules: Iterable[Rule]) -> str:
    labels = {label for rule in rules for label in rule.host.split(".")}
    return next(each for each in ("any" + "x" * n for n in itertools.count()) if each not in labels)


def _unnamed_host(rules: Iterable[Rule]) -> Host:
    """One that only `**` matches."""
    spare = _spare_label(rules)
    return Host(f"{spare}.{spare}")


def _sample_hosts(rules: Collection[Rule]) -> list[Host]:
    """Names first, then addresses."""
    spare, names = _spare_label(rules), []
    for rule in rules:
        stars, _, rest = rule.host.partition(".")
        if rule.host != ANY_HOST and not _is_numeric(rule.host):
            names += [f"{spare}.{rest}" if "*" in stars else rule.host]
            if stars == "**":
                names.append(f"{spare}.{spare}.{rest}")
    names.append(_unnamed_host(rules))
    if any(rule.git_push for rule in rules):  # such a rule also restricts the host's API
        names += [f"api.{name}" for name in names]
    return [*map(Host, dict.fromkeys(names)), *(Host(each) for each in _reachable_addresses(rules))]


def _is_numeric(pattern: str) -> bool:
    return "/" in pattern or ("*" not in pattern and Host(pattern).address is not None)


def _reachable_addresses(rules: Iterable[Rule]) -> list[Address]:
    ranges = [ip_network(rule.host) for rule in rules if _is_numeric(rule.host)]
    found: dict[object, Address] = {}
    for address in _edges([*ranges, *names.special_ranges()]):
        kind = names.classify_address(address)
        if kind in ("public", "private") and names.effective_address(address) == address:
            found.setdefault((kind, *(address in each for each in ranges)), address)
    return list(found.values())


def _edges(ranges: Sequence[names.Network]) -> Iterator[Address]:
    """The first address of each stretch in which no range starts or ends."""
    yield from (each.network_address for each in ranges)
    for each in ranges:
        if (after := int(each.broadcast_address) + 1) < 1 << each.max_prefixlen:
            yield IPv4Address(after) if each.version == 4 else IPv6Address(after)


_MAX_REQUESTS = 300_000
_STRICTEST_FIRST = ("deny", "ask", "allow")


class Excess(msgspec.Struct, frozen=True):
    request: Request
    rule: Rule | None
    # What the other policy lacks, if it permits the request itself.
    detail: str = ""

    @property
    def writes(self) -> bool:
        return _writes(self.request)

    @property
    def place(self) -> str:
        target = self.rule.target if self.rule else self.request.host
        return "any host" if target == ANY_HOST else target

    def __str__(self) -> str:
        request = self.request
        notes = [f"{'deleting' if ref.deletes else 'pushing'} {ref.name}" for ref in request.refs or ()]
        notes += [":".join([str(each), *each.arguments]) for each in request.operations or ()]
        traits = {
            "with GraphQL that cannot be read": request.unreadable,
            f"with the query {request.target.partition('?')[2]}": "?" in request.target,
            f"of type {request.content_type}": request.content_type,
            f"with a body of {request.size} B": request.size,
            "as a WebSocket": request.upgrade,
        }
        notes += [text for text, applies in traits.items() if applies]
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
    for host in dict.fromkeys([*_sample_hosts([*policy.rules, *boundary.rules]), *also_at]):
        yield from comparison.at(host)


class _Comparison:
    def __init__(self, policy: Policy, boundary: Policy) -> None:
        # The sensitive mark can be cleared at any time, so it does not count.
        self._policy, self._boundary = (each.at(-math.inf, sensitive=()) for each in (policy, boundary))
        self._addresses = _reachable_addresses([*policy.rules, *boundary.rules])
        self._any_name = _unnamed_host(boundary.rules)

    def _rules_of(self, host: Host) -> list[Rule]:
        return self._policy.rules_at(host, 0).of_host + self._boundary.rules_at(host, 0).of_host

    def at(self, host: Host) -> list[Excess]:
        rules = self._rules_of(host)
        named = sorted({rule.port for rule in rules if rule.port} - set(WEB_PORTS))
        spare = next(port for port in itertools.count(1) if port not in (*named, *WEB_PORTS))
        has_own_80 = any(rule.port in WEB_PORTS for rule in rules)
        found: dict[bool, Excess] = {}
        for port in (443, 80, *named, spare) if has_own_80 else (443, *named, spare):
            if self._policy.rules_at(host, port).opening and not self._same_at(host, port):
                for programs in _programs(rules):
                    self._search(Request(host, port, programs=programs), rules, found)
        return list(found.values())

    def _same_at(self, host: Host, port: int) -> bool:
        places = {host, Host(host.removeprefix("api.")), *(Host(each) for each in self._addresses)}

        def bearing(policy: Policy, place: Host) -> list[Rule]:
            rules = policy.rules_at(place, port).of_host
            # A rule for every host does not bear on the address that a name leads to.
            return [_normalized(r) for r in rules if place == host or not place.address or r.host != "**"]

        return all(set(bearing(self._policy, each)) == set(bearing(self._boundary, each)) for each in places)

    def _search(self, connection: Request, rules: list[Rule], found: dict[bool, Excess]) -> None:
        def check(request: Request) -> None:
            if _writes(request) in found or (ours := self._policy.decide(request)).effect == "deny":
                return
            if (detail := self._difference(ours, self._boundary.decide(request), resolving)) is not None:
                found[_writes(request)] = Excess(request, ours.rule, detail)

        resolving = functools.cache(functools.partial(self._address_only_for_us, connection))
        if self._policy.decide(connection).mode != "inspect":
            check(connection)
        for count, request in enumerate(self._requests(connection, rules)):
            if len(found) == 2:
                return
            if count > _MAX_REQUESTS:
                raise TooComplexError
            check(request)

    def _requests(self, connection: Request, rules: list[Rule]) -> Iterator[Request]:
        named = {method for rule in rules for method in rule.methods}
        spare = next(each for each in ("PUT", "PATCH", "DELETE", "X" * 33) if each not in named)
        methods = dict.fromkeys(["GET", "POST", spare, *READ_METHODS, *sorted(named)])
        # A rule that restricts also matches a method in other letter case.
        odd = [each.lower() for rule in rules if rule.effect != "allow" for each in rule.methods]
        limits = sorted({rule.max_request + 1 for rule in rules if rule.max_request is not None})
        api_less = Host(connection.host.removeprefix("api."))
        pushes = [rule for rule in self._rules_of(api_less) if rule.git_push]
        paths, refs = _sample_paths([*rules, *pushes]), _sample_refs(rules)
        operations = _sample_operations(rules)
        regexes = frozenset(_wildcard(glob) for rule in rules for glob in rule.content_types)
        content_types = ["", *(_texts(".+", regexes | {".+/.+"}) if regexes else ())]
        extras = [("", False), ("?service=git-receive-pack", False), ("", True)]
        for (query, upgrade), size, content_type, method, path in itertools.product(
            extras, [0, 1, *limits], content_types, dict.fromkeys([*methods, *odd]), paths
        ):
            body = {"content_type": content_type, "size": size}
            request = replace(connection, method=method, target=path + query, upgrade=upgrade, **body)
            both = (self._policy.decide(request), self._boundary.decide(request))
            if both[0].needs_refs:
                yield from (replace(request, refs=(ref,)) for ref in refs)
                yield replace(request, refs=())
            elif both[0].needs_operations or (both[0].effect != "deny" and both[1].needs_operations):
                yield from (replace(request, operations=(each,)) for each in operations)
                yield replace(request, operations=(), unreadable="it is not JSON")
            else:
                yield request

    def _difference(
        self, ours: Decision, theirs: Decision, resolving: Callable[[bool, bool], Address | None]
    ) -> str | None:
        """None if `theirs` permits all that `ours` does."""
        request = ours.request
        if request.host.address and self._policy.check_address(ours, request.host.address).effect == "deny":
            return None
        if not request.method and theirs.mode not in ("tunnel", ours.mode):
            return "as a tunnel" if ours.mode == "tunnel" else "as raw TCP"
        if _STRICTEST_FIRST.index(ours.effect) > _STRICTEST_FIRST.index(theirs.effect):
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


def _normalized(rule: Rule) -> Rule:
    """Without what has no bearing on a decision. A preset's rules are read more narrowly than others."""
    source = "preset:" if rule.source.startswith("preset:") else ""
    return replace(rule, source=source, expires=None, model=False)


def _programs(rules: list[Rule]) -> Iterator[Programs]:
    """Every answer that a guest could give, and first none."""
    named = sorted({program for rule in rules for program in rule.programs})
    if len(named) > 8:
        raise TooComplexError
    yield ()
    for answers in itertools.product((False, True), repeat=len(named)) if named else ():
        yield tuple(zip(named, answers, strict=True))
