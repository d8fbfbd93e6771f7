"""The credentials of one request: refusing the guest's own, and swapping placeholders for values."""

from sbx.egress.checker import DeniedError
from sbx.egress.credentials import Credentials, OwnTokenError
from sbx.egress.destination import Destination
from sbx.errors import SbxError
from sbx.http.messages import HttpRequest
from sbx.policy.decision import Decision
from sbx.policy.names import HOST_LOOPBACK, authority


class Injection:
    """Each step raises DeniedError for a request that must not be sent."""

    def __init__(self, destination: Destination, request: HttpRequest) -> None:
        self._gate = destination.gate
        self._destination = destination
        self._request = request
        # Whether the response must be scrubbed.
        self.scrubbed = False
        # By secret, the value that it may have been sent with.
        self.values: dict[str, str] = {}
        # The AWS credentials to sign it with.
        self.signing_key: str | None = None

    def secrets_used(self, decision: Decision) -> list[str]:
        to = self._destination
        if (credentials := self._gate.credentials(to.host, to.port, decision.logins)) is None:
            return []
        try:
            used = credentials.used_by(self._request.headers, self._request.target, decision.own_tokens)
        except OwnTokenError as error:
            raise DeniedError(decision.refused(*_explain(credentials, decision, str(error)))) from None
        for secret, _, _ in credentials.grants:
            if secret.login and secret.name in used and secret.login.agent not in decision.logins:
                reason = f"the login of {secret.login.agent} is not sent with {decision.request}"
                raise DeniedError(decision.refused(reason, "it goes only where the agent's profile says"))
        if used and (not to.tls or to.port == 80) and to.host != HOST_LOOPBACK:
            reason = f'secret "{used[0]}" is sent to {to.host} only over TLS, and never to port 80'
            raise DeniedError(decision.refused(reason, "use https://"))
        return used

    async def swap(self, decision: Decision) -> None:
        vault, to = self._gate.vault, self._destination
        credentials = self._gate.credentials(to.host, to.port, decision.logins)
        if credentials is None:
            if not vault.may_know_value(to.host, to.port):
                return
            credentials = Credentials(())
        # Every value is fetched, used or not, since the scrubber must know them all.
        values = self.values
        for grant in credentials.grants:
            name = grant.secret.name
            try:
                values[name] = vault.cached(name) or await vault.value(grant)
            except SbxError as error:
                raise DeniedError(decision.refused(error.message, error.hint)) from None
        self._request.headers = credentials.swapped(self._request.headers, values)
        self.scrubbed = True
        if signer := credentials.signer(self._request.headers):
            self.signing_key = values[signer]


def _explain(credentials: Credentials, decision: Decision, where: str) -> tuple[str, str]:
    place = authority(decision.request.host, decision.request.port)
    keys = [each for each in credentials.strict if each.binding.variables]
    if credentials.logins and (decision.logins or not keys):
        agent = credentials.logins[-1].agent
        reason = f"{place} takes only the login of {agent}, and {where} holds something else"
        return reason, f"to sign in again, run `sbx login {agent}` on the host"
    secret = credentials.strict[0] if not keys else keys[0]
    reason = f'{place} takes only the secret "{secret.name}", and {where} holds something else'
    if not keys:
        return reason, f"sbx secret revoke {secret.name}"
    switch = f"sbx secret set {secret.name} --own-tokens --keep-value"
    return reason, f"use ${secret.binding.variables[0]}, or `{switch}`"
