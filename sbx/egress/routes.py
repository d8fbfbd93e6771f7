"""Chooses the route to each upstream from the user's settings: direct, mapped or through a proxy. No I/O."""

import base64
import contextlib
from collections.abc import Mapping
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from sbx.config.tables import NetworkSettings
from sbx.errors import SbxError
from sbx.http.messages import Headers
from sbx.policy.names import HOST_LOOPBACK, Host, canonical_host, split_authority

_ANY_PORT = 0


class UpstreamProxy(NamedTuple):
    """An HTTP proxy that the host must use, such as a corporate one."""

    host: Host
    port: int
    tls: bool
    headers: Headers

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
        chosen = settings.upstream_proxy
        if chosen:
            _parse_proxy(chosen)
        # A URL from the environment is parsed on first use, so that a bad one does not stop the sandbox.
        self._secure = variable("HTTPS_PROXY") or variable("ALL_PROXY") if chosen is None else chosen
        self._plain = variable("HTTP_PROXY") or variable("ALL_PROXY") if chosen is None else chosen
        self._direct = [*settings.no_proxy, *variable("NO_PROXY").replace(",", " ").split()]

    def fixed(self, host: Host, port: int) -> tuple[Host, int] | None:
        """The target that the user mapped this host to. It skips the address check and the upstream proxy."""
        if found := self._mapped.get((host, port)) or self._mapped.get((host, _ANY_PORT)):
            return found[0], found[1] or port
        return (Host("localhost"), port) if host == HOST_LOOPBACK else None

    def proxy_for(self, host: Host, port: int, plain_http: bool) -> UpstreamProxy | None:
        url = self._plain if plain_http else self._secure
        if not url or any(_exempts(entry, host, port) for entry in self._direct):
            return None
        return _parse_proxy(url)


def _parse_proxy(url: str) -> UpstreamProxy:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        host = canonical_host(parts.hostname or "")
        if parts.scheme not in ("http", "https"):
            raise ValueError
    except (ValueError, KeyError, SbxError):
        # Not quoted: it may hold a password.
        raise SbxError(
            "the upstream proxy is not an http:// or https:// URL",
            'put upstream_proxy = "http://USER:PASSWORD@HOST:PORT" under [network], or "" for none',
        ) from None
    headers = []
    if parts.username is not None:
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers.append((b"proxy-authorization", b"Basic " + base64.b64encode(login)))
    return UpstreamProxy(host, port, parts.scheme == "https", headers)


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
