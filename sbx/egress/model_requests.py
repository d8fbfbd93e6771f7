"""Which requests go to a model's API, and what their queries and bodies ask it to fetch. No I/O."""

import functools
import re

from sbx.egress import payloads
from sbx.egress.fetches import Fetch, Finder
from sbx.egress.gate import Gate
from sbx.http.messages import MalformedError
from sbx.policy.decision import Decision, Request
from sbx.policy.names import Host
from sbx.policy.urlpaths import read_path
from sbx.secrets.services import known_services

MAX_BODY = 64 << 20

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
    services = known_services()
    return bool(_MODEL_HOSTS.fullmatch(host)) or any(
        services[name].covers(host, port) for name in MODEL_SERVICES
    )


def _serves_models(gate: Gate, request: Request) -> bool:
    host, port = request.host, 443 if request.port == 80 else request.port
    if _is_provider(host, port) or any(
        each.secret.name in MODEL_SERVICES for each in gate.vault.at(host, port)
    ):
        return True
    rules = gate.checker.current.rules_at(host, request.port).of_host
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
    return bool(_JSON.fullmatch(kind) or _FORM.fullmatch(kind)) or kind.lower().startswith(
        "multipart/form-data"
    )


def fetches_in_message(content: bytes) -> list[Fetch]:
    finder = Finder()
    finder.read(payloads.json_object(content))
    return finder.found


def fetches_in(request: Request, content: bytes, coding: bytes) -> list[Fetch]:
    """Raises MalformedError. `content` is ignored unless the request `is_readable`."""
    finder = Finder()
    for name, value in payloads.form_fields(request.target.partition("?")[2]):
        if name.startswith("$") and name.lower() not in _SYSTEM_PARAMETERS:
            raise MalformedError("a parameter of its query could change how its body is read")
        _read_field(finder, name, value)
    if request.size != 0 and not is_readable(request):
        return [*finder.found, Fetch("anywhere", "a body that is not JSON or a form", "")]
    if content:
        _read_body(finder, request.content_type, content, coding)
    return finder.found


def _read_body(finder: Finder, content_type: str, content: bytes, coding: bytes) -> None:
    if _JSON.fullmatch(content_type):
        finder.read(payloads.json_object(payloads.decompressed(content, coding, MAX_BODY)))
    elif coding:
        raise MalformedError("its body is compressed, and is not JSON")
    elif _FORM.fullmatch(content_type):
        # curl gives JSON this type, and some servers then read it as JSON and others as a form.
        if not _PLAIN_FORM.fullmatch(content):
            finder.read(payloads.json_object(content))
        for name, value in payloads.form_fields(content.decode()):
            if not name.lstrip().startswith("{"):
                _read_field(finder, name, value)
    else:
        for name, data, is_file in payloads.multipart_fields(content, content_type):
            # A server may take a file for a field, so one that starts like JSON or a URL is read too.
            if not is_file or (name != "file" and _LIKE_A_FIELD.match(data)):
                _read_field(finder, name, data.decode(errors="replace"))


def _read_field(finder: Finder, name: str, value: str) -> None:
    """A field can hold JSON, as the `session` of a realtime call does. A prompt may just look like it."""
    if name != "prompt" and value.lstrip().startswith(("{", "[")):
        wrapped = payloads.json_object(b'{"value":%b}' % value.encode(errors="replace"))
        if len(wrapped) > 1:
            raise MalformedError("one of its fields is not JSON")
        finder.read_field(name, wrapped["value"])
    else:
        finder.read_field(name, value)
