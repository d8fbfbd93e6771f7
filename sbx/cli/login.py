"""`login` and `logout`."""

from typing import Annotated

import typer

from sbx import api
from sbx.api.lifecycle import Options
from sbx.cli import naming, output, run, sign_in
from sbx.cli.flags import Name

app = typer.Typer()

Agent = Annotated[str, typer.Argument(metavar="AGENT", help="Such as claude or codex.")]


@app.command(cls=naming.WithTail, epilog="Example: sbx login codex")
def login(context: typer.Context, agent: Agent, name: Name = None) -> None:
    """Sign an agent in with your subscription.

    If the vendor allows it, the login is kept on the host for all sandboxes. Otherwise the agent signs in
    inside this project's sandbox. Arguments after -- go to the agent's sign-in.
    """
    if api.logins.is_shared(agent):
        return sign_in.on_host(agent, context.meta["tail"])
    return sign_in.in_sandbox(run.for_sign_in(name, Options(agent=agent)), context.meta["tail"])


@app.command(epilog="Example: sbx logout codex")
def logout(agent: Agent) -> None:
    """Sign an agent out of all sandboxes."""
    api.logins.sign_out(agent)
    output.notice(f"{agent} is signed out.")
