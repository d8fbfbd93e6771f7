"""Rules as users write them, and the canonical form in which they are stored and matched."""

import hashlib
import re
import shlex
from ipaddress import ip_network
from typing import Any, Literal

import msgspec

from sbx.config.reader import Section
from sbx.config.units import Size
from sbx.errors import UsageError
from sbx.policy import git, operations
from sbx.policy.addresses import effective_address
from sbx.policy.names import HOST_LOOPBACK, BadNameError, authority, canonical_host
from sbx.policy.urlpaths import checked_glob

Effect = Literal["allow", "ask", "deny"]

ANY_HOST = "**"
ANY_PORT = 0
WEB_PORTS = (80, 443)
DOWNLOADS = ("GET", "HEAD")

_TARGET = re.compile(
    r"(?P<host>\[[^\]]*\]|[^:/\[\]]+)(?P<bits>/[0-9]{1,3}(?=:|$))?(?::(?P<port>[0-9]{1,5}|\*))?(?P<path>/.*)?"
)
METHOD = re.compile(r"[A-Z][A-Z_-]{0,31}")
_MEDIA_TYPE = re.compile(r"[a-z0-9*][a-z0-9.+*_-]*/[a-z0-9.+*_-]+")
_SYNTAX = "write it like example.com, example.com:5432, '*.example.com', 10.0.0.0/8:5432 or a URL"


class RuleSpec(Section):
    """A rule in a TOML file. Keys are spelled as the flags are."""

    host: str
    method: list[str] = []
    path: list[str] = []
    content_type: list[str] = []
    git_push: list[str] = []
    git_delete: bool = False
    graphql: list[str] = []
    registry: bool = False
    program: list[str] = []
    ask: bool = False
    tunnel: bool = False
    allow_private_ip: bool = False
    audit_only: bool = False
    max_request: Size | None = None
    max_response: Size | None = None


class Rule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An unknown key is refused: in a stored rule it may be a misspelt restriction."""

    effect: Effect
    host: str
    port: int | None = None  # None: the web ports
    methods: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # with `git_push`, these match the repository
    content_types: tuple[str, ...] = ()
    git_push: tuple[str, ...] = ()
    git_delete: bool = False
    graphql: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()  # as the guest reports them, which its root can forge
    tunnel: bool = False
    private: bool = False
    audit_only: bool = False
    max_request: int | None = None
    max_response: int | None = None
    expires: float | None = None
    source: str = "sandbox"
    model: bool = False  # an agent's model API, which the sensitive mark leaves open
    registry: bool = False  # may redirect a download to another host
    login: bool = msgspec.field(default=False, name="own_tokens")  # may carry the token of an agent's login
    redirect: bool = False  # allows one such redirect, and is never stored
    limits_only: bool = False  # only restricts: a fork's copy of a rule that asks or sets limits

    @property
    def id(self) -> str:
        """Stays the same when only the expiry changes."""
        lasting = msgspec.structs.replace(self, expires=None)
        return hashlib.sha256(msgspec.json.encode(lasting)).hexdigest()[:8]

    @property
    def agent(self) -> str | None:
        """The agent whose profile it comes from."""
        return self.source.removeprefix("profile:") if self.source.startswith("profile:") else None

    @property
    def opens(self) -> bool:
        return self.effect != "deny" and not self.limits_only

    @property
    def selective(self) -> bool:
        """Whether it matches some requests and not others."""
        return bool(self.methods or self.paths or self.content_types or self.git_push or self.graphql)

    @property
    def needs_inspection(self) -> bool:
        return self.selective or self.max_request is not None or self.max_response is not None

    @property
    def target(self) -> str:
        address, slash, bits = self.host.partition("/")
        port = "" if self.port is None else f":{self.port or '*'}"
        return f"{authority(address)}{slash}{bits}{port}"

    def flags(self) -> list[str]:
        words = ["--method", ",".join(self.methods)] if self.methods else []
        if self.registry and self.methods == DOWNLOADS:
            words = ["--registry"]
        for flag, values in (
            ("--path", () if self.graphql and self.paths == (operations.DEFAULT_PATH,) else self.paths),
            ("--graphql", self.graphql),
            ("--program", self.programs),
            ("--content-type", self.content_types),
            (
                "--git-push",
                [ref.removeprefix("refs/heads/") if _short(ref) else ref for ref in self.git_push],
            ),
            ("--max-request", [] if self.max_request is None else [_exact_size(self.max_request)]),
            ("--max-response", [] if self.max_response is None else [_exact_size(self.max_response)]),
        ):
            words += [word for value in values for word in (flag, value)]
        switches = {
            "--git-delete": self.git_delete,
            "--ask": self.effect == "ask",
            "--tunnel": self.tunnel,
            "--allow-private-ip": self.private,
            "--audit-only": self.audit_only,
        }
        return words + [flag for flag, given in switches.items() if given]

    def as_table(self) -> dict[str, object]:
        """The `RuleSpec` that makes this rule, as TOML holds it."""
        table: dict[str, Any] = {"host": self.target}
        words = iter(self.flags())
        for flag in words:
            key = flag[2:].replace("-", "_")
            blank = getattr(RuleSpec(host=""), key)
            value = True if blank is False else next(words)
            table[key] = [*table.get(key, ()), value] if blank == [] else value
        return table

    def __str__(self) -> str:
        """What follows `sbx policy` to make this rule."""
        return shlex.join(["deny" if self.effect == "deny" else "allow", self.target, *self.flags()])


def _short(ref: str) -> bool:
    return not ref.startswith(("refs/heads/refs/", "refs/heads/-"))


def _exact_size(size: int) -> str:
    unit = next(power for power in (3, 2, 1, 0) if size % 1024**power == 0)
    return f"{size // 1024**unit}{'BKMG'[unit]}"


def split_hosts(words: list[str]) -> list[str]:
    """`a.example,b.example` is two rules. A comma in a path stays."""
    parts = [part.strip() for word in words for part in re.split(r",(?=\s*[a-z]+://)", word)]
    listed = r"[^/]*(?:/[0-9]{1,3}:[0-9*]+[^/]*)*"
    hosts = [host for part in parts for host in (part.split(",") if re.fullmatch(listed, part) else [part])]
    return [host.strip() for host in hosts if host.strip()] or words


def parse_target(text: str) -> tuple[str, int | None, str]:
    """The host pattern, the port and the path prefix."""
    scheme, is_url, rest = text.strip().partition("://")
    if is_url and scheme.lower() not in ("http", "https", "ws", "wss"):
        raise UsageError(
            f"{scheme[:20]!r} URLs cannot be rules", "give its host and port, like example.com:22"
        )
    rest = re.split("[?#]", rest if is_url else scheme)[0]
    if "@" in rest.partition("/")[0]:
        raise UsageError("a rule cannot hold a user name or password", "leave out all up to the '@'")
    if bare := re.fullmatch(r"([0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*)(/[0-9]+(?::[0-9*]+)?)?", rest):
        rest = f"[{bare[1]}]{bare[2] or ''}"
    match = _TARGET.fullmatch(rest)
    if not match:
        raise UsageError(f"{text!r} is not a rule", _SYNTAX)
    host, bits, path = _host_pattern(match["host"]), match["bits"] or "", match["path"] or ""
    if not is_url and "*" not in host and canonical_host(host).address:
        host = _network(host + bits) if bits else str(effective_address(host))
    elif bits and match["port"]:
        raise UsageError(f"{text!r} is not a rule", _SYNTAX)
    else:
        path = bits + path
    if match["port"] in (None, "*"):
        return host, ANY_PORT if match["port"] else None, path
    if not 0 < int(match["port"]) < 65536:
        raise BadNameError(text, "a port is a number from 1 to 65535")
    return host, int(match["port"]), path


def _host_pattern(text: str) -> str:
    if text == ANY_HOST:
        return text
    stars, _, rest = text.partition(".")
    if "*" not in text:
        return str(canonical_host(text))
    if stars not in ("*", "**") or not rest or "*" in rest or canonical_host(rest).address:
        raise UsageError(
            f"{text!r} is not a host pattern",
            "'*.example.com' matches one label, '**.example.com' any depth, and '**' every host",
        )
    return f"{stars}.{canonical_host(rest)}"


def _network(text: str) -> str:
    try:
        return str(ip_network(text, strict=False))
    except ValueError:
        raise UsageError(f"{text!r} is not a range of addresses", _SYNTAX) from None


def _words(values: list[str], valid: re.Pattern[str], what: str, example: str) -> tuple[str, ...]:
    words = [word.strip() for value in values for word in value.split(",")]
    for word in words:
        if not valid.fullmatch(word):
            raise UsageError(f"{word!r} is not {what}", f"write it like {example}")
    return tuple(sorted(set(words)))


def _paths(spec: RuleSpec, prefix: str) -> tuple[str, ...]:
    prefix = prefix.rstrip("/")
    if prefix and spec.path:
        raise UsageError(f"{spec.host!r} already has a path", "give the path in the URL or with --path")
    globs = [checked_glob(each) for each in spec.path or filter(None, [prefix])]
    if spec.git_push:
        globs = [git.repository_key(each) for each in globs]
    if prefix and not globs[0].endswith("/**"):
        globs = [f"{globs[0].rstrip('/')}/**"]
    return tuple(dict.fromkeys(globs or [operations.DEFAULT_PATH] * bool(spec.graphql)))


def checked_program(text: str) -> str:
    if not (text.startswith("/") and text.isprintable()) or len(text) > 255:
        raise UsageError(f"{text!r} is not a program's path in the guest", "write it like /usr/bin/git")
    return text


def make_rule(
    written: str | RuleSpec, *, deny: bool = False, source: str = "sandbox", expires: float | None = None
) -> Rule:
    spec = RuleSpec(host=written) if isinstance(written, str) else written
    host, port, prefix = parse_target(spec.host)
    types = [each.partition(";")[0].lower() for each in spec.content_type]
    methods = [each.upper() for each in spec.method or DOWNLOADS * spec.registry]
    patterns = [operations.checked_pattern(each) for text in spec.graphql for each in text.split(",")]
    rule = Rule(
        effect="deny" if deny else "ask" if spec.ask else "allow",
        host=host,
        port=port,
        methods=_words(methods, METHOD, "an HTTP method", "GET,HEAD"),
        paths=_paths(spec, prefix),
        content_types=_words(types, _MEDIA_TYPE, "a content type", "application/json or 'text/*'"),
        git_push=tuple(dict.fromkeys(map(git.ref_glob, spec.git_push))),
        git_delete=spec.git_delete,
        graphql=tuple(sorted(set(patterns))),
        programs=tuple(sorted(set(map(checked_program, spec.program)))),
        registry=spec.registry,
        tunnel=spec.tunnel,
        private=spec.allow_private_ip,
        audit_only=spec.audit_only,
        max_request=None if spec.max_request is None else int(spec.max_request),
        max_response=None if spec.max_response is None else int(spec.max_response),
        expires=expires,
        source=source,
    )
    _check_combination(rule, spec)
    return rule


def _check_combination(rule: Rule, spec: RuleSpec) -> None:
    limited = rule.max_request is not None or rule.max_response is not None
    if rule.effect == "deny" and (spec.ask or rule.tunnel or rule.private or rule.git_delete or limited):
        raise UsageError(
            "--ask, --tunnel, --allow-private-ip, --git-delete and size limits do not apply to a deny rule",
            "use them with `sbx policy allow`",
        )
    if rule.registry and (rule.effect == "deny" or not set(rule.methods) <= set(DOWNLOADS)):
        raise UsageError(
            "a registry rule allows downloads, and nothing else",
            "leave out --registry, or in a preset write [[allow]] for [[registry]]",
        )
    if rule.graphql and (rule.methods or rule.content_types or rule.git_push):
        raise UsageError(
            "--graphql already says which requests match",
            "leave out --method, --content-type, --registry and --git-push",
        )
    if rule.effect != "allow" and any("=" in each for each in rule.graphql):
        raise UsageError(
            "only an allow rule can name an argument, since a value has many spellings",
            "name the field alone",
        )
    if rule.tunnel and rule.needs_inspection:
        raise UsageError(
            "a tunnel hides requests, so it cannot have a rule on method, path, content type, ref or size",
            "leave out --tunnel, or the other limits",
        )
    if rule.git_push and (rule.methods or rule.content_types):
        raise UsageError(
            "--git-push already says which requests match", "leave out --method and --content-type"
        )
    if rule.git_delete and not rule.git_push:
        raise UsageError("--git-delete needs the refs that may be deleted", "add --git-push REFGLOB")
    if rule.audit_only and (rule.effect == "ask" or (rule.effect == "allow" and not rule.needs_inspection)):
        raise UsageError(
            "--audit-only has nothing to audit in this rule",
            "use it on a deny rule, or with --method, --path, --content-type, --git-push or a size limit",
        )
    if rule.effect != "deny" and rule.host == HOST_LOOPBACK and rule.port is None:
        raise UsageError(f"{HOST_LOOPBACK} needs a port", f"write it like {HOST_LOOPBACK}:8080")


def check_stored(rule: Rule) -> None:
    """Reject a rule that is not in canonical form. It would never match, so a deny would have no effect."""
    canonical = (
        parse_target(rule.target) == (rule.host, rule.port, "")
        and all(map(METHOD.fullmatch, rule.methods))
        and all(map(_MEDIA_TYPE.fullmatch, rule.content_types))
        and all(checked_glob(each) == each for each in rule.paths)
        and all(git.ref_glob(each) == each for each in rule.git_push)
        and all(operations.checked_pattern(each) == each and rule.paths for each in rule.graphql)
        and all(map(checked_program, rule.programs))
    )
    if not canonical:
        raise UsageError(f"the rule `{rule}` is not spelled as sbx stores it")
