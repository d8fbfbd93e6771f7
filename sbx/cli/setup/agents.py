"""Preparing a sandbox for an agent, and starting it."""

from sbx.agents import profile
from sbx.cli.setup.step import Step
from sbx.state.sandbox import Sandbox


def profile_names() -> list[str]:
    return list(profile.sources())


def launch(
    sandbox: Sandbox, agent: str, args: list[str], interactive: bool
) -> tuple[list[str], dict[str, str]]:
    """The command line and the extra variables for `sbx run AGENT -- ARGS`."""
    found = profile.load(agent)
    return [*found.command, *args], found.env


class AgentStep(Step):
    pass
