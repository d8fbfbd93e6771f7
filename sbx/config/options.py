"""The options for a sandbox. None and empty mean "not set".

A field of `Options` is a flag of `run`, `create`, `acp` and `try`, a key of sbx.toml and config.toml, and an
argument of `Client.create`.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, get_args

import msgspec

from sbx.base.values import Duration, Flag, Mode, Size


def flags_of(struct: type[msgspec.Struct]) -> dict[str, Any]:
    """The `Flag` of each field that has one, by the field's name."""
    found = {}
    for field in msgspec.structs.fields(struct):
        match get_args(field.type):
            case (kind, Flag() as flag):
                name = flag.name or "--" + field.encode_name.replace("_", "-")
                found[field.name] = msgspec.structs.replace(flag, name=name, kind=kind)
    return found


class Options(msgspec.Struct, kw_only=True):
    agent: Annotated[
        str | None,
        Flag("A profile, such as claude, codex or shell.", effect="runs the agent {}, with its model's key"),
    ] = None
    workspace: Annotated[Mode | None, Flag("How the project gets in. The default is sync.")] = None
    mount: Annotated[list[str], Flag("Share another folder.", "HOST[:GUEST][:ro]")] = []
    hide: Annotated[
        list[str], Flag("Keep matching files from the guest.", "GLOB", effect="hides files named {}")
    ] = []
    include: Annotated[
        list[str],
        Flag(
            "Sync matching files even if git ignores them.",
            "GLOB",
            effect="syncs {} both ways, even if git ignores it",
        ),
    ] = []
    git: Annotated[
        Literal["rw", "ro"] | None,
        Flag("With ro, the guest cannot change your .git.", effect="shares .git as {}"),
    ] = None
    allow: Annotated[
        list[str], Flag("Let the sandbox reach a host.", "RULE", effect="lets the sandbox reach {}")
    ] = []
    preset: Annotated[
        list[str], Flag("A set of rules from `sbx policy preset`. The default is packages.", "NAME")
    ] = []
    secret: Annotated[
        list[str], Flag("Grant a secret.", "NAME", effect="lets the sandbox use your secret {}")
    ] = []
    mcp: Annotated[
        list[str], Flag("Grant an MCP server.", "NAME", effect="grants the host-side MCP server {}")
    ] = []
    publish: Annotated[list[str], Flag("Publish a port of the guest.", "[HOSTPORT:]PORT", "-p")] = []
    cpus: Annotated[int | None, Flag("The number of CPUs.", "N", effect="gives the sandbox {} CPUs")] = None
    memory: Annotated[
        Size | None, Flag("The memory, like 4G.", "SIZE", effect="gives the sandbox {} of memory")
    ] = None
    disk: Annotated[
        Size | None, Flag("The disk, like 40G.", "SIZE", effect="gives the sandbox a disk of {}")
    ] = None
    image: Annotated[
        str | None, Flag("The image to start from.", "NAME", effect="starts from the image {}")
    ] = None
    devcontainer: Annotated[
        bool | None,
        Flag(
            "Run programs in the project's devcontainer.",
            name="--devcontainer/--no-devcontainer",
            effect="builds the project's devcontainer in the guest, and runs programs in that",
        ),
    ] = None
    from_: Annotated[
        str | None,
        Flag(
            "Run programs in this OCI image, Dockerfile or saved image.",
            "SOURCE",
            effect="runs programs in a container from {}, in the guest",
        ),
    ] = msgspec.field(default=None, name="from")
    # With false, no saved set-up is used or saved.
    cache: Annotated[
        bool | None, Flag("Drop the project's saved set-up, and save none.", name="--no-cache")
    ] = None
    # Variables for the guest. The values are literal: a file cannot take one from the host.
    env: Annotated[
        dict[str, str],
        Flag("Set a variable. K alone takes the host's value.", "K[=V]", "-e", "sets in the guest: {}"),
    ] = {}
    # The .env files that the guest gets, with placeholders for secrets. Paths start at the project.
    env_file: Annotated[
        list[str],
        Flag(
            "Give the guest a .env, with placeholders for its secrets.",
            "FILE",
            effect="gives the guest {}, with placeholders for what looks secret",
        ),
    ] = []
    auth: Annotated[
        Literal["key", "login"] | None,
        Flag(
            "With login, the agent signs in by itself and gets no key.", effect="has the agent sign in by {}"
        ),
    ] = None
    max_lifetime: Annotated[
        Duration | None,
        Flag("Stop the sandbox this long after each start.", "TIME", effect="stops the sandbox after {}"),
    ] = None


OPTION_FLAGS: dict[str, Flag] = flags_of(Options)


class OptionArguments(TypedDict, total=False):
    """For type checkers, which cannot derive it from `Options`. A test keeps the two in step."""

    agent: str
    mount: Sequence[str]
    hide: Sequence[str]
    include: Sequence[str]
    git: Literal["rw", "ro"]
    allow: Sequence[str]
    preset: Sequence[str]
    secret: Sequence[str]
    mcp: Sequence[str]
    publish: Sequence[str]
    cpus: int
    memory: str
    disk: str
    image: str
    devcontainer: bool
    from_: str
    cache: bool
    env: Mapping[str, str]
    env_file: Sequence[str]
    auth: Literal["key", "login"]
    max_lifetime: str
