"""`profile`, `login` and `logout`: the agents that `sbx run` knows."""

from functools import partial
from typing import Annotated

import typer

from sbx import api
from sbx.cli import flags, output, run
from sbx.cli.flags import Json, Many, Name, add_group
from sbx.config.options import Options

app = typer.Typer()
group = add_group(app, "profile", "List, show and update agents.", "sbx profile ls")


@group.command("ls", epilog="Example: sbx profile ls")
def list_profiles(as_json: Json = False) -> None:
    """List the agents, with their versions and the secrets that they can use."""
    headings = ("NAME", "VERSION", "INSTALLED", "KEY", "FROM", "DESCRIPTION")
    output.listing(api.agents.list_all(), as_json, headings, _row)


def _row(agent: "api.agents.AgentInfo") -> tuple[object, ...]:
    installed, keys = "yes" if agent.installed else "no", ",".join(agent.keys) or None
    return agent.name, agent.version, installed, keys, agent.source, agent.description


@group.command(epilog="Example: sbx profile show claude")
def show(
    name: Annotated[
        str, typer.Argument(metavar="AGENT", help="The profile.", autocompletion=flags.agent_names)
    ],
    as_json: Json = False,
) -> None:
    """Print a profile's TOML. To make your own, copy it to the `agents` folder beside config.toml."""
    agent, (profile, text) = api.agents.info(name), api.agents.read_profile(name)
    if as_json:
        output.as_json(output.fields(agent) | {"profile": profile})
        return
    output.notice(f"# {agent.path}")
    if profile.install and profile.install.version != agent.version:
        output.notice(f"# `sbx profile update` chose version {agent.version}")
    output.result(text.rstrip("\n"))


@group.command(epilog="Example: sbx profile update claude")
def update(
    agents: Annotated[
        Many,
        typer.Argument(
            metavar="AGENT", help="By default, all that are installed.", autocompletion=flags.agent_names
        ),
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="This version, not the newest.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the version in the profile.")] = False,
) -> None:
    """Install, test and pin the newest version of agents. A sandbox gets it at its next `sbx run AGENT`."""
    for each in api.agents.update(agents or [], to=to, reset=reset):
        change = f"stays at {each.after}" if each.after == each.before else f"{each.before} -> {each.after}"
        output.result(f"{each.name} {change}")


Agent = Annotated[str, typer.Argument(metavar="AGENT", help="Such as claude or codex.")]


@app.command(cls=flags.WithTail, epilog="Example: sbx login codex")
def login(context: typer.Context, agent: Agent, name: Name = None) -> None:
    """Sign an agent in with your subscription.

    If the vendor allows it, the login is kept on the host for all sandboxes. Otherwise the agent signs in
    inside this project's sandbox. Arguments after -- go to the agent's sign-in.
    """
    if api.agents.is_login_shared(agent):
        run.sign_in_on_host(agent, context.meta["tail"])
        return
    options = run.ask_about_project(name, Options(agent=agent))
    sandbox = run.with_workspace(partial(api.lifecycle.ensure, name, sign_in=True), options)
    run.introduce(sandbox)
    run.sign_in_to_sandbox(sandbox, context.meta["tail"])


@app.command(epilog="Example: sbx logout codex")
def logout(agent: Agent) -> None:
    """Sign an agent out of all sandboxes."""
    api.agents.sign_out(agent)
    output.notice(f"{agent} is signed out.")
