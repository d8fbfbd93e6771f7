"""Bindings, which say where a secret may be sent and what it looks like, and those of known services."""

import copy
import functools
import re
import secrets
import string

from msgspec import field

from sbx.config.reader import Section, read_toml
from sbx.state import paths


class Binding(Section):
    # Each is a canonical name, maybe after "*.", "**." or "*-", then ":PORT". A service's may hold {region}.
    hosts: list[str] = []
    # The base URL of the gateway that takes the key in the service's place. `hosts` then holds its host.
    url: str | None = None
    # Whether the value is a set of AWS credentials. They are never sent: the proxy signs with them.
    signs: bool = False
    # Further variables for the guest. They are not secret.
    env: dict[str, str] = {}
    # The package client whose registry is the host, for a service that names none.
    registry: str | None = None
    # What holds the placeholder in the guest.
    variables: list[str] = []
    # Further variables of the host that may hold the value.
    also_from: list[str] = []
    # Lower case. The placeholder is swapped in these and nowhere else.
    headers: list[str] = field(default_factory=lambda: ["authorization"])
    # Query parameters by which the service also takes a token.
    parameters: list[str] = field(default_factory=lambda: ["access_token"])
    # The user name that git sends with the token.
    git_user: str | None = None
    # Whether the guest may use credentials of its own at these hosts.
    own_tokens: bool = False
    prefix: str = "sbx_"
    length: int = 40
    alphabet: str = string.ascii_letters + string.digits

    def covers(self, host: str, port: int) -> bool:
        """`host` must be canonical."""
        return any(_covers(pattern, f"{host}:{port}") for pattern in self.hosts)

    def new_placeholder(self) -> str:
        """Random, so it says nothing about the value, and shaped to pass a client's own checks."""
        count = self.length - len(self.prefix)
        return self.prefix + "".join(secrets.choice(self.alphabet) for _ in range(count))


def _covers(pattern: str, destination: str) -> bool:
    if "{region}" in pattern:  # not any label: "s3" there would name a stranger's bucket
        return bool(
            re.fullmatch(
                r"[a-z]{2,4}(-[a-z]+)+-\d".join(map(re.escape, pattern.split("{region}"))), destination
            )
        )
    if pattern.startswith("**."):
        return destination.endswith(pattern[2:])
    if pattern.startswith("*"):
        return destination.endswith(pattern[1:]) and destination.count(".") == pattern.count(".")
    return destination == pattern


class Service(Binding):
    # The host's variables that name a gateway, each with the URL that it stands for. {} is its value.
    url_from: dict[str, str] = {}
    # The flags that `sbx secret set` needs for it.
    flags: str = ""
    # Whether a new secret of this name that is given --host is the user's own, and not this service's.
    yields_name: bool = False

    def binding(self) -> Binding:
        return Binding(**{key: copy.copy(getattr(self, key)) for key in Binding.__struct_fields__})


@functools.cache
def known_services() -> dict[str, Service]:
    files = sorted((paths.shipped("profiles") / "services").glob("*.toml"))
    return {path.stem: read_toml(path, Service) for path in files}
