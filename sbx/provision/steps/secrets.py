"""Secrets, as `run`, `create` and `fork` deal with them."""

import contextlib
from typing import Any

from sbx import events
from sbx.agents import profile, records
from sbx.audit.log import note
from sbx.egress.trust import authority_path
from sbx.provision import model_access
from sbx.provision.steps.base import Change, Step
from sbx.secrets import custom_headers, grants
from sbx.secrets.calls import offer_secrets
from sbx.state.files import write_atomic
from sbx.state.sandbox import SandboxRecord


def offer_environment(sandbox: SandboxRecord) -> None:
    """The supervisor may be older than the variable, so it gets the value over its socket."""
    values = {
        secret.name: value
        for secret, _, variable in grants.granted(sandbox)
        if not secret.is_stored and (value := grants.value_in_environment(secret, variable))
    }
    for name in records.prepared(sandbox):
        if grants.placeholder(sandbox, custom_headers.name_of(name)):
            agent = profile.load(name)
            if headers := model_access.own_headers(agent, model_access.host_settings(sandbox, agent))[1]:
                values[custom_headers.name_of(name)] = headers
    if values:
        offer_secrets(sandbox, values)


class SecretStep(Step):
    def revoke(self, change: Change) -> None:
        for name in change.dropped.secret:
            if grants.revoke(change.sandbox, name):
                note(change.sandbox, "secret", event="revoked", secret=name)

    def check(self, change: Change) -> None:
        for name in change.spec.secret:
            grants.grantable(name)

    def apply(self, change: Change) -> None:
        for name in change.spec.secret:
            grants.grant(change.sandbox, name)

    def started(self, change: Change) -> None:
        offer_environment(change.sandbox)
        for secret, _, _ in grants.granted(change.sandbox) if change.spec.env else ():
            for name in change.spec.env.keys() & secret.binding.variables:
                events.warn(f'--env {name} hides the placeholder of secret "{secret.name}" from the guest')

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        grants.pass_on(parent, child, with_grants=inherit_grants)
        # Its running programs have loaded the parent's CA. Sharing it opens nothing: the key stays on
        # the host, and a guest only ever talks to its own supervisor.
        with contextlib.suppress(FileNotFoundError):
            write_atomic(authority_path(child), authority_path(parent).read_bytes())

    def forked(self, child: SandboxRecord) -> None:
        offer_environment(child)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        for name in grants.revoke_all(sandbox):
            note(sandbox, "secret", event="revoked", secret=name)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"secrets": [each.secret.name for each in grants.granted(sandbox)]}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        names = [each.secret.name for each in grants.granted(sandbox)]
        return [f"secrets: {', '.join(names)} (it holds only placeholders)"] if names else []
