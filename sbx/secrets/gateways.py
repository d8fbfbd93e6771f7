"""Gateways: servers that take a model service's requests, and its key, in its place."""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from sbx.errors import UsageError
from sbx.policy.names import HOST_LOOPBACK, Host, authority, split_authority
from sbx.policy.urlpaths import read_path
from sbx.secrets.services import Binding, known_services


class Gateway(NamedTuple):
    """As the guest reaches it."""

    scheme: str
    host: Host
    port: int
    path: str

    @classmethod
    def at(cls, url: str, named_by: str = "--url") -> "Gateway":
        """Errors do not quote the URL, which may hold a key."""
        try:
            parts = urlsplit(url.strip())
            host, port = split_authority(parts.netloc, 443 if parts.scheme == "https" else 80)
            path = parts.path.rstrip("/")
            plain = not (parts.query or parts.fragment or "*" in path or " " in path) and read_path(
                path or "/"
            )
        except (ValueError, UsageError):
            plain = None
        if not plain or parts.scheme not in ("http", "https"):
            raise UsageError(
                f"{named_by} is not a gateway's URL",
                "write it like https://llm.example.com/v1, with no password or query",
            )
        if host == "localhost" or (
            host.address and (host.address.is_loopback or host.address.is_unspecified)
        ):
            host = HOST_LOOPBACK
        if host != HOST_LOOPBACK and (parts.scheme == "http" or port == 80):
            raise UsageError(
                f"{named_by} would send a key over the network unencrypted",
                "use https://, or forward a port of localhost to it, as `ssh -L` does",
            )
        return cls(parts.scheme, host, port, path)

    @property
    def place(self) -> str:
        return authority(self.host, self.port)

    def __str__(self) -> str:
        usual = 443 if self.scheme == "https" else 80
        return f"{self.scheme}://{authority(self.host) if self.port == usual else self.place}{self.path}"


def bound_to(binding: Binding, gateway: Gateway) -> Binding:
    return replace(binding, url=str(gateway), hosts=[f"{gateway.host}:{gateway.port}"])


def unless_usual(name: str, gateway: Gateway) -> Gateway | None:
    """None if it is only the service's own host."""
    service = known_services().get(name)
    return None if service and service.covers(gateway.host, gateway.port) else gateway


def in_environment(name: str) -> tuple[str, Gateway] | None:
    """The variable of this process that names a gateway for that service, and the gateway."""
    service = known_services().get(name)
    for variable, template in service.url_from.items() if service else ():
        if value := os.environ.get(variable, "").strip():
            gateway = unless_usual(name, Gateway.at(template.replace("{}", value), f"${variable}"))
            return (variable, gateway) if gateway else None
    return None
