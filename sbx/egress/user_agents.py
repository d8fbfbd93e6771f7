"""Recognises package clients by what they call themselves, so that a denial can offer read-only access."""

import re

_CLIENTS = re.compile(
    rb"(?:cargo|npm|yarn|pnpm|bun|pip|uv|poetry|twine|apache-maven|gradle|ruby, rubygems|rubygems|bundler"
    rb"|nuget|composer|libfetch|apk-tools|debian apt-\w+|go-http-client|conda|mamba|micromamba|rustup"
    rb"|playwright|docker|containerd|buildkit|git-lfs)[/ ]|.{0,100}\bhf_hub/",
    re.IGNORECASE,
)


def is_package_client(user_agent: bytes) -> bool:
    return _CLIENTS.match(user_agent) is not None
