"""Finite samples that stand for all paths, refs, hosts and so on, as far as some rules can tell them apart.

Globs become finite automata. A search of their product finds one text for each combination of globs that
any text matches, so two policies that agree on the samples agree everywhere.
"""

import functools
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_network
from urllib.parse import quote, unquote

import interegular
from interegular.fsm import anything_else

from sbx.errors import SbxError
from sbx.policy import addresses, operations
from sbx.policy.decision import RefUpdate
from sbx.policy.git import valid_ref
from sbx.policy.names import Address, Host
from sbx.policy.rules import ANY_HOST, Rule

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


def paths(rules: Collection[Rule]) -> list[str]:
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


def refs(rules: Iterable[Rule]) -> list[RefUpdate]:
    regexes = {"refs/heads/.*", r".*\.lock(/.*)?"}
    for rule in rules:
        for glob in rule.git_push:
            regexes |= {_wildcard(glob), _wildcard(glob, any_case=rule.effect != "allow")}
    names = _texts(r"refs(/[^/.]+(\.[^/.]+)*)+", frozenset(regexes))
    names = tuple(sorted(filter(valid_ref, names), key=lambda name: not name.startswith("refs/heads/")))
    return [RefUpdate.named(mark + name) for mark in ("", ":") for name in names]


def graphql_operations(rules: Iterable[Rule]) -> list[operations.Operation]:
    named = [operations.Operation.named(pattern) for rule in rules for pattern in rule.graphql]
    found = []
    for kind in operations.KINDS:
        own = [each for each in named if each.kind == kind]
        for field in _texts(".+", frozenset(_wildcard(each.field) for each in own)):
            arguments = dict.fromkeys([(), *(each.arguments for each in own)])
            found += [operations.Operation(kind, field, each) for each in arguments]
    return found


def content_types(rules: Iterable[Rule]) -> list[str]:
    regexes = frozenset(_wildcard(glob) for rule in rules for glob in rule.content_types)
    return ["", *(_texts(".+", regexes | {".+/.+"}) if regexes else ())]


def _spare_label(rules: Iterable[Rule]) -> str:
    labels = {label for rule in rules for label in rule.host.split(".")}
    return next(each for each in ("any" + "x" * n for n in itertools.count()) if each not in labels)


def unnamed_host(rules: Iterable[Rule]) -> Host:
    """One that only `**` matches."""
    spare = _spare_label(rules)
    return Host(f"{spare}.{spare}")


def hosts(rules: Collection[Rule]) -> list[Host]:
    """Names first, then addresses."""
    spare, names = _spare_label(rules), []
    for rule in rules:
        stars, _, rest = rule.host.partition(".")
        if rule.host != ANY_HOST and not _is_numeric(rule.host):
            names += [f"{spare}.{rest}" if "*" in stars else rule.host]
            names += [f"{spare}.{spare}.{rest}"] * (stars == "**")
    names.append(unnamed_host(rules))
    if any(rule.git_push for rule in rules):  # such a rule also restricts the host's API
        names += [f"api.{name}" for name in names]
    return [*map(Host, dict.fromkeys(names)), *(Host(each) for each in reachable_addresses(rules))]


def _is_numeric(pattern: str) -> bool:
    return "/" in pattern or ("*" not in pattern and Host(pattern).address is not None)


def reachable_addresses(rules: Iterable[Rule]) -> list[Address]:
    ranges = [ip_network(rule.host) for rule in rules if _is_numeric(rule.host)]
    found: dict[object, Address] = {}
    for address in _edges([*ranges, *addresses.special_ranges()]):
        kind = addresses.classify(address)
        if kind in ("public", "private") and addresses.effective_address(address) == address:
            found.setdefault((kind, *(address in each for each in ranges)), address)
    return list(found.values())


def _edges(ranges: Sequence[addresses.Network]) -> Iterator[Address]:
    """The first address of each stretch in which no range starts or ends."""
    for each in ranges:
        yield each.network_address
    for each in ranges:
        if (after := int(each.broadcast_address) + 1) < 1 << each.max_prefixlen:
            yield IPv4Address(after) if each.version == 4 else IPv6Address(after)
