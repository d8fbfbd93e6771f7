"""The [network] table of the user's settings."""

from sbx.config.reader import Section


class NetworkSettings(Section):
    ca_files: list[str] = []
    upstream_proxy: str | None = None
    hosts: dict[str, str] = {}
