"""Requests that make a registry contact another host, and so could carry data to it.

They are known by their form, not by the registry's name: a company's mirror serves many kinds of package.
"""

import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from msgspec.structs import replace

from sbx.policy import go_modules, matching
from sbx.policy.decision import Decision, Request
from sbx.policy.names import BadNameError, canonical_host
from sbx.policy.rules import DOWNLOADS, Rule
from sbx.policy.urlpaths import read_path
from sbx.text import one_line

# These open hosts where anyone can publish a file, and a file can send Go on to any other host.
_PUBLIC = ("preset:packages", "preset:github-read", "preset:lfs")
_GO_MARK = re.compile(r"[/\\]@(?:v|latest)(?![\w-])")
_GO_PATH = re.compile(
    r"(?:/[\w~+-]+)*?(?:/sumdb/[\w.-]+/lookup)?"
    r"/(?P<module>[a-z0-9-]+\.[a-z0-9.-]+(?:/[\w.~!+-]+)*)(?:/@v/[^/@]+|/@latest|@[^/@]+)",
    re.ASCII,
)


def bears_on_modules(rule: Rule) -> bool:
    """Whether it restricts, or opens a host that the user chose."""
    return not rule.opens or not (rule.registry or rule.agent or rule.source in _PUBLIC)


def checked(
    verdict: Decision,
    matched: Sequence[Rule],
    committed: tuple[str, ...],
    decide: Callable[[Request], Decision],
    command: Callable[[str], str],
) -> Decision:
    """`verdict` lets a request through to a registry. `decide` judges by the rules that bear on modules."""
    request = verdict.request
    only_downloads = all(rule.registry and not rule.redirect for rule in matched if rule.opens)

    def refusal(reason: str, remedy: Rule) -> Decision:
        return replace(verdict.refused(reason, command(f"policy {remedy}")), remedy=remedy)

    if only_downloads and _holds_url(request.target.partition("?")[2]):
        remedy = matching.narrowest(replace(request, package_client=False), None)
        return refusal(f"{request} is no download: its query has a URL, which the registry may fetch", remedy)
    base = _base(request.path, matched)
    if not _may_name_module(request.path[len(base) :]):
        return verdict
    if (origin := _origin(request.path[len(base) :])) is None:
        reason = f"{request} may ask for a Go module, and it is not clear for which"
        return verdict.refused(reason, "send the path as the go command does") if only_downloads else verdict
    module, theirs = origin.host + origin.path.rstrip("/"), decide(origin)
    about = f"the registry would fetch the Go module {one_line(module, 200)} from {origin.host}"
    if theirs.effect == "deny" and theirs.rule:
        return replace(verdict.refused(f"{about}, and {theirs.reason}", theirs.hint), rule=theirs.rule)
    if theirs.allowed or not only_downloads or go_modules.is_trusted(module, committed):
        return verdict
    if theirs.effect == "ask":
        reason = f"{about}, and {theirs.reason}"
        return replace(verdict, effect="ask", reason=reason, hint=theirs.hint, rule=theirs.rule)
    remedy = Rule(effect="allow", host=str(origin.host), methods=DOWNLOADS)
    return refusal(f"{about}, which is neither a well-known code host nor allowed by a rule of yours", remedy)


def _loosely(text: str) -> str:
    """A server behind another one decodes twice."""
    return unquote(unquote(text)).casefold()


def _holds_url(query: str) -> bool:
    # Parsers of URLs skip tabs and line ends.
    return bool(query and re.search("https?:", re.sub(r"[\t\r\n]", "", _loosely(query))))


def _base(path: str, matched: Sequence[Rule]) -> str:
    """Where a rule says that the registry begins. A dot in that part is no module's."""
    bases = (glob.removesuffix("/**") for rule in matched if rule.registry for glob in rule.paths)
    inside = [each for each in bases if path.startswith(f"{each}/")]
    return max(inside, key=len) if inside and read_path(path) else ""


def _may_name_module(path: str) -> bool:
    """By the protocol of a module proxy or a checksum database. A module's path begins with a dotted name."""
    text = _loosely(path)
    if "@" not in text or "." not in text:
        return False
    return bool(_GO_MARK.search(text, text.index(".")) or _asks_for_sum(text))


def _asks_for_sum(text: str) -> bool:
    found = re.search(r"[/\\]lookup[/\\;]", text)
    return bool(found and "@" in text[found.end() :])


def _origin(path: str) -> Request | None:
    """What the registry would send to find the module. None unless the path has just one meaning."""
    readings = read_path(path)
    if not readings or len(set(readings)) > 1 or not (found := _GO_PATH.fullmatch(readings.decoded)):
        return None
    name, _, rest = re.sub("!([a-z])", lambda letter: letter[1].upper(), found["module"]).partition("/")
    try:
        return Request(canonical_host(name), 443, "GET", f"/{rest}?go-get=1")
    except BadNameError:
        return None
