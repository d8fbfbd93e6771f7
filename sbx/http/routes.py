"""How the host reaches a server under the [network] settings: by which route, and trusting which CAs.

A route is direct, mapped to another address, or through an upstream proxy.
"""

import base64
import contextlib
import hashlib
import itertools
import os
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.base.files import write_atomic
from sbx.config import formats
from sbx.config.settings import NetworkSettings
from sbx.http.messages import Headers
from sbx.http.names import HOST_LOOPBACK, Host, authority, canonical_host, split_authority

_ANY_PORT = 0
PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class UpstreamProxy(NamedTuple):
    """An HTTP or SOCKS5 proxy that the host must use, such as a company's."""

    scheme: str
    host: Host
    port: int
    login: tuple[bytes, bytes] | None

    @property
    def tls(self) -> bool:
        return self.scheme == "https"

    @property
    def headers(self) -> Headers:
        if not self.login:
            return []
        return [(b"proxy-authorization", b"Basic " + base64.b64encode(b":".join(self.login)))]

    @property
    def url(self) -> str:
        login = "".join(quote(each, safe="") + end for each, end in zip(self.login or (), ":@", strict=False))
        return f"{self.scheme}://{login}{authority(self.host, self.port)}"

    def __repr__(self) -> str:
        return f"UpstreamProxy({self.host}:{self.port})"


class Routes:
    def __init__(self, settings: NetworkSettings, environment: Mapping[str, str]) -> None:
        def variable(name: str) -> str:
            return environment.get(name.lower()) or environment.get(name) or ""

        try:
            self._mapped = {
                split_authority(name, _ANY_PORT): split_authority(target, _ANY_PORT)
                for name, target in settings.hosts.items()
            }
        except SbxError as error:
            hint = 'write it like "api.example.com:443" = "127.0.0.1:8443"'
            raise SbxError(f"[network.hosts]: {error.message}", hint) from None
        self._made_up = [ip_network(each, strict=False) for each in settings.fake_ip_ranges]
        chosen = settings.upstream_proxy
        if chosen:
            _parse_proxy(chosen)
        # A URL from the environment is parsed on first use, so that a bad one does not stop the sandbox.
        self.secure_proxy = variable("HTTPS_PROXY") or variable("ALL_PROXY") if chosen is None else chosen
        self.plain_proxy = variable("HTTP_PROXY") or variable("ALL_PROXY") if chosen is None else chosen
        self.direct = [*settings.no_proxy, *variable("NO_PROXY").replace(",", " ").split()]

    def is_made_up(self, address: str) -> bool:
        """Whether a VPN's resolver invented it for a name. It then says nothing of where the name leads."""
        return any(ip_address(address.partition("%")[0]) in each for each in self._made_up)

    def fixed(self, host: Host, port: int) -> tuple[Host, int] | None:
        """The target that the user mapped this host to. It skips the address check and the upstream proxy."""
        if found := self._mapped.get((host, port)) or self._mapped.get((host, _ANY_PORT)):
            return found[0], found[1] or port
        return (Host("localhost"), port) if host == HOST_LOOPBACK else None

    def proxy_for(self, host: Host, port: int, plain_http: bool) -> UpstreamProxy | None:
        url = self.plain_proxy if plain_http else self.secure_proxy
        if not url or any(_exempts(entry, host, port) for entry in self.direct):
            return None
        return _parse_proxy(url)


def _parse_proxy(url: str) -> UpstreamProxy:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usual = PROXY_PORTS[parts.scheme]
        host, port = canonical_host(parts.hostname or ""), parts.port or usual
    except (ValueError, KeyError, SbxError):
        # Not quoted: it may hold a password.
        raise SbxError(
            "the upstream proxy is not an http://, https:// or socks5:// URL",
            'put upstream_proxy = "http://USER:PASSWORD@HOST:PORT" under [network], or "" for none',
        ) from None
    login = (unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or ""))
    return UpstreamProxy(parts.scheme, host, port, None if parts.username is None else login)


def _exempts(entry: str, host: Host, port: int) -> bool:
    if entry == "*":
        return True
    with contextlib.suppress(ValueError):
        network = ip_network(entry, strict=False)
        return host.address is not None and host.address in network
    try:
        name, only_port = split_authority(entry.lstrip("*."), port)
    except SbxError:
        return False
    return only_port == port and (host == name or host.endswith(f".{name}"))


def context_for(settings: NetworkSettings) -> ssl.SSLContext:
    """Trusts the user's `ca_files`, but not yet the host's store, which is slow to load.

    Not Python's default context: from 3.13 that rejects a CA without key usage, as many companies' are.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    for path in (paths.config_dir() / Path(name).expanduser() for name in settings.ca_files):
        try:
            context.load_verify_locations(cadata=_certificates(formats.read(path, formats.MAX_CERTIFICATES)))
        except (OSError, ValueError) as error:
            why = (
                "it holds no certificate" if isinstance(error, ssl.SSLError | ValueError) else error.strerror
            )
            raise SbxError(f"cannot use {path}: {why}", "correct ca_files under [network]") from None
    return context


def _certificates(content: bytes) -> str | bytes:
    """PEM, whatever its comments and encoding, or else DER."""
    text = content.replace(b"\0", b"").replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode("ascii", "ignore")
    return text if "-----BEGIN" in text else content


def _bundle_file(settings: NetworkSettings) -> Path:
    """The host's store and the user's `ca_files` in one file, for other programs."""
    own, store = context_for(settings).get_ca_certs(binary_form=True), ssl.get_default_verify_paths().cafile
    content = Path(store).read_bytes() + b"\n" if store else b""
    content += "".join(map(ssl.DER_cert_to_PEM_cert, own)).encode()
    path = paths.private(paths.cache_dir() / "trust") / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    if not path.exists():
        write_atomic(path, content)
    return path


BUNDLE = "SSL_CERT_FILE"
CA_VARIABLES = (BUNDLE, "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


def program_environment(settings: NetworkSettings) -> dict[str, str]:
    """The settings as variables, for the programs that sbx starts on the host."""
    routes, found = Routes(settings, os.environ), {}
    if routes.secure_proxy or routes.plain_proxy:
        direct = ",".join(dict.fromkeys([*routes.direct, "localhost", "127.0.0.1", "::1"]))
        found = {"HTTPS_PROXY": routes.secure_proxy, "HTTP_PROXY": routes.plain_proxy, "NO_PROXY": direct}
        # Programs disagree on the case, and Node reads them only when told to.
        found |= {name.lower(): value for name, value in found.items()} | {"NODE_USE_ENV_PROXY": "1"}
    return found | (
        dict.fromkeys(CA_VARIABLES, str(_bundle_file(settings).resolve())) if settings.ca_files else {}
    )


# An entry of getaddrinfo's answer.
_AddressInfo = tuple[Any, ...]

# How long an address is tried alone, as RFC 8305 recommends.
HEAD_START = 0.25

_timeout: ContextVar[float | None] = ContextVar("timeout", default=None)


@contextlib.contextmanager
def reachable_first(timeout: float) -> Iterator[None]:
    """In this thread, a lookup starts with an address that answers, or fails as a connection would.

    A host often has a route for IPv6 that loses every packet, and sometimes one for IPv4. httpx, urllib3 and
    websocket-client give each address of a name their whole timeout in turn, and have no option to do
    otherwise. The one step that they share is getaddrinfo, so the order is chosen there.
    """
    if not isinstance(socket.getaddrinfo, _Resolver):
        socket.getaddrinfo = _Resolver(socket.getaddrinfo)  # type: ignore[assignment]
    before = _timeout.set(timeout)
    try:
        yield
    finally:
        _timeout.reset(before)


class _Resolver:
    """Stands in for getaddrinfo, and changes nothing outside `reachable_first`."""

    def __init__(self, resolve: Callable[..., Sequence[_AddressInfo]]) -> None:
        self._resolve = resolve

    def __call__(self, *args: Any, **named: Any) -> Sequence[_AddressInfo]:
        found, timeout = self._resolve(*args, **named), _timeout.get()
        if timeout is None or len(found) < 2 or any(each[1] != socket.SOCK_STREAM for each in found):
            return found
        winner = _first_to_answer(_alternating(found), time.monotonic() + timeout)
        return sorted(found, key=lambda each: each != winner)


def _alternating(addresses: Sequence[_AddressInfo]) -> list[_AddressInfo]:
    preferred = [each for each in addresses if each[0] == addresses[0][0]]
    others = [each for each in addresses if each not in preferred]
    return [each for pair in itertools.zip_longest(preferred, others) for each in pair if each]


def _first_to_answer(untried: list[_AddressInfo], deadline: float) -> _AddressInfo:
    failures: list[OSError] = []
    with contextlib.ExitStack() as probes, selectors.DefaultSelector() as pending:
        while untried or pending.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            if untried:
                address = untried.pop(0)
                try:
                    probe = probes.enter_context(socket.socket(*address[:3]))
                    probe.setblocking(False)
                    with contextlib.suppress(BlockingIOError):
                        probe.connect(address[4])
                except OSError as error:
                    failures.insert(0, error)  # a family with no route fails here, and says least
                    continue
                pending.register(probe, selectors.EVENT_WRITE, (probe, address))
            for key, _ in pending.select(min(HEAD_START, left) if untried else left):
                probe, address = pending.unregister(key.fileobj).data
                if not (code := probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return tuple(address)
                failures.append(OSError(code, os.strerror(code)))
    raise failures[-1]
