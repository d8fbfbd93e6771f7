"""The headers that a user adds to an agent's model requests. They often hold a key, so they are a secret.

The guest sends one header with a placeholder, and the proxy puts all of them in its place. Their values are
never stored: each command hands them to the supervisor.
"""

import json
import re

from sbx.errors import UsageError
from sbx.secrets import bindings
from sbx.secrets.services import Binding
from sbx.secrets.store import Secret

HEADER = "x-sbx-headers"
PREFIX = "headers:"
# These switch features of the API, and the agent merges them with its own.
_PLAIN = ("anthropic-beta", "anthropic-version")
# Masking a short word, such as a team's name, would damage the model's answers.
_TOKEN = re.compile(r"(?=[A-Za-z_.~+/=-]*[0-9])[\w.~+/=-]{12,}|[\w.~+/=-]{24,}", re.ASCII)


def name_of(agent: str) -> str:
    """No secret of the user's can have such a name."""
    return f"{PREFIX}{agent}"


def secret(name: str, hosts: list[str]) -> Secret:
    return Secret(name=name, binding=Binding(hosts=hosts, headers=[HEADER], parameters=[]))


def split(text: str, place: str) -> tuple[list[str], str | None]:
    """The lines that the guest may have, and the secret's value, if any. Errors quote nothing."""
    plain, hidden = [], {}
    for number, line in enumerate(text.splitlines(), 1):
        name, colon, value = map(str.strip, line.partition(":"))
        if not line.strip():
            continue
        if not (colon and bindings.may_set_header(name.lower()) and value.isprintable()):
            raise UsageError(
                f"line {number} of {place} is not a header that sbx can send", "write it like X-Team: search"
            )
        if name.lower() in _PLAIN:
            plain.append(f"{name}: {value}")
        else:
            hidden[name.lower()] = value
    return plain, json.dumps(hidden) if hidden else None


def headers_in(value: str) -> dict[bytes, bytes]:
    return {name.encode(): text.encode() for name, text in json.loads(value).items()}


def tokens_in(value: str) -> list[str]:
    return [token for text in json.loads(value).values() for token in _TOKEN.findall(text)]
