"""Rules as users write them, and the canonical form in which they are stored and matched. No I/O."""

import hashlib
import operator
import re
import shlex
from collections.abc import Callable, Iterable
from ipaddress import ip_network
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec

from sbx.base.errors import UsageError
from sbx.base.values import Flag, Size
from sbx.config.options import flags_of
from sbx.config.reader import Section
from sbx.http.names import HOST_LOOPBACK, BadNameError, authority, canonical_host, effective_address
from sbx.http.urlpaths import checked_glob, wildcard

# GraphQL operations as rules name them: `query`, `mutation:create*` or `mutation:FIELD:ARGUMENT=VALUE`.

OPERATION_KINDS = ("query", "mutation", "subscription")
GRAPHQL_PATH = "/**/graphql"

_PATTERN = re.compile(r"(\w+)(?::([\w*]+)(?::(\w+(?:\.\w+)?=[!-~]{1,200}))?)?", re.ASCII)


class Operation(msgspec.Struct, frozen=True):
    """One root field of a request."""

    kind: str
    field: str
    # Each argument that is a string, as NAME=VALUE or NAME.KEY=VALUE.
    arguments: tuple[str, ...] = ()

    @classmethod
    def named(cls, text: str) -> "Operation":
        """From a pattern, or from the log."""
        kind, field, *arguments = text.split(":", 2) if ":" in text else (text, "*")
        return cls(kind, field, tuple(arguments))

    def is_covered_by(self, pattern: str) -> bool:
        named = Operation.named(pattern)
        return (
            named.kind == self.kind
            and wildcard(named.field.split("*"), self.field)
            and all(each in self.arguments for each in named.arguments)
        )

    def __str__(self) -> str:
        return f"{self.kind}:{self.field[:100]}"


def checked_operation(text: str) -> str:
    match = _PATTERN.fullmatch(text.strip())
    if not match or match[1].lower() not in OPERATION_KINDS:
        raise UsageError(
            f"{text!r} is not a GraphQL operation",
            "write it like query, mutation:addComment or 'query:repo*'",
        )
    return ":".join(filter(None, (match[1].lower(), match[2], match[3])))


# Git operations and refs, as rules name them and as HTTP requests show them.

_ENDPOINT = re.compile(r"(.*?)/(info/refs|git-upload-pack|git-receive-pack|info/lfs/objects/batch)/?")
_BAD_REF = re.compile(r"[\x00-\x20\x7f\ud800-\udfff~^:?\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|$)|[/.]$")


class GitOperation(NamedTuple):
    repository: str
    # "offer" is the first half of a push, in which the server lists its refs.
    step: Literal["read", "lfs", "offer", "push"]


def repository_key(path: str) -> str:
    """One spelling for all the paths under which hosts serve a repository."""
    key = path.casefold().rstrip("/")
    while key.endswith(".git"):
        key = key[: -len(".git")].rstrip("/")
    return key or "/"


def git_operation(method: str, path: str, query: str) -> GitOperation | None:
    folded = path.casefold()
    if "/info/" not in folded and "/git-" not in folded:
        return None
    match = _ENDPOINT.fullmatch(folded)
    if not match:
        return None
    repository, endpoint = repository_key(match[1]), match[2]
    if endpoint == "git-receive-pack":
        return GitOperation(repository, "push")
    if endpoint == "info/refs" and method in ("GET", "HEAD"):
        return GitOperation(repository, "offer" if "receive-pack" in unquote(query).casefold() else "read")
    # A hosting API takes file names in its paths, and a file may be called git-upload-pack.
    if endpoint != "info/refs" and method == "POST" and not repository.startswith("/api/"):
        return GitOperation(repository, "read" if endpoint == "git-upload-pack" else "lfs")
    return None


def ref_glob(text: str) -> str:
    """A glob on full ref names. A short one means branches."""
    glob = text if text.startswith("refs/") else f"refs/heads/{text}"
    if _BAD_REF.search(glob):
        raise UsageError(f"{text!r} is not a git ref", "write it like main, 'agent/*' or 'refs/tags/v*'")
    return glob


def valid_ref(name: str) -> bool:
    return name.startswith("refs/") and len(name) < 1000 and "*" not in name and not _BAD_REF.search(name)


# Rules.

Effect = Literal["allow", "ask", "deny"]

ANY_HOST = "**"
ANY_PORT = 0
# The source, in a task, of a rule that was added to its project's sandbox.
INHERITED = "inherited"
WEB_PORTS = (80, 443)
DOWNLOADS = ("GET", "HEAD")

_TARGET = re.compile(
    r"(?P<host>\[[^\]]*\]|[^:/\[\]]+)(?P<bits>/[0-9]{1,3}(?=:|$))?(?::(?P<port>[0-9]{1,5}|\*))?(?P<path>/.*)?"
)
METHOD = re.compile(r"[A-Z][A-Z_-]{0,31}")
_MEDIA_TYPE = re.compile(r"[a-z0-9*][a-z0-9.+*_-]*/[a-z0-9.+*_-]+")
_SYNTAX = "write it like example.com, example.com:5432, '*.example.com', 10.0.0.0/8:5432 or a URL"


def _words(text: str, valid: re.Pattern[str], what: str, example: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if not valid.fullmatch(word):
            raise UsageError(f"{word!r} is not {what}", f"write it like {example}")
    return words


def _methods(text: str) -> list[str]:
    return _words(text.upper(), METHOD, "an HTTP method", "GET,HEAD")


def _media_types(text: str) -> list[str]:
    bare = text.partition(";")[0].lower()
    return _words(bare, _MEDIA_TYPE, "a content type", "application/json or 'text/*'")


def checked_program(text: str) -> str:
    if not (text.startswith("/") and text.isprintable()) or len(text) > 255:
        raise UsageError(f"{text!r} is not a program's path in the guest", "write it like /usr/bin/git")
    return text


def _short_refs(refs: tuple[str, ...]) -> list[str]:
    ambiguous = ("refs/heads/refs/", "refs/heads/-")
    return [ref if ref.startswith(ambiguous) else ref.removeprefix("refs/heads/") for ref in refs]


def _is_set(value: object) -> bool:
    return value is not False and value not in (None, (), [])  # a size of 0 is set


def _exact_size(size: int) -> str:
    unit = next(power for power in (3, 2, 1, 0) if size % 1024**power == 0)
    return f"{size // 1024**unit}{'BKMG'[unit]}"


class RuleField(Flag, frozen=True, kw_only=True):
    # The attribute of `Rule` that holds it, if that has another name.
    stored: str = ""
    # For a list: the canonical values that one written item stands for, and whether they keep their order.
    parse: Callable[[str], list[str]] | None = None
    ordered: bool = False
    # How the stored value is written, if not as it is.
    show: Callable[[Any], object] | None = None
    # Whether it makes a rule match only some requests.
    selects: bool = False
    # Whether a deny rule refuses it.
    allow_only: bool = False


class RuleSpec(Section):
    """A rule as it is written. Each field after `host` is a key in TOML and a flag of `sbx policy`."""

    # The host that the rule is about, written as for `sbx policy allow`. Required.
    host: str
    method: Annotated[
        list[str],
        RuleField(
            "Only these methods.",
            "GET,HEAD",
            stored="methods",
            parse=_methods,
            show=lambda methods: [",".join(methods)],
            selects=True,
        ),
    ] = []
    registry: Annotated[
        bool, RuleField("Only downloads, which may be redirected to another host.", allow_only=True)
    ] = False
    path: Annotated[
        list[str],
        RuleField(
            "Only these paths: * is within a segment, ** is any depth.",
            "GLOB",
            stored="paths",
            parse=lambda text: [checked_glob(text)],
            ordered=True,
            selects=True,
        ),
    ] = []
    graphql: Annotated[
        list[str],
        RuleField(
            "These GraphQL operations: query, mutation:addComment...",
            "KIND[:FIELD]",
            parse=lambda text: list(map(checked_operation, text.split(","))),
            selects=True,
        ),
    ] = []
    program: Annotated[
        list[str],
        RuleField(
            "Only this program in the guest. Its root can forge that.",
            "PATH",
            stored="programs",
            parse=lambda text: [checked_program(text)],
        ),
    ] = []
    content_type: Annotated[
        list[str],
        RuleField(
            "Only bodies of these types.", "TYPE", stored="content_types", parse=_media_types, selects=True
        ),
    ] = []
    git_push: Annotated[
        list[str],
        RuleField(
            "Pushes to these branches or refs of the repository.",
            "REFGLOB",
            parse=lambda text: [ref_glob(text)],
            ordered=True,
            show=_short_refs,
            selects=True,
        ),
    ] = []
    max_request: Annotated[
        Size | None, RuleField("The largest request body.", "SIZE", show=_exact_size, allow_only=True)
    ] = None
    max_response: Annotated[
        Size | None, RuleField("The largest response body.", "SIZE", show=_exact_size, allow_only=True)
    ] = None
    git_delete: Annotated[bool, RuleField("The refs of --git-push may be deleted too.", allow_only=True)] = (
        False
    )
    ask: Annotated[bool, RuleField("Hold each request for `sbx approve`.", allow_only=True)] = False
    tunnel: Annotated[bool, RuleField("Do not inspect TLS, for clients that pin.", allow_only=True)] = False
    allow_private_ip: Annotated[
        bool, RuleField("The name may resolve to a private address.", stored="private", allow_only=True)
    ] = False
    audit_only: Annotated[bool, RuleField("Log what breaks the rule, and let it through.")] = False


RULE_FIELDS: dict[str, RuleField] = flags_of(RuleSpec)
_selectors = operator.attrgetter(*(each.stored or key for key, each in RULE_FIELDS.items() if each.selects))


class Rule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An unknown key is refused: in a stored rule it may be a misspelt restriction.

    The names and the order of these fields make up the ids that users hold.
    """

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
    def ask(self) -> bool:
        return self.effect == "ask"

    @property
    def opens(self) -> bool:
        return self.effect != "deny" and not self.limits_only

    @property
    def selective(self) -> bool:
        """Whether it matches some requests and not others."""
        return any(_selectors(self))

    @property
    def needs_inspection(self) -> bool:
        return self.selective or self.max_request is not None or self.max_response is not None

    @property
    def target(self) -> str:
        address, slash, bits = self.host.partition("/")
        port = "" if self.port is None else f":{self.port or '*'}"
        return f"{authority(address)}{slash}{bits}{port}"

    def as_table(self) -> dict[str, Any]:
        """The `RuleSpec` that makes this rule, as TOML holds it."""
        implied = {"method" if self.registry and self.methods == DOWNLOADS else "registry"}
        if self.graphql and self.paths == (GRAPHQL_PATH,):
            implied.add("path")
        table: dict[str, Any] = {"host": self.target}
        for key, field in RULE_FIELDS.items():
            value = getattr(self, field.stored or key)
            if key not in implied and _is_set(value):
                table[key] = field.show(value) if field.show else list(value) if field.parse else value
        return table

    def flags(self) -> list[str]:
        words: list[str] = []
        for key, value in self.as_table().items():
            if field := RULE_FIELDS.get(key):
                for each in value if field.parse else [value]:
                    words += [field.name] if each is True else [field.name, each]
        return words

    def __str__(self) -> str:
        """What follows `sbx policy` to make this rule."""
        return shlex.join(["deny" if self.effect == "deny" else "allow", self.target, *self.flags()])


def unexpired(rules: Iterable[Rule], now: float) -> list[Rule]:
    return [rule for rule in rules if rule.expires is None or rule.expires > now]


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


def _paths(spec: RuleSpec, prefix: str, written: tuple[str, ...]) -> tuple[str, ...]:
    prefix = prefix.rstrip("/")
    if prefix and written:
        raise UsageError(f"{spec.host!r} already has a path", "give the path in the URL or with --path")
    globs = [checked_glob(prefix)] if prefix else list(written)
    if spec.git_push:
        globs = [repository_key(each) for each in globs]
    if prefix and not globs[0].endswith("/**"):
        globs = [f"{globs[0].rstrip('/')}/**"]
    return (GRAPHQL_PATH,) if spec.graphql and not globs else tuple(dict.fromkeys(globs))


def _canonical(field: RuleField, value: Any) -> Any:
    if not field.parse:
        return int(value) if isinstance(value, Size) else value
    items = dict.fromkeys(item for text in value for item in field.parse(text))
    return tuple(items if field.ordered else sorted(items))


def make_rule(
    written: str | RuleSpec, *, deny: bool = False, source: str = "sandbox", expires: float | None = None
) -> Rule:
    spec = RuleSpec(host=written) if isinstance(written, str) else written
    host, port, prefix = parse_target(spec.host)
    values = {each.stored or key: _canonical(each, getattr(spec, key)) for key, each in RULE_FIELDS.items()}
    values["paths"] = _paths(spec, prefix, values["paths"])
    if spec.registry and not spec.method:
        values["methods"] = DOWNLOADS
    effect: Effect = "ask" if values.pop("ask") else "allow"
    rule = Rule(
        effect="deny" if deny else effect, host=host, port=port, expires=expires, source=source, **values
    )
    _check_combination(rule, spec)
    return rule


def _check_combination(rule: Rule, spec: RuleSpec) -> None:
    if rule.registry and (rule.effect == "deny" or not set(rule.methods) <= set(DOWNLOADS)):
        raise UsageError(
            "a registry rule allows downloads, and nothing else",
            "leave out --registry, or in a preset write [[allow]] for [[registry]]",
        )
    for key, field in RULE_FIELDS.items():
        if rule.effect == "deny" and field.allow_only and _is_set(getattr(spec, key)):
            raise UsageError(f"{field.name} does not apply to a deny rule", "use it with `sbx policy allow`")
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
        and (rule.paths or not rule.graphql)
        and all(
            field.parse(each) == [each]
            for key, field in RULE_FIELDS.items()
            if field.parse
            for each in getattr(rule, field.stored or key)
        )
    )
    if not canonical:
        raise UsageError(f"the rule `{rule}` is not spelled as sbx stores it")
