"""`sbx profile`: the agents that `sbx run` knows."""

from typing import Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Json
from sbx.errors import SbxError, UsageError

app = typer.Typer()
group = typer.Typer(
    help="List, show and update agents.", epilog="Example: sbx profile ls", no_args_is_help=True
)
app.add_typer(group, name="profile")


def _names(incomplete: str) -> list[str]:
    from sbx.agents import profile

    return [name for name in profile.sources() if name.startswith(incomplete)]


def _facts(name: str) -> dict[str, Any]:
    from sbx.agents import profile, records
    from sbx.cli.agent_install import layer_path

    agent, path = profile.load(name), profile.sources()[name]
    version = records.version_of(name, agent.install) if agent.install else None
    return {
        "name": name,
        "description": agent.description,
        "version": version,
        "installed": layer_path(name, agent.install, version).exists() if agent.install and version else True,
        "keys": list(agent.keys),
        "login": agent.login is not None,
        "source": "user" if path.parent == profile.own_folder() else "sbx",
        "path": str(path),
    }


def _readable() -> list[dict[str, Any]]:
    from sbx.agents import profile

    found = []
    for name in profile.sources():
        try:
            found.append(_facts(name))
        except SbxError as error:
            output.warn(f"{error.message}; {error.hint}")
    return found


@group.command("ls", epilog="Example: sbx profile ls")
def list_profiles(as_json: Json = False) -> None:
    """List the agents, with their versions and the secrets that they can use."""
    found = _readable()
    if as_json:
        output.as_json(found)
        return
    rows = [
        (
            each["name"],
            each["version"],
            "yes" if each["installed"] else "no",
            ",".join(each["keys"]) or None,
            each["source"],
            each["description"],
        )
        for each in found
    ]
    output.table(("NAME", "VERSION", "INSTALLED", "KEY", "FROM", "DESCRIPTION"), rows)


@group.command(epilog="Example: sbx profile show claude")
def show(
    name: Annotated[str, typer.Argument(metavar="AGENT", help="The profile.", autocompletion=_names)],
    as_json: Json = False,
) -> None:
    """Print a profile's TOML. A copy in the `agents` folder beside config.toml starts one of your own."""
    from sbx.agents import profile
    from sbx.config.reader import decode

    facts, agent, path = _facts(name), profile.load(name), profile.sources()[name]
    if as_json:
        output.as_json(facts | {"profile": agent})
        return
    output.notice(f"# {path}")
    if agent.install and agent.install.version != facts["version"]:
        output.notice(f"# `sbx profile update` chose version {facts['version']}")
    output.result(decode(path.read_bytes(), path).rstrip("\n"))


@group.command(epilog="Example: sbx profile update claude")
def update(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[AGENT]...", help="By default, all that are installed.", autocompletion=_names
        ),
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="This version, not the newest.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the version in the profile.")] = False,
) -> None:
    """Install the newest version of agents, and pin it. A sandbox gets it at its next `sbx run AGENT`."""
    from sbx.agents import profile, records
    from sbx.cli.agent_install import ensure_layer, latest_versions

    if to is not None and (reset or len(names or []) != 1):
        raise UsageError(
            "--to needs exactly one agent, and no --reset", "sbx profile update claude --to 2.1.0"
        )
    if to is not None and not profile.VERSION.fullmatch(to := to.strip().removeprefix("v")):
        raise UsageError(
            f"{to!r} is not an exact version", "write it like 1.2.3; leave out --to for the newest"
        )
    chosen = names or [each["name"] for each in _readable() if reset or each["installed"]]
    agents = {name: profile.load(name) for name in chosen}
    installs = {
        name: agent.install
        for name, agent in agents.items()
        if agent.install and (to or reset or agent.install.script is None)
    }
    for name in [name for name in names or [] if name not in installs]:
        if agents[name].install:
            raise SbxError(
                f"{name} is installed by a script, so it has no newest version", "pass --to VERSION"
            )
        raise SbxError(f"{name} installs nothing, so it has no version", "`sbx profile ls` lists the others")
    if not installs:
        output.notice("No agent is installed yet. Name one to install its newest version.")
        return
    if to or reset:
        versions = {name: to or install.version for name, install in installs.items()}
    else:
        output.notice(f"Looking up the newest version of {', '.join(installs)}...")
        versions = latest_versions(installs)
    for name, version in versions.items():
        before = records.version_of(name, installs[name])
        if not reset:
            # Installed first: a version that fails is never pinned.
            ensure_layer(name, agents[name], version)
        records.pin(name, installs[name], version)
        output.result(f"{name} stays at {version}" if version == before else f"{name} {before} -> {version}")
