"""Reads a request to a model, or each message of its WebSocket, and checks what it asks to be fetched."""

import functools
import re
import shlex
import string
from collections.abc import Iterable
from urllib.parse import quote

from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.http.messages import Body, HttpRequest, MalformedError, ResponseWriter, header, without
from sbx.http.names import BadNameError, Host, authority, canonical_host, classify_address, split_authority
from sbx.http.urlpaths import read_path
from sbx.policy.decision import Decision, Request
from sbx.policy.rules import ANY_HOST, Rule
from sbx.proxy import decoding, frames, model_calls
from sbx.proxy.bodies import parse, read_whole, refusing_unreadable
from sbx.proxy.fetches import Fetch, Finder
from sbx.proxy.gate import Gate
from sbx.proxy.refusals import DeniedError
from sbx.secrets.bindings import known_services

MAX_MODEL_BODY = 64 << 20
MAX_MODEL_BYTES = 256 << 20  # of all that are open at once

# The services of profiles/services whose secret is for a model, wherever it is bound.
MODEL_SERVICES = (
    "anthropic",
    "anthropic-token",
    "azure-openai",
    "bedrock",
    "claude-token",
    "copilot-provider",
    "foundry",
    "google",
    "openai",
    "openrouter",
    "vertex",
)
# The secrets of these providers are for other things too.
_MODEL_HOSTS = re.compile(
    r"bedrock[\w.-]*\.(?:amazonaws\.com|api\.aws)|.+\.githubcopilot\.com|router\.huggingface\.co"
    r"|chatgpt\.com|cloudcode-pa\.googleapis\.com|.+\.(?:openai|services\.ai)\.azure\.com"
)
# A whole word of a path. A model's name can hold these too, which only means that more is read.
_INFERENCE = re.compile(
    r"agents|assistants|batch(?:es)?|cachedcontents|chat|completions?|containers|conversations|converse"
    r"|count_?tokens|embeddings|environments|evals|generate|images|interactions|invocation|invoke|live"
    r"|messages|moderations|ocr|realtime|rerank|responses|search|sessions|threads|videos"
    r"|\w*(?:generate|embed)(?:content|answer)\w*|\w*predict\w*"
)
# An agent's rules also cover its sign-in and its maker's MCP servers, which are not calls of a model.
_OTHER = frozenset(("login", "mcp", "oauth", "token"))

_JSON = re.compile(r'(?:(?:application/json|text/plain)(?: *; *charset="?utf-8"?)?)?', re.IGNORECASE)
_FORM = re.compile(r"application/x-www-form-urlencoded(?: *; *charset=utf-8)?", re.IGNORECASE)
_PLAIN_FORM = re.compile(rb"[\w.~%+*=&;:/@,?-]*")
_LIKE_A_FIELD = re.compile(rb"[\x00-\x20]*+(?:[\[{]|[hpstwg3\t\n\r]++:)", re.IGNORECASE)
# Google takes other parameters with a dollar sign for the body, its type and any header.
_SYSTEM_PARAMETERS = ("$alt", "$fields", "$key", "$prettyprint", "$.xgafv")


@functools.lru_cache(maxsize=1024)
def _is_provider(host: Host, port: int) -> bool:
    services = (known_services()[name] for name in MODEL_SERVICES)
    return bool(_MODEL_HOSTS.fullmatch(host)) or any(each.covers(host, port) for each in services)


def _serves_models(gate: Gate, request: Request) -> bool:
    host, port = request.host, 443 if request.port == 80 else request.port
    if _is_provider(host, port) or any(
        each.secret.name in MODEL_SERVICES for each in gate.vault.at(host, port)
    ):
        return True
    rules = gate.policy.current.rules_at(host, request.port).of_host
    return any(rule.model and "POST" in (rule.methods or ["POST"]) for rule in rules)


def is_model_request(gate: Gate, decision: Decision) -> bool:
    """Whichever rule allows it, so that a wide one is no way round a deny."""
    request = decision.request
    if request.size == 0 and not request.upgrade and "?" not in request.target:
        return False
    if not (decision.for_agent or _serves_models(gate, request)):
        return False
    if (path := read_path(request.path)) is None:
        return True
    words = set(re.findall(r"\w+", path.decoded.casefold()))
    return any(map(_INFERENCE.fullmatch, words)) or (decision.for_agent and not words & _OTHER)


def is_readable(request: Request) -> bool:
    kind = request.content_type
    is_multipart = kind.lower().startswith("multipart/form-data")
    return is_multipart or bool(_JSON.fullmatch(kind) or _FORM.fullmatch(kind))


def fetches_in_message(content: bytes) -> list[Fetch]:
    finder = Finder()
    finder.read(decoding.json_object(content))
    return list(finder.found)


def _question_in(content: bytes, coding: bytes) -> model_calls.Question:
    return model_calls.question_in(content and decoding.decompressed(content, coding, MAX_MODEL_BODY))


def fetches_in(request: Request, content: bytes, coding: bytes) -> list[Fetch]:
    """Raises MalformedError. `content` is ignored unless the request `is_readable`."""
    finder = Finder()
    for name, value in decoding.form_fields(request.target.partition("?")[2]):
        if name.startswith("$") and name.lower() not in _SYSTEM_PARAMETERS:
            raise MalformedError("a parameter of its query could change how its body is read")
        _read_field(finder, name, value)
    if request.size != 0 and not is_readable(request):
        return [*finder.found, Fetch("anywhere", "a body that is not JSON or a form", "")]
    if content:
        _read_body(finder, request.content_type, content, coding)
    return list(finder.found)


def _read_body(finder: Finder, content_type: str, content: bytes, coding: bytes) -> None:
    if _JSON.fullmatch(content_type):
        finder.read(decoding.json_object(decoding.decompressed(content, coding, MAX_MODEL_BODY)))
    elif coding:
        raise MalformedError("its body is compressed, and is not JSON")
    elif _FORM.fullmatch(content_type):
        # curl gives JSON this type, and some servers then read it as JSON and others as a form.
        if not _PLAIN_FORM.fullmatch(content):
            finder.read(decoding.json_object(content))
        for name, value in decoding.form_fields(content.decode()):
            if not name.lstrip().startswith("{"):
                _read_field(finder, name, value)
    else:
        for name, data, is_file in decoding.multipart_fields(content, content_type):
            # A server may take a file for a field, so one that starts like JSON or a URL is read too.
            if not is_file or (name != "file" and _LIKE_A_FIELD.match(data)):
                _read_field(finder, name, data.decode(errors="replace"))


def _read_field(finder: Finder, name: str, value: str) -> None:
    """A field can hold JSON, as the `session` of a realtime call does. A prompt may just look like it."""
    if name != "prompt" and value.lstrip().startswith(("{", "[")):
        wrapped = decoding.json_object(b'{"value":%b}' % value.encode(errors="replace"))
        if len(wrapped) > 1:
            raise MalformedError("one of its fields is not JSON")
        finder.read_field(name, wrapped["value"])
    else:
        finder.read_field(name, value)


_MAX_URL = 16 * 1024
_MAX_RECORDED = 50
# No user name, backslash, control character or final blank: URL parsers disagree on those.
_URL = re.compile(r"(?:(https?|wss?|s3|gs)://)?([\w.:\[\]-]+)([/?#][^\x00-\x1f\x7f\\]*)?", re.ASCII | re.I)
_INLINE = "fetch it in the sandbox, and send its content"


def _request_for(fetch: Fetch) -> Request | None:
    """None if it cannot be told where the URL leads."""
    match = _URL.fullmatch(fetch.place) if len(fetch.place) <= _MAX_URL else None
    if not match or fetch.place[-1].isspace():
        return None
    scheme, place, rest = (match[1] or "https").lower(), match[2], (match[3] or "").partition("#")[0]
    if scheme == "s3":
        place = f"{place}.s3.amazonaws.com"
    elif scheme == "gs":
        place, rest = "storage.googleapis.com", f"/{place}{rest}"
    tls = scheme not in ("http", "ws")
    try:
        host, port = split_authority(place, 443 if tls else 80)
    except BadNameError:
        return None
    target = quote("/" + rest.removeprefix("/"), safe=string.punctuation, errors="replace")
    request = Request(host, port, fetch.method, target, tls, upgrade=scheme.startswith("ws"))
    return request if fetch.method == "GET" else replace(request, content_type="application/json", size=None)


def _opens_all(rule: Rule, method: str) -> bool:
    """Whether it allows this method on every path."""
    if rule.effect != "allow" or not rule.opens or rule.programs:
        return False
    narrow = replace(rule, methods=()).selective
    return rule.audit_only or (not narrow and (not rule.methods or method in rule.methods))


def _restricts(rule: Rule, method: str) -> bool:
    if rule.audit_only:
        return False
    if method == "GET":
        return rule.effect != "allow" and not rule.git_push and method in (rule.methods or [method])
    # A preset's size limit belongs to its own narrow rule.
    limits_size = rule.max_request is not None and not rule.source.startswith("preset:")
    return rule.effect != "allow" or bool(rule.git_push) or limits_size


class FetchRules:
    """Checks what one request asks a provider to contact, with the rules that are in force now.

    The provider makes the connection, so nothing can be asked, counted or held on the way. A destination
    passes only if the sandbox could use it freely itself.
    """

    def __init__(self, gate: Gate, decision: Decision) -> None:
        self._gate = gate
        self._policy = gate.policy.current
        self._decision = decision

    def check(self, fetches: Iterable[Fetch]) -> list[str]:
        """Raises DeniedError. Returns the destinations as the audit trail has them, without queries."""
        checks = {"url": self._url, "domain": self._domain, "anywhere": self._anywhere}
        return list(dict.fromkeys(checks[each.kind](each) for each in fetches))[:_MAX_RECORDED]

    def _refusal(self, what: str, why: str, hint: str, about: Decision | None = None) -> DeniedError:
        """With `about`, the denial is listed under the destination, with the rule that would allow it."""
        reason = f"{self._decision.request.host} was asked to {what}, but {why}"
        refusal = (about or self._decision).refused(reason, hint)
        return DeniedError(replace(refusal, rule=about.rule, remedy=about.remedy) if about else refusal)

    def _url(self, fetch: Fetch) -> str:
        if (request := _request_for(fetch)) is None:
            # Not shown, since it may hold a password.
            why = "it is not clear where that leads"
            raise self._refusal("fetch a URL", why, "write it as https://HOST/PATH")
        what = f"contact {authority(request.host, request.port)}"
        self._check_not_local(request.host, what)
        verdict = self._policy.decide(request)
        if verdict.allowed and request.host.address:
            verdict = self._gate.policy.check_address(verdict, str(request.host))
        allow = self._policy.command(f"policy allow {shlex.quote(authority(request.host, request.port))}")
        if verdict.effect == "ask":
            hint = f"{_INLINE}; or remove what asks, and run `{allow}`"
            raise self._refusal(what, f"{verdict.reason}, and a provider cannot wait for that", hint, verdict)
        if not verdict.allowed:
            raise self._refusal(what, verdict.reason, verdict.hint or allow, verdict)
        if fetch.method != "GET":
            if verdict.max_request is not None:
                hint = "`sbx policy ls` shows the rule that sets it"
                raise self._refusal(what, "a provider does not keep to the size limit there", hint)
            self._check_write(request.host, request.port, what)
        return str(request)

    def _domain(self, fetch: Fetch) -> str:
        try:
            name = fetch.place.partition("/")[0].removeprefix("*.")
            host = canonical_host(name if name.isascii() else "")
        except BadNameError:
            hint = "write it like example.com, in ASCII"
            raise self._refusal("allow a domain", "that is not a host's name", hint) from None
        if host.address:
            return self._anywhere(Fetch("anywhere", f"an address in allowed_domains, {host}", ""))
        what, policy = f"let a tool reach {host} and its subdomains", self._policy
        self._check_not_local(host, what)
        here, below = policy.rules_at(host, 443), policy.rules_at(Host(f"a.a.{host}"), 443)
        within = [rule for rule in policy.rules if rule.host.endswith(f".{host}")]
        for rule in (*here.of_host, *within):
            if _restricts(rule, fetch.method):
                hint = f"name other domains, or remove that rule: `{policy.command('policy ls')}` lists it"
                raise self._refusal(what, f"the rule `{rule}` ({rule.source}) limits that", hint)
        wildcards = (ANY_HOST, f"**.{host}")
        wide = [rule for rule in below.on_port if rule.host in wildcards or rule in here.on_port]
        if not all(any(_opens_all(rule, fetch.method) for rule in each) for each in (here.on_port, wide)):
            flags = " --method GET" if fetch.method == "GET" else ""
            hint = policy.command(f"policy allow {host} '**.{host}'{flags}")
            raise self._refusal(what, f'not all of that is allowed for sandbox "{policy.name}"', hint)
        if policy.sensitive:
            hint = f"{_INLINE}; or {policy.command('mcp declassify')}"
            raise self._refusal(what, f'sandbox "{policy.name}" has read sensitive data', hint)
        if fetch.method != "GET":
            self._check_write(host, 443, what)
        return f"{fetch.method or '*'} {host} and its subdomains"

    def _anywhere(self, fetch: Fetch) -> str:
        policy = self._policy
        opens = any(rule.host == ANY_HOST and not rule.port and _opens_all(rule, "") for rule in policy.rules)
        restricts = any(_restricts(rule, "") for rule in policy.rules)
        if not opens or restricts or policy.sensitive or self._gate.ledger:
            why = f'that could reach any host, and sandbox "{policy.name}" may not'
            preset = policy.command("policy preset open")
            hint = f"do without it, or allow every host: `{preset}`, with no deny"
            raise self._refusal(f"use {fetch.place}", why, hint)
        return one_line(f"anywhere: {fetch.place}", 200)

    def _check_not_local(self, host: Host, what: str) -> None:
        """No rule allows these. For a gateway on the host, they are the host's own services."""
        kind = classify_address(host.address) if host.address else "public"
        if host.rpartition(".")[2] == "localhost" or kind not in ("public", "private"):
            raise self._refusal(what, "no rule can allow a local or reserved address", _INLINE)

    def _check_write(self, host: Host, port: int, what: str) -> None:
        if self._gate.ledger:
            raise self._refusal(what, "that could write, and this is an attempt", "do without it")
        if (credentials := self._gate.credentials(host, port)) and credentials.strict:
            name = credentials.strict[0].name
            why = f'{host} takes only the secret "{name}", and a provider could send another'
            raise self._refusal(what, why, "connect to it from the sandbox")


UNREADABLE_HINT = f"send a model one plain JSON object, of at most {show_size(MAX_MODEL_BODY)}"


class ModelCheck:
    """Each step raises DeniedError. `check_message` raises MalformedError for what cannot be read."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._held = 0
        self._fetches: list[Fetch] = []
        # What the body or the latest message asks the model, if anything.
        self.question: model_calls.Question | None = None

    def close(self) -> None:
        self._gate.budget.model_bytes -= self._held
        self._held = 0

    def hold(self, decision: Decision, size: int) -> None:
        """Count `size` bytes as all that this request has in memory."""
        grows, budget = size > self._held, self._gate.budget
        budget.model_bytes += size - self._held
        self._held = size
        if grows and budget.model_bytes > MAX_MODEL_BYTES:
            reason = f"over {show_size(MAX_MODEL_BYTES)} of requests to models are open at once"
            raise DeniedError(decision.refused(reason, "send fewer at a time"), 429)

    async def read(self, decision: Decision, request: HttpRequest, body: Body, reply: ResponseWriter) -> Body:
        """Returns the body to send."""
        content = b""
        if request.upgrade:  # compressed messages could not be read
            request.headers = without(request.headers, b"sec-websocket-extensions")
        with refusing_unreadable(decision, UNREADABLE_HINT):
            if request.length != 0 and is_readable(decision.request):
                content = await read_whole(
                    body, decision, reply, MAX_MODEL_BODY, lambda size: self.hold(decision, self._held + size)
                )
                body = body.put_back(content)
            coding = header(request.headers, b"content-encoding")
            self._fetches = await parse(lambda: fetches_in(decision.request, content, coding))
            if not request.upgrade and model_calls.generates(decision.request):
                self.question = await parse(lambda: _question_in(content, coding))
        return body

    def check(self, decision: Decision) -> list[str]:
        """The destinations of what was read, for the audit trail."""
        return FetchRules(self._gate, decision).check(self._fetches) if self._fetches else []

    async def check_message(self, decision: Decision, message: list[bytes]) -> None:
        def read() -> tuple[list[Fetch], model_calls.Question | None]:
            content = frames.payload_of(message)
            return fetches_in_message(content), model_calls.question_in_message(content)

        self._fetches, self.question = await parse(read)
        if places := self.check(decision):
            # The WebSocket's own record is already written, so the message gets one of its own.
            policy = self._gate.policy
            try:
                policy.finished(policy.record(decision, fetches=places), decision)
            except SbxError as error:
                raise DeniedError(decision.refused(error.message, error.hint), 503) from None
