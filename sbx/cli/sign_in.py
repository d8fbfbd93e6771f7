"""Running an agent's own sign-in on the user's terminal."""

from sbx import api
from sbx.api.lifecycle import Ready
from sbx.cli import output
from sbx.cli.terminal import relay


def on_host(agent: str, args: list[str]) -> None:
    with api.logins.on_host(agent) as sandbox:
        relay.run(sandbox, api.logins.command(agent, args), relay.on_terminal())
    output.notice(f"{agent} is signed in, for all your sandboxes. They hold only a placeholder.")


def in_sandbox(sandbox: Ready, args: list[str]) -> None:
    agent = sandbox.agent
    assert agent
    output.notice(f"The token of {agent} will be stored inside the sandbox.")
    api.logins.begin_in_sandbox(sandbox.id, agent)
    relay.run(sandbox.id, api.logins.command(agent, args), relay.on_terminal())
    api.logins.finish_in_sandbox(sandbox.id, agent)
    output.notice(f'{agent} is signed in, in "{sandbox.name}" only.')
    if advice := api.logins.advice(agent):
        output.notice(advice)
