"""Chooses the route to each upstream from the user's settings: direct, mapped or through a proxy. No I/O."""

import base64
import contextlib
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

from sbx.config.tables import NetworkSettings
from sbx.errors import SbxError
from sbx.http.messages import Headers
from sbx.policy.names import HOST_LOOPBACK, Host, authority, canonical_host, split_authority

_ANY_PORT = 0
_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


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
    def socks(self) -> bool:
        return self.scheme.startswith("socks")

    @property
    def headers(self) -> Headers:
        return (
            [(b"proxy-authorization", b"Basic " + base64.b64encode(b":".join(self.login)))]
            if self.login
            else []
        )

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
        usual = _PROXY_PORTS[parts.scheme]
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
