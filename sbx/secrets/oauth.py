"""The messages of an OAuth token endpoint (RFC 6749), as agents send and receive them. No I/O."""

import base64
import contextlib
import json
import time
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import msgspec

MAX_MESSAGE = 256 << 10
# Fields of an answer that hold a credential. The last is an API key that Anthropic's Console issues.
TOKEN_FIELDS = ("access_token", "refresh_token", "id_token", "raw_key")
# For a token whose end the provider does not state.
_ASSUMED_LIFETIME = 3600
# Agents refresh some minutes ahead.
_LEAD = 600


class Message(NamedTuple):
    fields: dict[str, Any]
    is_form: bool

    @classmethod
    def parse(cls, content: bytes, content_type: bytes) -> "Message":
        """Raises ValueError."""
        if content_type.lower().startswith(b"application/x-www-form-urlencoded"):
            return cls(dict(parse_qsl(content.decode(), keep_blank_values=True, errors="strict")), True)
        try:
            return cls(msgspec.json.decode(content, type=dict[str, Any]), False)
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("it is neither a form nor a JSON object") from None

    def text(self, name: str) -> str:
        value = self.fields.get(name)
        return value if isinstance(value, str) else ""

    @property
    def content_type(self) -> bytes:
        return b"application/x-www-form-urlencoded" if self.is_form else b"application/json"

    def encode(self) -> bytes:
        """Without repeated fields, and no JSON that also reads as a form, so a server sees what sbx saw."""
        text = urlencode(self.fields) if self.is_form else json.dumps(self.fields).replace("&", "\\u0026")
        return text.encode()


class Tokens(msgspec.Struct, kw_only=True):
    format: int = 1
    access: str
    refresh: str = ""
    # The ID token without its signature. It says who the user is, and proves nothing.
    identity: str = ""
    scope: str = ""
    issued: float
    expires: float | None = None

    @classmethod
    def from_answer(cls, answer: Message, earlier: "Tokens | None" = None) -> "Tokens":
        """What the answer leaves out stays as it was."""
        now, access, signed = time.time(), answer.text("access_token"), answer.text("id_token")
        earlier = earlier or cls(access="", issued=now)
        expires = _stated_end(access)
        with contextlib.suppress(KeyError, TypeError, ValueError):
            expires = now + float(answer.fields["expires_in"])
        return cls(
            access=access,
            refresh=answer.text("refresh_token") or earlier.refresh,
            identity=f"{signed.rpartition('.')[0]}.dW5zaWduZWQ" if signed else earlier.identity,
            scope=answer.text("scope") or earlier.scope,
            issued=now,
            expires=expires,
        )

    @property
    def is_due(self) -> bool:
        end = self.expires or self.issued + _ASSUMED_LIFETIME
        return time.time() > end - min(_LEAD, (end - self.issued) / 2)

    def for_guest(self, placeholder: str, is_form: bool) -> Message:
        """Only fields that are known to be harmless."""
        fields = {
            "access_token": placeholder,
            "token_type": "Bearer",
            "refresh_token": self.refresh and placeholder,
            "id_token": self.identity,
            "scope": self.scope,
            "expires_in": self.expires and max(1, int(self.expires - time.time())),
        }
        return Message({name: value for name, value in fields.items() if value}, is_form)


def _stated_end(token: str) -> float | None:
    """The `exp` of a JSON Web Token."""
    with contextlib.suppress(IndexError, KeyError, TypeError, ValueError):
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    return None
