"""The flags of the commands that make, run and size sandboxes."""

import os
import re
from typing import Annotated, Literal

import typer

from sbx.cli import names
from sbx.errors import UsageError

Many = list[str] | None

WorkspaceMode = Annotated[
    Literal["mount", "clone", "none"] | None,
    typer.Option("--workspace", help="How the project gets in. The default is mount."),
]
Clone = Annotated[bool, typer.Option("--clone", help="Short for --workspace clone.")]
Mounts = Annotated[Many, typer.Option("--mount", metavar="HOST[:GUEST][:ro]", help="Share another folder.")]
Hide = Annotated[Many, typer.Option("--hide", metavar="GLOB", help="Keep matching files from the guest.")]
GitMode = Annotated[
    Literal["rw", "ro"] | None, typer.Option("--git", help="With ro, the guest cannot write to .git.")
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
Cpus = Annotated[int | None, typer.Option("--cpus", metavar="N", help="The number of CPUs.")]
Memory = Annotated[str | None, typer.Option("--memory", metavar="SIZE", help="The memory, like 4G.")]
Disk = Annotated[str | None, typer.Option("--disk", metavar="SIZE", help="The disk, like 40G.")]
Image = Annotated[
    str | None,
    typer.Option("--image", metavar="NAME", help="The image to start from.", autocompletion=names.images),
]
Env = Annotated[
    Many, typer.Option("--env", "-e", metavar="K[=V]", help="Set a variable. K alone takes the host's value.")
]
AuthMode = Annotated[
    Literal["key", "login"] | None,
    typer.Option("--auth", help="With login, the agent signs in by itself and gets no key."),
]
MaxLifetime = Annotated[
    str | None,
    typer.Option("--max-lifetime", metavar="TIME", help="Stop the sandbox this long after each start."),
]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", metavar="TIME", help="End the command after this long, with status 124."),
]
# For commands that scripts may expect to ask, though they lose nothing and so never do.
NeedlessYes = Annotated[bool, typer.Option("--yes", "-y", hidden=True, help="Nothing is asked in any case.")]


def variables(entries: Many) -> dict[str, str]:
    found = {}
    for entry in entries or ():
        name, given, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"{name!r} is not a variable name", "write -e NAME=VALUE, or -e NAME")
        if not given and name not in os.environ:
            raise UsageError(f"{name} is not set here", f"set it, or write -e {name}=VALUE")
        found[name] = value if given else os.environ[name]
        try:
            found[name].encode()
        except UnicodeEncodeError:
            raise UsageError(f"the value of {name} is not UTF-8", "pass it in a file or on stdin") from None
    return found


def time_limit(text: str | None) -> float | None:
    """Zero means none, as for timeout(1)."""
    from sbx.config.units import parse_duration

    return (float(parse_duration(text)) or None) if text is not None else None
