"""Bindings, which say where a secret may be sent and what it looks like, and those of known services."""

import functools
import secrets
import string

from msgspec import field

from sbx.config.reader import Section, read_toml
from sbx.state import paths


class Binding(Section):
    # Each is a canonical name, maybe after "*." or "**.", then ":PORT".
    hosts: list[str] = []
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
    if pattern.startswith("**."):
        return destination.endswith(pattern[2:])
    if pattern.startswith("*."):
        return destination.partition(".")[2] == pattern[2:]
    return destination == pattern


@functools.cache
def known_services() -> dict[str, Binding]:
    files = sorted((paths.shipped("profiles") / "services").glob("*.toml"))
    return {path.stem: read_toml(path, Binding) for path in files}
