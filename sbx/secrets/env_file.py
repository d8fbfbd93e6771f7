"""A copy of a project's .env that a guest may have. A value is secret unless it is plainly harmless."""

import io
import re
from collections.abc import Mapping

from dotenv.parser import parse_stream

from sbx.errors import SbxError

_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|(^|_)(PW|PIN|PAT|SK|DSN|SID|SEED)($|_)|AUTH|CREDENTIAL|PRIVATE|SALT|SIGN|CERT|HOOK"
    r"|COOKIE|SESSION|LICEN[SC]E|MNEMONIC|PHRASE|OTP|JWT|BEARER|HMAC",
    re.IGNORECASE,
)
# A word has few letters, and few digits, all at one end. A random text seldom does.
_WORD = re.compile(r"(?:[A-Z]?[a-z]{0,15}|[A-Z]{1,15})[0-9]{0,2}|[0-9]{1,6}[A-Za-z]{0,3}")
_REFERENCE = re.compile(r"\$\{?[A-Za-z_]\w*\}?")
_MAX_WORDS = 10


def _is_plain(value: str) -> bool:
    words = re.split(r"[-_./:, *@+]", _REFERENCE.sub("", value))
    return len(list(filter(None, words))) <= _MAX_WORDS and all(map(_WORD.fullmatch, words))


class _Masker:
    def __init__(self) -> None:
        # By value, so that a password and a URL that holds it still agree.
        self._placeholders: dict[str, str] = {}

    def placeholder(self, name: str, value: str) -> str:
        if not value or _REFERENCE.fullmatch(value):
            return value
        return self._placeholders.setdefault(
            value, f"sbx-placeholder-{re.sub(r'[^a-z0-9]+', '-', name.lower())}"
        )

    def masked(self, name: str, value: str) -> str:
        if value.lower() in ("true", "false") or _is_local_url(value):
            return value
        if _SECRET_NAME.search(name):
            return self.placeholder(name, value)
        if found := re.fullmatch(r"([a-z][a-z0-9+]*://[^:/@]*:)([^@]*)(@.*)", value):
            if found[3].count("@") == 1 and _is_plain(found[1] + found[3]):
                return found[1] + self.placeholder(name, found[2]) + found[3]
        elif _is_plain(value) and not re.search(":.*@", value):
            return value
        return self.placeholder(name, value)


def _is_local_url(value: str) -> bool:
    return bool(re.fullmatch(r"https?://(localhost|127\.0\.0\.1)(:[0-9]+)?/?", value))


def _line(name: str, value: str, written: str, is_same: bool) -> str:
    """Quoted only as it was written, since Docker's --env-file takes quotes for part of the value."""
    first = written.partition("=")[2].lstrip(" \t")[:1]
    quote = first if first in ("'", '"') and (is_same or " " in value) else ""
    return f"{name}={quote}{value}{quote}"


def for_guest(text: str, place: str, granted: Mapping[str, str]) -> tuple[str, list[str]]:
    """The copy, and the names whose values it lacks. `granted` has the working placeholders, by variable.

    Comments are left out, since old keys are often kept in them.
    """
    bindings = list(parse_stream(io.StringIO(text)))
    if bad := next((each for each in bindings if each.error), None):
        raise SbxError(
            f"line {bad.original.line} of {place} is not NAME=VALUE", "correct it, or begin it with #"
        )
    values = {each.key: each.value for each in bindings if each.key and each.value is not None}
    masker = _Masker()
    shown = {name: granted.get(name) or masker.masked(name, value) for name, value in values.items()}
    written = {each.key: each.original.string for each in bindings if each.value is not None}
    lines = (_line(name, value, written[name], value == values[name]) for name, value in shown.items())
    withheld = [name for name in values if shown[name] != values[name] and name not in granted]
    return "".join(f"{line}\n" for line in lines), withheld
