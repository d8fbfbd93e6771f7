"""Finding placeholders in a request and swapping them for values. No I/O."""

import base64
import binascii
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import unquote_to_bytes

from sbx.base.text import some
from sbx.http.messages import Headers, header, without
from sbx.secrets import bindings
from sbx.secrets.grants import SecretGrant
from sbx.secrets.logins import AgentLogin

_CUSTOM = bindings.CUSTOM_HEADER.encode()
_SCHEME = re.compile(rb"\A[A-Za-z-]{1,24} +")
_SIGNED = re.compile(rb"AWS4-[A-Z0-9-]+ +Credential=(\w+)/")
# Long enough to be a token, and not a word of syntax such as "token=" or "x-oauth-basic".
_TOKEN = re.compile(rb"[\w.~+/-]{16,}")
# Where the models' APIs take a credential.
_MODEL_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key")
_MODEL_PARAMETERS = (b"key", b"$key", b"access_token", b"oauth_token", b"bearer_token")


class OwnTokenError(Exception):
    """The request carries a credential that is not a placeholder. The message says where."""


class Credentials:
    """The granted secrets that are bound to one host and port, and the logins that are used there."""

    def __init__(self, grants: Sequence[SecretGrant], logins: Sequence[AgentLogin] = ()) -> None:
        self.grants = grants
        self.logins = logins
        self.strict = [each.secret for each in grants if not each.secret.binding.own_tokens]
        # Whether the guest may use no other credential here.
        self._exclusive = bool(self.strict or logins)
        self._by_header: dict[bytes, list[tuple[bytes, str]]] = {
            name: [] for name in (_MODEL_HEADERS if logins else [b"authorization"])
        }
        self._signers = {
            each.placeholder.encode(): each.secret.name for each in grants if each.secret.binding.signs
        }
        for secret, placeholder, _ in grants:
            for name in () if secret.binding.signs else secret.binding.headers:
                self._by_header.setdefault(name.encode(), []).append((placeholder.encode(), secret.name))
        self._parameters = {name.encode() for each in self.strict for name in each.binding.parameters}
        self._parameters.update(_MODEL_PARAMETERS if logins else ())

    def signer(self, headers: Headers) -> str | None:
        """The secret whose placeholder the request was signed with."""
        signed = self._signers and _SIGNED.match(header(headers, b"authorization"))
        return self._signers.get(signed[1]) if signed else None

    def used_by(self, headers: Headers, target: bytes, own_tokens: bool = False) -> list[str]:
        """The secrets whose placeholder is in one of their own headers. Raises OwnTokenError."""
        signer = self.signer(headers)
        used = [signer] if signer else []
        for name, value in headers:
            candidates = self._by_header.get(name)
            if candidates is None or not value or (signer and name == b"authorization"):
                continue
            login = _basic(value)
            found = [each for each in candidates if each[0] in (login or value)]
            used += [secret for _, secret in found if secret not in used]
            is_ours = _nothing_else(value, login, found[0][0]) if found else self._is_from_login(value)
            if self._exclusive and not own_tokens and not is_ours:
                raise OwnTokenError(f"the header {name.decode()}")
        if self._parameters and not own_tokens and b"?" in target:
            self._check_query(target.partition(b"?")[2])
        return used

    def _is_from_login(self, value: bytes) -> bool:
        return any(each.accepts(_SCHEME.sub(b"", value)) for each in self.logins)

    def _check_query(self, query: bytes) -> None:
        for pair in re.split(rb"[&;]", query):
            name, _, value = map(unquote_to_bytes, pair.partition(b"="))
            ours = any(value == each.placeholder.encode() for each in self.grants)
            if name.lower() in self._parameters and value and not (ours or self._is_from_login(value)):
                raise OwnTokenError(f"the parameter {name.decode()}")

    def swapped(self, headers: Headers, values: Mapping[str, str]) -> Headers:
        """The headers to send upstream: with secret values, and asking for an uncompressed response."""
        result = [(b"accept-encoding", b"identity")]
        custom: dict[bytes, bytes] = {}
        for name, value in headers:
            if name == _CUSTOM and name in self._by_header:
                for placeholder, secret in self._by_header[name]:
                    custom |= bindings.headers_in(values[secret]) if value == placeholder else {}
            elif name in self._by_header:
                login = _basic(value)
                text = login or value
                for placeholder, secret in self._by_header[name]:
                    if secret in values:
                        text = text.replace(placeholder, values[secret].encode())
                result.append((name, value[:6] + base64.b64encode(text) if login else text))
            elif name == b"grpc-accept-encoding":
                result.append((name, b"identity"))
            elif name == b"cookie" and self._exclusive:
                pass  # a cookie can be a credential; dropped, not denied, since most are harmless
            elif name not in (b"accept-encoding", b"sec-websocket-extensions"):
                result.append((name, value))
        return [*without(result, *custom), *custom.items()] if custom else result


def misplaced(grants: Iterable[SecretGrant], headers: Headers, target: bytes) -> str | None:
    """A hint, if a placeholder is still in the headers or the URL that are about to be sent."""
    sent = b"\n".join([target, *(_basic(value) or value for _, value in headers)])
    for secret, placeholder, _ in grants:
        if placeholder.encode() in sent:
            places = f"{' or '.join(secret.binding.headers)} of requests to {some(secret.binding.hosts)}"
            return (
                f'the placeholder of secret "{secret.name}" was sent as it is; '
                f"sbx swaps it only in the header {places}"
            )
    return None


def _basic(value: bytes) -> bytes | None:
    """The "user:password" of Basic authentication."""
    if value[:6].lower() != b"basic ":
        return None
    try:
        login = base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None
    return login if b":" in login else None


def _nothing_else(value: bytes, login: bytes | None, placeholder: bytes) -> bool:
    """Whether the header holds no other credential besides the placeholder."""
    if login:
        user, _, password = login.partition(b":")
        return password == placeholder or (user == placeholder and not _TOKEN.search(password))
    return not _TOKEN.search(_SCHEME.sub(b"", value).replace(placeholder, b" "))
