"""What happens to an HTTP request before it is sent: its checks, its approval, and the swap of secrets."""

import asyncio
import functools
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from sbx.audit.actions import Ledger
from sbx.base.errors import SbxError
from sbx.base.values import show_size
from sbx.http.messages import HttpRequest, MalformedError, ResponseWriter, header, without
from sbx.http.names import HOST_LOOPBACK, BadNameError, Host, authority, split_authority
from sbx.policy.decision import Decision, Programs
from sbx.proxy import gate
from sbx.proxy.bodies import SpooledBody, parse, read_whole, refusing_unreadable
from sbx.proxy.credentials import Credentials, OwnTokenError
from sbx.proxy.dial import ConnectionPool
from sbx.proxy.gate import Gate, Transfer
from sbx.proxy.git import Download, Push, download_of
from sbx.proxy.models import ModelCheck, is_model_request
from sbx.proxy.refusals import DeniedError

MAX_READ_AHEAD = 32 << 20


@dataclass
class Destination:
    """The host and port of one guest connection, with its upstream connections."""

    gate: Gate
    host: Host
    port: int
    tls: bool
    pool: ConnectionPool
    programs: Programs = ()
    # Set when the connection itself is denied. Every request on it gets this denial.
    refusal: Decision | None = None
    # For a held request that the user has approved: its id, and what to call just before it is sent.
    approved: str | None = None
    on_send: Callable[[], None] = lambda: None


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


@functools.lru_cache(maxsize=256)
def _authority_matches(original: bytes, host: Host, port: int) -> bool:
    try:
        return split_authority(original.decode("ascii"), port) == (host, port)
    except (BadNameError, UnicodeDecodeError):
        return False


class ScreenedTransfer(Transfer):
    """Each step raises DeniedError for a request that must not be sent."""

    def __init__(self, destination: Destination, request: HttpRequest, reply: ResponseWriter) -> None:
        super().__init__(destination.gate)
        self._destination = destination
        self._request = request
        self._reply = reply
        self._reserved = 0
        self._spooled: SpooledBody | None = None
        # The body to send. It includes whatever a check has read of the request's.
        self.body = request.body
        self.push: Push | None = None
        self.model: ModelCheck | None = None
        # Whether the response must be scrubbed.
        self.scrubbed = False
        # By secret, the value that it may have been sent with.
        self.values: dict[str, str] = {}
        self.is_signed = False

    def close(self) -> None:
        if self._spooled:
            self._spooled.close()
        if self.model:
            self.model.close()
        self.gate.budget.read_ahead -= self._reserved
        super().close()

    async def admit(self, decision: Decision) -> Decision:
        self._validate(decision)
        self.gate.check_load(decision)
        if decision.needs_refs:
            decision = await self._check_push(decision)
        elif decision.needs_operations:
            decision = await self._check_graphql(decision)
        if decision.effect != "deny":
            decision = await self._check_body(decision)
        self._check_overrides(decision)
        if approved := self._destination.approved:
            if decision.effect != "deny":
                decision = replace(decision, effect="allow", reason="", hint="", approval=approved)
        elif self.gate.ledger and decision.effect != "deny":
            await self._hold_if_write(self.gate.ledger, decision)
        if decision.effect == "ask":
            self._secrets_used(decision)  # do not ask about what would then be refused
            spooled = await self._spool(decision, "approval", "allow it with a rule that does not ask")
            decision = await self.approve(decision, spooled.digest if spooled.size else "")
            self._check_fetches(decision)  # the rules may have changed during the wait
        if not decision.allowed:
            raise DeniedError(decision)
        self.decision = decision
        return decision

    async def _check_body(self, decision: Decision) -> Decision:
        if self._is_for_model(decision):
            self._secrets_used(decision)  # do not read what would then be refused
            self.model = ModelCheck(self.gate)
            self.body = await self.model.read(decision, self._request, self.body, self._reply)
        elif (download := download_of(decision.request)) and self._may_only_download(decision):
            await self._check_download(decision, download)
        else:
            return decision
        # The guest decides how long its body takes, and the rules may have changed meanwhile.
        decision = self.gate.policy.decide(decision.request)
        self._check_fetches(decision)
        return decision

    def _is_for_model(self, decision: Decision) -> bool:
        """A header that overrides the path can make any request a call of the model."""
        request = decision.request
        others = [value for name, value in self._request.headers if name in gate.PATH_OVERRIDES]
        return is_model_request(self.gate, decision) or any(
            is_model_request(self.gate, replace(decision, request=replace(request, target=target)))
            for target in (each.decode("latin-1") for each in others)
        )

    def _check_fetches(self, decision: Decision) -> None:
        if self.model and decision.effect != "deny" and (places := self.model.check(decision)):
            self.details["fetches"] = places

    def _may_only_download(self, decision: Decision) -> bool:
        """False where a rule allows any request to the host. What an attempt sends unheld must only read."""
        request, policy = decision.request, self.gate.policy.current
        if self.gate.ledger and gate.effect_of(request, self._request, policy) == "read":
            return True
        rules = policy.rules_at(request.host, request.port)
        return not any(rule.opens for rule in rules.for_programs(request.programs).unconditional)

    async def _check_download(self, decision: Decision, download: Download) -> None:
        request, reserve = self._request, functools.partial(self._reserve, decision)
        place = shlex.quote(authority(decision.request.host, decision.request.port))
        allow = self.gate.policy.current.command(f"policy allow {place}")
        with refusing_unreadable(decision, f"fetch less at a time, or allow any request there: {allow}"):
            content = await read_whole(self.body, decision, self._reply, download.limit, reserve)
            plain = await parse(lambda: download.read(content, header(request.headers, b"content-encoding")))
        reserve(len(plain) - len(content))
        request.headers = without(request.headers, b"content-encoding")
        self.body = request.declare(plain)

    async def _hold_if_write(self, ledger: Ledger, decision: Decision) -> None:
        request = decision.request
        if request.method == "POST" and gate.is_graphql(request) and request.operations is None:
            request = (await self._check_graphql(decision)).request
        if gate.effect_of(request, self._request, self.gate.policy.current) == "read":
            if request.upgrade or request.method == "POST":  # as every call of a model is
                self.meter = gate.TokenMeter()
            return
        if request.upgrade:
            reason = f"{request} could write, and this is an attempt"
            raise DeniedError(decision.refused(reason, "do without it"))
        spooled = await self._spool(decision, "a proposal", "send a body that ends")
        action = gate.action_of(request, self._request, spooled.digest, spooled.size, spooled.start())
        digest = await asyncio.to_thread(ledger.propose, action, spooled.rewound())
        reason = f"{request} was not sent, since this is one of several attempts"
        hint = f"go on without it. It is kept as action {digest[:12]}, which the user can send later"
        raise DeniedError(replace(decision.refused(reason, hint), approval=digest[:12]))

    async def _spool(self, decision: Decision, purpose: str, hint: str) -> SpooledBody:
        if self._spooled is None:
            await self._reply.send_continue()
            self._spooled = SpooledBody(self.gate.folder, self.gate.budget)
            await self._spooled.fill(self.body, decision, purpose, hint)
            self.body = self._spooled.replay()
        return self._spooled

    def _validate(self, decision: Decision) -> None:
        to, request = self._destination, self._request
        if to.refusal:
            raise DeniedError(to.refusal)
        request.authority = request.authority or authority(to.host, to.port).encode()
        if len(request.authority) > 300 or not _authority_matches(request.authority, to.host, to.port):
            named = request.authority[:300].decode("latin-1")
            reason = f"a connection to {authority(to.host, to.port)} carried a request for {named}"
            raise DeniedError(decision.refused(reason, "connect to each host by its own name"))
        if request.method == b"TRACE" or b"#" in request.target:
            reason = f"{decision.request} is refused: neither TRACE nor a '#' in a target is passed on"
            raise DeniedError(decision.refused(reason, "leave it out"), 400)

    def _check_overrides(self, decision: Decision) -> None:
        for name, value in self._request.headers:
            if name in gate.METHOD_OVERRIDES:
                other = replace(decision.request, method=value[:32].decode("latin-1").upper() or "?")
            elif name in gate.PATH_OVERRIDES:
                other = replace(decision.request, target=value.decode("latin-1"))
            else:
                continue
            if decision.effect != "deny" and not self.gate.policy.decide(other).allowed:
                reason = f"the header {name.decode()} turns {decision.request} into {other}"
                raise DeniedError(decision.refused(reason, "send that request itself"))

    async def _check_push(self, decision: Decision) -> Decision:
        if header(self._request.headers, b"content-encoding"):
            raise MalformedError("the refs of a compressed git push cannot be read")
        await self._reply.send_continue()
        push = Push()
        while not push.feed(data := await self.body.read()):
            if not data:
                raise MalformedError("it is not a git push: its list of refs does not end")
        self.push, self.body = push, self.body.put_back(bytes(push.seen))
        return self.gate.policy.decide(replace(decision.request, refs=tuple(push.updates)))

    async def _check_graphql(self, decision: Decision) -> Decision:
        from sbx.proxy import graphql  # slow to import, and most sandboxes never need it

        request, content = decision.request, bytearray()
        await self._reply.send_continue()
        while len(content) <= graphql.MAX_BODY and (data := await self.body.read()):
            content += data
            self._reserve(decision, len(data))
        self.body = self.body.put_back(bytes(content))
        try:
            if len(content) > graphql.MAX_BODY or header(self._request.headers, b"content-encoding"):
                raise MalformedError(f"it is compressed, or larger than {show_size(graphql.MAX_BODY)}")
            found = await asyncio.to_thread(graphql.operations_in, bytes(content), request.content_type)
            request = replace(request, operations=found)
        except MalformedError as error:
            request = replace(request, operations=(), unreadable=str(error))
        return self.gate.policy.decide(request)

    def _reserve(self, decision: Decision, size: int) -> None:
        self._reserved += size
        self.gate.budget.read_ahead += size
        if self.gate.budget.read_ahead > MAX_READ_AHEAD:
            reason = f"over {show_size(MAX_READ_AHEAD)} of request bodies are being read at once"
            raise DeniedError(decision.refused(reason, "send fewer at a time"), 429)

    def _secrets_used(self, decision: Decision) -> list[str]:
        """Refuses the guest's own credentials, and a secret that may not go there."""
        to = self._destination
        if (credentials := self.gate.credentials(to.host, to.port, decision.logins)) is None:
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

    async def inject(self, decision: Decision) -> None:
        """Swap the placeholders for values."""
        self.secrets = self._secrets_used(decision)
        vault, to = self.gate.vault, self._destination
        credentials = self.gate.credentials(to.host, to.port, decision.logins)
        if credentials is None:
            if not vault.may_know_value(to.host, to.port):
                return
            credentials = Credentials(())
        # Every value is fetched, used or not, since the scrubber must know them all.
        for grant in credentials.grants:
            name = grant.secret.name
            try:
                self.values[name] = vault.cached(name) or await vault.value(grant)
            except SbxError as error:
                raise DeniedError(decision.refused(error.message, error.hint)) from None
        self._request.headers = credentials.swapped(self._request.headers, self.values)
        self.scrubbed = True
        if signer := credentials.signer(self._request.headers):
            self.is_signed = True
            await self._sign(decision, self.values[signer])

    async def _sign(self, decision: Decision, credentials: str) -> None:
        from sbx.proxy import sigv4  # slow to import, and most sandboxes never need it

        try:
            signer, digest = sigv4.Signer(self._request, credentials), ""
            if signer.needs_body:
                spooled = await self._spool(decision, "a signature", "send a body that ends")
                signer.check(spooled.start(), spooled.size)
                self.body, digest = spooled.replay(), spooled.digest
            self.body = signer.sign(self.body, digest, functools.partial(self._reserve, decision))
        except sigv4.UnsignableError as error:
            reason = f"{decision.request} cannot be signed: {error}"
            raise DeniedError(decision.refused(reason, "do it on the host")) from None
