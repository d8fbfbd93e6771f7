"""The [network] table of the user's settings."""

from typing import Annotated

from msgspec import Meta

from sbx.config.reader import Section

Count = Annotated[int, Meta(ge=1)]


class NetworkSettings(Section):
    # Relative paths start at the folder of config.toml.
    ca_files: list[str] = []
    # Unset: the proxy variables of the environment. Empty: none.
    upstream_proxy: str | None = None
    no_proxy: list[str] = []
    hosts: dict[str, str] = {}
    max_open_requests: Count = 768
    # Ten seconds' worth may come at once.
    max_requests_per_second: Count = 2000
