"""A copy of a project's .env that a guest may have. A value is secret unless it is plainly harmless."""

import base64
import contextlib
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from urllib.parse import unquote

from dotenv.parser import Binding, parse_stream

from sbx.base.errors import SbxError
from sbx.config import formats

_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|(^|_)(PW|PIN|PAT|SK|SID|SEED)($|_)|AUTH|CREDENTIAL|PRIVATE|SALT|SIGN|CERT|HOOK"
    r"|COOKIE|SESSION|LICEN[SC]E|MNEMONIC|PHRASE|OTP|JWT|BEARER|HMAC",
    re.IGNORECASE,
)
_SECRET_ENDING = r"(^|_)(PASS|PW|PIN)$|(PASSWORD|PASSWD|PWD|SECRET|KEY|TOKEN|CODE)$"
# Words that only look like those above.
_HARMLESS_WORDS = re.compile(
    r"(?<![A-Z])(AUTHORS?|DESIGN|KEYCLOAK|PASSENGER|SIGN_?(IN|UP|OUT)(?=_(\w+_)?URL$))(?![A-Z])",
    re.IGNORECASE,
)
_AMOUNT = r"[0-9]{1,9} ?(ms|[smhdwy]|(sec|second|min|minute|hour|day|week|month|year)s?)?"
_CHOICES = (
    "apc|array|auto|basic|bcrypt|argon2?(id?)?|cache|cookie|database|db|default|dynamodb|email|file|jwt|lax|ldap|local"
    "|mandatory|memcached|memory|mongodb|mysql|oauth2?|oidc|optional|password|postgres|redis|saml|session|sqlite"
    "|strict|token|users|web|api|bearer|any|read-(write|only)|(hs|rs|es|ps|sha)(256|384|512)|eddsa"
    "|credentials|github|gitlab|google|trust|md5|scram-sha-256"
)
# A cloud gives a database's host a random name, which opens nothing.
_HOST = r"(?:[a-z0-9-]{1,63}\.){2,8}[a-z]{2,12}"
# A setting about a secret is no secret. The name's ending and the value must both show that it is one.
_SETTINGS = {
    r"LIFETIME|TTL|TIMEOUT|AGE|EXPIR(Y|ES?|ATION)(_IN)?|DURATION|INTERVAL": _AMOUNT,
    r"MS|SECONDS|MINUTES|HOURS|DAYS": r"[0-9]{1,9}",
    r"LENGTH|SIZE|COUNT|PER_[A-Z]+|ROUNDS|LIMIT|ATTEMPTS|PORT|(MAX|MIN)_(\w+_)?TOKENS": r"[0-9]{1,6}",
    r"DRIVER|STORE|STRATEGY|CONNECTION|TYPE|METHOD|MODE|GUARD|BROKER|PROVIDERS?|BACKEND|ALG(O|ORITHM)?"
    r"|SAME_?SITE|ATTRS|VERIFICATION": f"({_CHOICES})(, ?({_CHOICES}))*",
    r"ENABLED?|DISABLED?|REQUIRED|SECURE|ENCRYPT|HTTP_?ONLY|DEBUG": r"[01]|yes|no|on|off",
    r"ORIGINS?(_REGEX)?": r"\^https?\??://[^@]*",
    r"SIGNATURE_VERSION": r"(s3)?v[0-9]",
    r"ISSUER": rf"https://{_HOST}/?",
    r"COLOU?R": r"#[0-9a-f]{3,8}",
    r"NODE_OPTIONS": r"( ?--(max-(old|semi)-space-size=[0-9]{1,6}|[a-z]{2,12}(-[a-z]{2,12}){0,4}))+",
    r"ENGINE|BACKEND": r"django\.contrib\.[a-z_.]{1,60}",
    r"(SESSION|COOKIE)_PATH": r"/",
    r"DOMAIN|HOST": rf"localhost|127\.0\.0\.1|(\.?[a-z]{{1,15}})(\.[a-z]{{1,15}}){{1,4}}|{_HOST}",
    r"(EMPTY|RANDOM)_(ROOT_)?PASSWORD": r"[01]|yes|no",
    r"HEADER(_NAME)?": r"authorization|x(-[a-z]{2,12}){1,4}",
    r"KEY_PREFIX": r"[a-z]{1,15}[_:-]?",
    r"PROVIDERS|SCOPES?": r"[a-z-]{2,15}([, ]+[a-z-]{2,15})+",
    r"(TOKEN|COOKIE)_NAME": r"[a-z_]{2,30}",
    r"SESSION_COOKIE": r"[a-z]{2,15}_session",
    r"USER_MODEL": r"[a-z_]{1,20}\.[a-z]{0,20}user",
    # These are made to be put into web pages, and their libraries check the format.
    r"PUBLI(C|SHABLE)_KEY": r"(pk_test|pk_live|sb_publishable)_[\w=$-]+",
}
# The name of a key's file is no secret.
_KEY_FILE = re.compile(
    r"(%[a-z_.]{1,30}%)?[./~]*([a-z_.-]{1,15}/){0,6}[a-z_.-]{1,30}\.(pem|key|crt|cer|pub|p12|jks|json)"
    r"|/run/secrets/[a-z_-]{1,30}"
)
# Frameworks read these as no value, or as a switch.
_CONSTANT = re.compile(r"\(?(true|false|null|empty)\)?|none|nil|undefined", re.IGNORECASE)
_LOCAL_URL = re.compile(
    r"https?://(localhost|127\.0\.0\.1)(:[0-9]+)?(/(api|v[0-9]|o?auth|callback|login|google|github))*/?"
)
_DATABASE_URL = re.compile(r"(postgres|mysql|mariadb|mongodb)[a-z0-9+]*://[a-z_]{1,15}@([^@]*)")
# The options of a database's URL that hold no secret.
_OPTION = re.compile(
    r"(schema|ssl|sslmode|ssl-mode|charset|encoding|pool|timeout|connect_timeout|connection_limit|pgbouncer"
    r"|serverVersion|authSource|retryWrites|w|replicaSet|auto_setup)=([\w.-]*)"
)
_CONNECTION = re.compile(
    r"(postgres|mysql|mariadb|mongodb|sqlserver|mssql|redis|amqp|neo4j|bolt|clickhouse|smtp)[a-z0-9+]*://"
    r"|(jdbc|r2dbc|pgsql|mysql|sqlsrv):|(server|host|data source|driver)=|\w+:.*@tcp\(|[\w.-]+:[0-9]+,\w+=",
    re.IGNORECASE,
)
# What comes before a password in a connection string, and the password: in a login, or as an option.
_PASSWORD = re.compile(
    r"""((?:://[\w.@-]*|^\w*):(?!\w*:?//|oracle:)|:thin:\w+/)([^/]*)(?=@)"""
    r"""|([?&;, ](?:password|pwd)=)([^;'"{ ]+?)(?=$|[&;, ]+[a-z_ ]+=|;$)""",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"pass|pwd|secret|token|key|credential|sig|salt|private|cookie|phrase|mnemonic|^(pin|pw|auth(orization)?)$",
    re.IGNORECASE,
)
_DEFAULT = re.compile(r"\$\{(\w+):?-([^{}]*)\}")
# A word has few letters, and few digits, all at one end. A random text seldom does.
_WORD = re.compile(
    r"(?:[A-ZÀ-Þ]?[a-zß-ž]{0,15}(?:'s)?|[A-Z]{1,15}|[A-Z][a-z]{2,11}(?:[A-Z][a-z]{2,11}|API|DB|JS|UI))"
    r"[0-9]{0,2}|[0-9]{1,6}[A-Za-z]{0,3}|20[23][0-9][01][0-9][0-3][0-9]|utf8mb4"
)
_REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*\}|\$([A-Za-z_]\w*)")
_NAME = re.compile(r"[\w.:-]+")
# The end of a random key is almost never several words in one case.
_WORDS_NAME = re.compile(
    r"[A-Z][A-Z0-9]*(_+[A-Z0-9]+)+|[a-z]+([_.][a-z0-9]+)+|DEBUG|HOST|PORT|USER(NAME)?|PASSWORD|SECRET|TOKEN"
)
_MAX_WORDS, _MAX_PLAIN = 12, 500
_PADDED_LENGTH = 32


def _is_setting(name: str, value: str) -> bool:
    if _KEY_FILE.fullmatch(value):
        return True
    if re.fullmatch(r"[0-9]{1,2}", value) and not re.search(_SECRET_ENDING, name, re.IGNORECASE):
        return True
    return any(
        re.search(f"(^|_)({ending})$", name, re.IGNORECASE) and re.fullmatch(shape, value, re.IGNORECASE)
        for ending, shape in _SETTINGS.items()
    )


class _Masker:
    def __init__(self, names: Collection[str], placeholders: dict[str, str]) -> None:
        self._names, self._placeholders = names, placeholders

    def _without_references(self, value: str) -> str:
        """A password may have a $ in it, so without braces only the file's own names count."""
        return _REFERENCE.sub(
            lambda found: found[0] if found[1] and found[1] not in self._names else "", value
        )

    def _is_plain(self, value: str) -> bool:
        value = _DEFAULT.sub(lambda found: found[0] if _SECRET_NAME.search(found[1]) else found[2], value)
        address, _, query = self._without_references(value).partition("?")
        options = [_OPTION.fullmatch(each) for each in query.split("&") if each]
        if not all(options):
            return False
        text = " ".join([address, *(each[2] for each in options if each)])
        # Symfony writes a parameter as %name%.
        text = unquote(re.sub(r"%([a-z_]+\.[a-z_.]+)%", r"\1", text))
        words = list(
            filter(None, re.split(r"""[-_./:, *@+<>[\]"]|'(?!s\b)|\\(?=[./])|\$(?=[A-Z]{3})""", text))
        )
        return len(words) <= _MAX_WORDS and all(map(_WORD.fullmatch, words))

    def _is_plain_option(self, option: str, value: object) -> bool:
        """An option of a connection string, or an entry of a JSON object."""
        if not re.fullmatch(r"[A-Za-z_: -]{0,30}", option):
            return False
        if isinstance(value, dict) and not _SECRET_OPTION.search(option):
            return all(self._is_plain_option(key, each) for key, each in value.items())
        text = value if isinstance(value, str) else json.dumps(value)
        if _CONSTANT.fullmatch(text) or _KEY_FILE.fullmatch(text):
            return True
        if _SECRET_OPTION.search(option):
            return False
        with contextlib.suppress(ValueError):
            if text.startswith("{") and isinstance(value, str):
                return self._is_plain_option(option, json.loads(text))
        if "%" in text and not _SECRET_OPTION.search(unquote(text)):
            text = unquote(text).replace("=", " ")
        return self._is_plain(text) and not (option and re.search(":.*@", text))

    def placeholder(self, name: str, value: str) -> str:
        if not self._without_references(value):
            return value
        text = f"sbx-placeholder-{re.sub(r'[^a-z0-9]+', '-', name.lower())}"
        # Applications refuse to start with a key of another size or encoding.
        if key := re.fullmatch(r"(base64:|(?=.*=))([\w+/-]{22,86})={0,2}", value):
            size = len(key[2]) * 3 // 4
            text = key[1] + base64.b64encode(text.encode().ljust(size, b"-")[:size]).decode()
        elif re.fullmatch(r"[0-9a-f]{32,128}", value, re.IGNORECASE):
            text = text.ljust(len(value), "-").encode().hex()[: len(value)]
        elif len(value) >= _PADDED_LENGTH:
            text = text.ljust(_PADDED_LENGTH, "x")
        return self._placeholders.setdefault(value, text)

    def _without_passwords(self, name: str, value: str) -> str | None:
        """A database's connection string, if all but its passwords is plain."""
        rest, passwords = _PASSWORD.subn(lambda found: found[1] or found[3][0], value)
        # Any other user's name must be plain, since some services put the token there.
        rest = re.sub(r"://(postgres\.[a-z0-9]{20}|[\w.-]+@[a-z.-]+):@", "://user:@", rest)
        # A login in which no password was found may be one.
        if not _CONNECTION.match(value) or rest.count("@") > bool(passwords or _DATABASE_URL.match(value)):
            return None
        if not passwords and re.search(r"PASS|PWD|SECRET|TOKEN|KEY", name, re.IGNORECASE):
            return None
        rest = re.sub(rf"(@|://|(?i:server|host)=(tcp:)?){_HOST}(?=$|[:/?;, ])", r"\1host", rest)
        for part in re.split(r"[?&;,()]| (?=\w+=)", re.sub(r"=\{([\w ]+)\}", r"=\1", rest)):
            option, _, text = part.rpartition("=")
            if not self._is_plain_option(option, text):
                return None
        return _PASSWORD.sub(
            lambda found: (
                (found[1] or found[3]) + self.placeholder(name, unquote(found[2] or found[4] or ""))
            ),
            value,
        )

    def masked(self, name: str, value: str) -> str:
        if len(value) > _MAX_PLAIN:
            return self.placeholder(name, value)
        if _CONSTANT.fullmatch(value) or _LOCAL_URL.fullmatch(value) or _is_setting(name, value):
            return value
        if len(urls := re.split(r"([,;])(?=[a-z][a-z0-9+]*://)", value)) > 1 and "://" in urls[0]:
            urls[::2] = [self.masked(name, each) for each in urls[::2]]
            # A comma inside a password would have cut it.
            if all("://" in each for each in urls[::2]):
                return "".join(urls)
            return self.placeholder(name, value)
        if connection := self._without_passwords(name, value):
            return connection
        if name.endswith("NEO4J_AUTH") and value.startswith("neo4j/"):
            return f"neo4j/{self.placeholder(name, value.removeprefix('neo4j/'))}"
        if _SECRET_NAME.search(_HARMLESS_WORDS.sub("", name)):
            return self.placeholder(name, value)
        if value.startswith('{"') and self._is_plain_option("", value):
            return value
        if found := re.fullmatch(r"([a-z][a-z0-9+]*://(?:[^:/@]*:|[^:/]*:(?=[^/]*@)))(.*)(@.*)", value):
            if self._is_plain(found[1] + found[3]):
                return found[1] + self.placeholder(name, found[2]) + found[3]
        elif self._is_plain(value) and (
            _DATABASE_URL.fullmatch(value) or not re.search(":.*@", unquote(value))
        ):
            return value
        return self.placeholder(name, value)


def _line(name: str, value: str, written: str, is_same: bool) -> str:
    """Quoted only as it was written, since Docker's --env-file takes quotes for part of the value."""
    first = written.partition("=")[2].lstrip(" \t")[:1]
    quote = first if first in ("'", '"') and (is_same or re.search(r"[ &*?;(]", value)) else ""
    if not (is_same or quote) and re.search(r"\s#|^[#'\"]", value):
        quote = '"' if "'" in value else "'"
    export = "export " if re.match(r"\s*export\s", written) else ""
    return f"{export}{name}={quote}{value}{quote}"


def _without_rests_of_keys(lines: Iterable[Binding]) -> Iterator[Binding]:
    """Tools and editors wrap long keys anywhere, and the padding makes the last line read as NAME=."""
    after_key = False
    for line in lines:
        name, follows = line.key or "", (line.value or "")[:1]
        is_word = re.fullmatch(r"[A-Z]{3,24}|[a-z]{4,12}", name) and not after_key
        is_padded = follows in ("", ";", "&", ",", "\\") and not (is_word or _WORDS_NAME.fullmatch(name))
        if line.key is None or not (line.value is None or follows == "=" or is_padded):
            yield line
        after_key = bool(re.fullmatch(r"[\w+/-]{16}", line.original.string.rstrip("\\ \t\r\n")[-16:]))


def for_guest(
    text: str, place: str, given: Mapping[str, str], placeholders: dict[str, str]
) -> tuple[str, list[str]]:
    """The copy, and the names whose values it lacks. `given` has what the guest has anyway, by name.

    `placeholders` collects them by value, so that a password and a URL with it agree, also across files.
    Comments are left out, since old keys are often kept in them.
    """
    try:
        formats.check_env_file(text)
    except formats.LimitError as error:
        raise SbxError(f"{place}:{error.line}: {error.message}", "remove them") from None
    bindings = list(_without_rests_of_keys(parse_stream(io.StringIO(text))))
    if bad := next((each for each in bindings if each.error or not _NAME.fullmatch(each.key or "_")), None):
        raise SbxError(
            f"line {bad.original.line} of {place} is not NAME=VALUE",
            "put a value of several lines in double quotes; begin any other text with #",
        )
    masker, lines, withheld = _Masker({each.key or "" for each in bindings}, placeholders), [], {}
    for name, value, written, _ in bindings:
        if name and value is not None:
            shown = given.get(name) or masker.masked(name, value)
            lines.append(f"{_line(name, shown, written.string, shown == value)}\n")
            if shown != value and name not in given:
                withheld[name] = True
    return "".join(lines), list(withheld)
