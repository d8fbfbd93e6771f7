"""The options for a sandbox, from flags or a settings file. None and empty mean "not set"."""

from typing import Literal

import msgspec

from sbx.config.units import Duration, Size
from sbx.state.sandbox import Mode


class Options(msgspec.Struct, kw_only=True):
    agent: str | None = None
    workspace: Mode | None = None
    mount: list[str] = []
    hide: list[str] = []
    # Globs of git-ignored paths that are synced all the same.
    include: list[str] = []
    git: Literal["rw", "ro"] | None = None
    allow: list[str] = []
    preset: list[str] = []
    secret: list[str] = []
    mcp: list[str] = []
    publish: list[str] = []
    cpus: int | None = None
    memory: Size | None = None
    disk: Size | None = None
    image: str | None = None
    # Whether programs run in the container that the project's devcontainer.json describes.
    devcontainer: bool | None = None
    # Or else in one from this image, Dockerfile or archive.
    from_: str | None = msgspec.field(default=None, name="from")
    # If False, a new sandbox drops the project's saved set-ups, and saves none.
    cache: bool | None = None
    env: dict[str, str] = {}
    # Paths from the top of the project.
    env_file: list[str] = []
    auth: Literal["key", "login"] | None = None
    max_lifetime: Duration | None = None
