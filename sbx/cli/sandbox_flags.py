"""The flags that say what a sandbox is to be, which `run` and `create` share."""

import functools
import inspect
import os
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

import typer

from sbx import api
from sbx.cli import flags, names
from sbx.cli.flags import Many, Result

Agent = Annotated[
    str | None,
    typer.Argument(
        metavar="AGENT", help="A profile, such as claude, codex or shell.", autocompletion=names.agents
    ),
]
WorkspaceMode = Annotated[
    Literal["sync", "mount", "clone", "none"] | None,
    typer.Option("--workspace", help="How the project gets in. The default is sync."),
]
Clone = Annotated[bool, typer.Option("--clone", help="Short for --workspace clone.")]
Mounts = Annotated[Many, typer.Option("--mount", metavar="HOST[:GUEST][:ro]", help="Share another folder.")]
Hide = Annotated[Many, typer.Option("--hide", metavar="GLOB", help="Keep matching files from the guest.")]
Include = Annotated[
    Many, typer.Option("--include", metavar="GLOB", help="Sync matching files even if git ignores them.")
]
GitMode = Annotated[
    Literal["rw", "ro"] | None, typer.Option("--git", help="With ro, the guest cannot change your .git.")
]
Allow = Annotated[Many, typer.Option("--allow", metavar="RULE", help="Let the sandbox reach a host.")]
Presets = Annotated[
    Many,
    typer.Option(
        "--preset",
        metavar="NAME",
        help="locked, packages (the default) or open.",
        autocompletion=names.presets,
    ),
]
Secrets = Annotated[
    Many, typer.Option("--secret", metavar="NAME", help="Grant a secret.", autocompletion=names.secrets)
]
Servers = Annotated[
    Many, typer.Option("--mcp", metavar="NAME", help="Grant an MCP server.", autocompletion=names.servers)
]
Publish = Annotated[
    Many, typer.Option("--publish", "-p", metavar="[HOSTPORT:]PORT", help="Publish a port of the guest.")
]
Image = Annotated[
    str | None,
    typer.Option("--image", metavar="NAME", help="The image to start from.", autocompletion=names.images),
]
Devcontainer = Annotated[
    bool | None,
    typer.Option("--devcontainer/--no-devcontainer", help="Run programs in the project's devcontainer."),
]
From = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="SOURCE", help="Run programs in this OCI image, Dockerfile or saved image."
    ),
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Drop the project's saved set-up, and save none.")]
EnvFiles = Annotated[
    Many,
    typer.Option(
        "--env-file", metavar="FILE", help="Give the guest a .env, with placeholders for its secrets."
    ),
]
AuthMode = Annotated[
    Literal["key", "login"] | None,
    typer.Option("--auth", help="With login, the agent signs in by itself and gets no key."),
]
MaxLifetime = Annotated[
    str | None,
    typer.Option("--max-lifetime", metavar="TIME", help="Stop the sandbox this long after each start."),
]


def container_source(source: str | None, devcontainer: bool | None) -> str | None:
    if source and devcontainer:
        raise api.UsageError("--from contradicts --devcontainer", "keep one of the two")
    return os.path.abspath(source) if source and os.path.isfile(source) else source


def _options(
    agent: Agent = None,
    workspace: WorkspaceMode = None,
    clone: Clone = False,
    mount: Mounts = None,
    hide: Hide = None,
    include: Include = None,
    git: GitMode = None,
    allow: Allow = None,
    preset: Presets = None,
    secret: Secrets = None,
    mcp: Servers = None,
    publish: Publish = None,
    cpus: flags.Cpus = None,
    memory: flags.Memory = None,
    disk: flags.Disk = None,
    image: Image = None,
    devcontainer: Devcontainer = None,
    source: From = None,
    no_cache: NoCache = False,
    env: flags.Env = None,
    env_file: EnvFiles = None,
    auth: AuthMode = None,
    max_lifetime: MaxLifetime = None,
) -> "api.lifecycle.Options":
    if clone and workspace not in (None, "clone"):
        raise api.UsageError("--clone contradicts --workspace", "keep one of the two")
    if cpus is not None and cpus < 1:
        raise api.UsageError("a sandbox needs at least one CPU", "pass --cpus 1 or more")
    return api.lifecycle.Options(
        agent=agent,
        workspace="clone" if clone else workspace,
        mount=list(mount or ()),
        hide=list(hide or ()),
        include=list(include or ()),
        git=git,
        allow=list(allow or ()),
        preset=list(preset or ()),
        secret=list(secret or ()),
        mcp=list(mcp or ()),
        publish=list(publish or ()),
        cpus=cpus,
        memory=flags.size(memory),
        disk=flags.size(disk),
        image=image,
        devcontainer=devcontainer,
        from_=container_source(source, devcontainer),
        cache=False if no_cache else None,
        env=flags.variables(env),
        env_file=[os.path.abspath(each) for each in env_file or ()],
        auth=auth,
        max_lifetime=flags.duration(max_lifetime),
    )


def with_options(command: Callable[..., Result], but: Collection[str] = ()) -> Callable[..., Result]:
    """Gives a command these flags in place of its parameter `options`, which receives what they say."""
    shared = {name: each for name, each in inspect.signature(_options).parameters.items() if name not in but}
    parameters = [
        parameter
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "options" else [own])
    ]

    @functools.wraps(command)
    def parsed(**given: Any) -> Result:
        options = _options(**{name: given.pop(name) for name in shared})
        return command(options=options, **given)

    return flags.with_signature(parsed, parameters)
