"""The calls to a supervisor about secrets."""

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("secrets.offer", timeout=60)
def offer_secrets(sandbox: SandboxRecord, values: dict[str, str]) -> None:
    """Pass on the values of secrets that come from the client's environment."""
