"""The host's CAs, proxies and package mirrors, in the form that a jailed server needs."""

import contextlib
import netrc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from sbx.config import limits, toml
from sbx.config.reader import read_text
from sbx.errors import SbxError
from sbx.mcp.placement import writer_of
from sbx.mcp.servers import is_loopback

CA_VARIABLES = (
    *("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "PIP_CERT"),
)
PACKAGE_CLIENTS = ("npx", "npm", "pnpm", "pnpx", "bunx", "uvx", "uv", "pipx")

_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[\w+/=\s]+-----END \1-----")
_NPM_FILE = re.compile(rb"""(?m)^[^#;\n]*(?:ca|cert|key)file\s*=\s*["']?(/[^\r\n"']+)""")
_FILE_VARIABLE = re.compile(r"(?i)npm_config_(cafile|userconfig|globalconfig)|uv_config_file")
_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def inherited_cas() -> dict[str, str]:
    return {key: os.environ[key] for key in CA_VARIABLES if os.path.isfile(os.environ.get(key, ""))}


def certificates(variable: str, path: str) -> bytes:
    """Only those, so that naming a file as a CA's shows a server no key."""
    content = limits.read(Path(path), limits.MAX_CERTIFICATES) if os.path.isfile(path) else b""
    if not (found := [match[0] + b"\n" for match in _CERTIFICATE.finditer(content)]):
        raise SbxError(f"{variable} names {path}, which holds no certificate", "name a PEM file, or unset it")
    return b"".join(found)


def loopback_addresses(urls: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """The proxies and mirrors among these variables that listen on the host's loopback."""
    for key, value in urls.items():
        for url in value.split() if key.lower() != "no_proxy" else ():
            with contextlib.suppress(ValueError, KeyError):
                parts = urlsplit(url if "://" in url else f"http://{url}")
                if parts.hostname and is_loopback(parts.hostname):
                    yield parts.hostname, parts.port or _PORTS[parts.scheme]


def uv_indexes() -> tuple[str, list[str]]:
    """The default index and the others, as the user has set them. They may hold passwords."""
    default = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL", "")
    others = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}".split()
    for path in _uv_settings():
        try:
            settings = toml.loads(read_text(path))
            indexes = [each for each in settings.get("index", []) if not each.get("explicit")]
            defaults = [each["url"] for each in indexes if each.get("default")]
            default = default or next(iter(defaults), settings.get("index-url", ""))
            others += [each["url"] for each in indexes if not each.get("default")]
            others += settings.get("extra-index-url", [])
        except FileNotFoundError:
            continue
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SbxError(f"{path} does not say which indexes uv uses", "correct the file") from None
    return re.sub(r"^[\w-]+=", "", default), [re.sub(r"^[\w-]+=", "", each) for each in others]


def uv_pythons() -> Path:
    """Where uv keeps the Pythons that it has downloaded."""
    return Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or platformdirs.user_data_path("uv") / "python")


def client_files(
    client: str, env: Mapping[str, str], home: str, writable: Sequence[Path]
) -> dict[str, bytes]:
    """The settings that `npx` or `uvx` would read on the host, by their paths in a jail with that home."""
    sources = {value: Path(value) for key, value in env.items() if _FILE_VARIABLE.fullmatch(key)}
    if client == "npx":
        sources |= {f"{home}/.npmrc": Path.home() / ".npmrc", "/etc/npmrc": Path("/etc/npmrc")}
        for content in _contents(sources, writable).values():
            sources |= {
                (path := os.fsdecode(each).strip()): Path(path) for each in _NPM_FILE.findall(content)
            }
        return _contents(sources, writable)
    sources |= dict(zip((f"{home}/.config/uv/uv.toml", "/etc/uv/uv.toml"), _uv_settings(), strict=True))
    return _contents(sources, writable) | {f"{home}/.netrc": _index_logins()}


def _contents(sources: Mapping[str, Path], writable: Sequence[Path]) -> dict[str, bytes]:
    for path in filter(Path.is_absolute, sources.values()):
        # Its author could choose the package's code, and which files of the user's are read with it.
        if folder := writer_of(path, writable):
            raise SbxError(
                f"{path} affects how the package is installed, and a sandbox can write to {folder}",
                "keep that file outside the folder",
            )
    return {
        place: limits.read(path, limits.MAX_CERTIFICATES)
        for place, path in sources.items()
        if path.is_absolute() and path.is_file()
    }


def _index_logins() -> bytes:
    """The entries of ~/.netrc for uv's indexes, and no others."""
    default, others = uv_indexes()
    try:
        logins = netrc.netrc(Path.home() / ".netrc").hosts
        hosts = {urlsplit(url).hostname for url in (default, *others)}
    except (OSError, ValueError, netrc.NetrcParseError):
        return b""
    kept = (
        f"machine {host} login {each[0]} password {each[2]}\n"
        for host, each in logins.items()
        if host in hosts
    )
    return "".join(kept).encode()


def _uv_settings() -> tuple[Path, Path]:
    return platformdirs.user_config_path("uv") / "uv.toml", Path("/etc/uv/uv.toml")
