"""The calls to a supervisor about its agents."""

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("agent.prepare")
def prepare_agent(sandbox: SandboxRecord, name: str, personal: str | None, briefing: str) -> list[str]:
    """Update an agent's files in the guest. Returns which personal files were skipped, and why.

    `personal` is the host's folder with the user's own settings. `briefing` goes into its instructions.
    """


@on_supervisor("agent.logins")
def list_logins(sandbox: SandboxRecord) -> list[str]:
    """The agents that have a login stored in the guest."""


@on_supervisor("sign-in.begin")
def begin_sign_in(sandbox: SandboxRecord, name: str, for_host: bool = False) -> None:
    """Let one sign-in of an agent through. With `for_host`, the guest gets only placeholders."""


@on_supervisor("sign-in.finish")
def finish_sign_in(sandbox: SandboxRecord, name: str) -> bytes | None:
    """None if nobody signed in. For the host's own sign-in, the secret and its tokens, as JSON."""
