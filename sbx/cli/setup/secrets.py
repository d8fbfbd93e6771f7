"""Secrets, as `run`, `create` and `fork` deal with them."""

import contextlib
import os
from typing import Any

from sbx.cli import output
from sbx.cli.setup.step import Plan, Step
from sbx.control import client, messages
from sbx.egress.trust import authority_path
from sbx.secrets import grants
from sbx.secrets.store import Secret
from sbx.state.files import write_atomic
from sbx.state.sandbox import Sandbox


def point_out_closed_hosts(sandbox: Sandbox, secrets: list[Secret]) -> None:
    """A grant opens no host, which would otherwise come as a surprise."""
    from sbx.policy import store as rules
    from sbx.policy.decision import Request
    from sbx.policy.names import Host

    policy = rules.load(sandbox)
    for secret in secrets:
        places = [each.rpartition(":") for each in secret.binding.hosts if "*" not in each]
        verdicts = [
            policy.decide(Request(Host(host), int(port), has_secret=True)) for host, _, port in places
        ]
        if verdicts and all(each.effect == "deny" for each in verdicts):
            output.notice(f"no rule allows {verdicts[0].request} yet: {verdicts[0].hint}")


def _offer_environment(sandbox: Sandbox) -> None:
    """The supervisor may be older than the variable, so it gets the value over its socket."""
    values = {
        secret.name: value
        for secret, _, variable in grants.granted(sandbox)
        if variable and not secret.is_stored and (value := os.environ.get(variable, "").strip())
    }
    if values:
        client.send(sandbox, messages.OfferSecrets(values), timeout=60)


class SecretStep(Step):
    def check(self, plan: Plan) -> None:
        for name in plan.options.secret:
            grants.grantable(name)

    def apply(self, plan: Plan) -> None:
        for name in plan.options.secret:
            grants.grant(plan.sandbox, name)

    def started(self, plan: Plan) -> None:
        _offer_environment(plan.sandbox)
        for secret, _, _ in grants.granted(plan.sandbox) if plan.options.env else ():
            for name in plan.options.env.keys() & secret.binding.variables:
                output.warn(f'--env {name} hides the placeholder of secret "{secret.name}" from the guest')

    def fork(self, parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
        grants.pass_on(parent, child, with_grants=inherit_grants)
        # Its running programs have loaded the parent's CA. Sharing it opens nothing: the key stays on
        # the host, and a guest only ever talks to its own supervisor.
        with contextlib.suppress(FileNotFoundError):
            write_atomic(authority_path(child), authority_path(parent).read_bytes())

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        return {"secrets": [each.secret.name for each in grants.granted(sandbox)]}

    def greeting(self, sandbox: Sandbox) -> list[str]:
        names = [each.secret.name for each in grants.granted(sandbox)]
        return [f"secrets: {', '.join(names)} (it holds only placeholders)"] if names else []
