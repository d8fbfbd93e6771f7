"""Requests to the issuer of an agent's tokens: a sign-in, or a refresh.

- A shared login is refreshed on the host, and the guest gets its placeholder again.
- In the sandbox of `sbx login`, the tokens are taken out of the answer.
- For a login that the guest holds, the answer passes, and its tokens are the only ones accepted afterwards.
"""

import asyncio
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import msgspec

from sbx.base import paths
from sbx.base.errors import SbxError, explain
from sbx.config.settings import load_settings
from sbx.http.messages import Body, HttpRequest, HttpResponse, MalformedError, header, whole_response, without
from sbx.policy.decision import Decision
from sbx.proxy.gate import Gate
from sbx.proxy.refusals import DeniedError
from sbx.proxy.scrubbing import ResponseScrubber
from sbx.secrets import logins
from sbx.secrets.grants import SecretGrant
from sbx.secrets.logins import MAX_MESSAGE, TOKEN_FIELDS, AgentLogin, Issuer, Message, Tokens
from sbx.secrets.scrub import Scrubber
from sbx.secrets.store import Secret, SharedLogin

# By grant type, the field with the token that it trades in.
_TRADED = {
    "refresh_token": "refresh_token",
    "urn:ietf:params:oauth:grant-type:token-exchange": "subject_token",
}
# In every spelling, since some servers ignore case.
_PROOFS = ("granttype", "refreshtoken", "subjecttoken", "code", "devicecode", "assertion", "password")
# With these an agent tells its provider which program it is.
_AGENT_HEADERS = (b"user-agent", b"originator", b"accept")
_CLIENT_FIELDS = ("client_id", "client_secret")


def recognise(gate: Gate, decision: Decision) -> "TokenRequest | None":
    request = decision.request
    if request.method != "POST":
        return None
    logins = [gate.vault.logins[each] for each in decision.logins if each in gate.vault.logins]
    if at_issuer := [(each, issuer) for each in logins if (issuer := each.issuer_at(request))]:
        return TokenRequest(gate, decision, at_issuer)
    keys = [(each, None) for each in logins if each.issues_key_at(request)]
    return TokenRequest(gate, decision, keys) if keys else None


class TokenRequest:
    """Two agents may have one issuer, so only the request's token tells whose it is."""

    def __init__(
        self, gate: Gate, decision: Decision, candidates: Sequence[tuple[AgentLogin, Issuer | None]]
    ) -> None:
        self._gate = gate
        self._decision = decision
        self._candidates = candidates
        self._login, self._issuer = candidates[0]
        self._message = Message({}, False)
        self._traded = ""
        # The shared login to refresh. The request is then not sent as it is.
        self.shared: SecretGrant | None = None

    def _refuse(self, reason: str) -> NoReturn:
        raise DeniedError(self._decision.refused(reason, f"on the host, run `sbx login {self._login.agent}`"))

    async def check(self, request: HttpRequest, body: Body) -> Body:
        """Returns the body to send. Raises DeniedError."""
        if self._issuer is None:
            if not self._login.accepts(header(request.headers, b"authorization").partition(b" ")[2]):
                self._refuse(f"{self._decision.request} needs the token of {self._login.agent}'s login")
            return body
        try:
            if b"?" in request.target or header(request.headers, b"content-encoding"):
                raise ValueError("it has a query, or is compressed")
            self._message = Message.parse(await _whole(body), header(request.headers, b"content-type"))
        except (ValueError, MalformedError) as error:
            self._refuse(f"{self._decision.request} cannot be checked for tokens: {error}")
        if field := _TRADED.get(self._message.text("grant_type")):
            self._check_trade(field)
        elif signing_in := [each for each in self._candidates if each[0].is_open]:
            self._login, self._issuer = signing_in[-1]
        else:
            self._refuse(f"a sign-in to {self._decision.request.host} has to be started by the user")
        kept = without(request.headers, b"content-type")
        request.headers = [*kept, (b"content-type", self._message.content_type)]
        return request.declare(self._message.encode())

    def _check_trade(self, field: str) -> None:
        self._traded = token = self._message.text(field)
        others = self._message.fields.keys() - {"grant_type", field}
        if any(each.casefold().replace("_", "") in _PROOFS for each in others):
            self._refuse(f"{self._decision.request} holds two credentials")
        for login, issuer in self._candidates:
            grant = self._gate.vault.grants.get(logins.shared_name(login.agent))
            may_share = field == "refresh_token" and not login.for_host
            is_shared = may_share and grant and token == grant.placeholder
            if is_shared or login.accepts(token.encode(errors="replace")):
                self._login, self._issuer, self.shared = login, issuer, grant if is_shared else None
                return
        if self._login.for_host:
            # Codex asks for an API key too, and does well without.
            self._refuse("sbx keeps only the login itself")
        self._refuse(f"{self._decision.request} holds a token that is not from this sandbox's login")

    async def refresh(self, request: HttpRequest) -> HttpResponse:
        assert self.shared
        rejected = self._gate.vault.rejected.get(self.shared.secret.name)
        headers = {
            key.decode(): value.decode()
            for key, value in request.headers
            if key in _AGENT_HEADERS and value.isascii()
        }
        outcome = await ask(Question(self._login.agent, self._message.is_form, headers, rejected))
        if outcome.refusal:
            status, kind, content = outcome.refusal
            return whole_response(status, b"Refused", [(b"content-type", kind.encode())], content)
        assert outcome.tokens
        return _answer(outcome.tokens.for_guest(self.shared.placeholder, is_form=False))

    async def take(self, response: HttpResponse) -> HttpResponse:
        """The issuer's answer, as the guest may have it."""
        decoder = ResponseScrubber(Scrubber(), response)
        content = b"".join(piece for piece, _ in decoder.feed(await _whole(response.body), True))
        headers = without(response.headers, b"content-length", b"set-cookie")
        passed = whole_response(response.status, response.reason, headers, content)
        if response.status >= 400:
            return passed
        try:
            answer = Message.parse(content, header(headers, b"content-type"))
        except ValueError as error:
            raise MalformedError(f"its answer cannot be checked for tokens: {error}") from None
        if not any(map(answer.text, TOKEN_FIELDS)):  # a device code that the user has yet to enter
            return passed
        if self._issuer and not self._traded:
            self._login.close()
        if self._login.for_host:
            return _answer(self._capture(answer))
        # The traded one again, so that a refresh token that never changes is never the oldest.
        tokens = [self._traded, *map(answer.text, TOKEN_FIELDS)]
        if self._login.pin:
            self._login.digests = await asyncio.to_thread(self._login.pin, tokens)
        return passed

    def _capture(self, answer: Message) -> Message:
        assert self._issuer
        tokens, agent = Tokens.from_answer(answer), self._login.agent
        client = {name: self._message.text(name) for name in _CLIENT_FIELDS if self._message.text(name)}
        secret = Secret(
            name=logins.shared_name(agent),
            binding=self._issuer.binding,
            login=SharedLogin(agent=agent, issuer=self._issuer.url, client=client),
        )
        grant = SecretGrant(secret, secret.binding.new_placeholder(), None)
        self._login.captured = secret, tokens
        self._gate.vault.hold(grant, tokens.access)
        self._gate.credentials.cache_clear()
        return tokens.for_guest(grant.placeholder, answer.is_form)


def _answer(message: Message) -> HttpResponse:
    return whole_response(200, b"OK", [(b"content-type", message.content_type)], message.encode())


async def _whole(body: Body) -> bytes:
    content = b""
    while data := await body.read():
        content += data
        if len(content) > MAX_MESSAGE:
            raise MalformedError("a message with tokens is too large", 413)
    return content


# A shared login is refreshed once for all the sandboxes that ask. The provider cancels the old refresh token
# as it answers. So this runs in a process of its own, which stores the answer even if the agent, its request
# or the sandbox's supervisor has gone meanwhile.

_TIMEOUT = 60
# Seconds to keep trying a keyring that was locked, or a disk that filled, during the exchange.
_PATIENCE = 3600


class Question(msgspec.Struct):
    """What the agent's own request contributes. Nothing else of it may shape the tokens of all sandboxes."""

    agent: str
    is_form: bool
    headers: dict[str, str]
    # The digest of the access token that the provider last refused this sandbox.
    rejected: str | None


class Outcome(msgspec.Struct):
    tokens: Tokens | None = None
    # Or the provider's refusal: its status, content type and body.
    refusal: tuple[int, str, bytes] | None = None
    # Or a message and a hint.
    error: tuple[str, str] | None = None


async def ask(question: Question) -> Outcome:
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.json.encode(question),
        stdout=subprocess.PIPE,
        cwd=paths.empty_dir(),
        start_new_session=True,
    )
    if done.returncode:
        raise SbxError(f"the refresh of {question.agent}'s login was interrupted", "try again")
    outcome = msgspec.json.decode(done.stdout, type=Outcome)
    if outcome.error:
        raise SbxError(*outcome.error)
    return outcome


def _refresh(question: Question) -> Outcome:
    with logins.locked_shared(logins.shared_name(question.agent)):
        tokens, secret = logins.read_shared(question.agent), logins.find_shared(question.agent)
        assert secret
        if not tokens.is_due and question.rejected != logins.token_digest(tokens.access.encode()):
            return Outcome(tokens)
        logins.rotate_shared(secret, tokens)  # nothing is spent unless the new tokens can be stored
        status, content_type, content = _send(question, secret, tokens)
        try:
            answer = Message.parse(content, content_type.encode())
        except ValueError:
            answer = Message({}, False)
        if status == 200 and answer.text("access_token"):
            tokens = Tokens.from_answer(answer, tokens)
            _keep(secret, tokens)
            return Outcome(tokens)
        if status < 400:  # it might hold a token under another name
            raise SbxError(f"the provider gave {question.agent} no new token", f"sbx login {question.agent}")
        scrubbed = Scrubber([tokens.access, tokens.refresh]).scrub(content)
        return Outcome(refusal=(status, content_type, scrubbed))


def _send(question: Question, secret: Secret, tokens: Tokens) -> tuple[int, str, bytes]:
    import httpx2

    from sbx.http.transports import Transport

    assert secret.login
    fields = {"grant_type": "refresh_token", "refresh_token": tokens.refresh, **secret.login.client}
    request = Message(fields, question.is_form)
    headers = question.headers | {"content-type": request.content_type.decode()}
    try:
        with httpx2.Client(transport=Transport(load_settings().network), timeout=_TIMEOUT) as client:
            answer = client.post(secret.login.issuer, content=request.encode(), headers=headers)
    except httpx2.HTTPError as error:
        raise SbxError(f"{secret.login.issuer} cannot be reached: {error}", "try again") from None
    return answer.status_code, answer.headers.get("content-type", "text/plain"), answer.content


def _keep(secret: Secret, tokens: Tokens) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return logins.rotate_shared(secret, tokens)
        except (SbxError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(1)


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        outcome = _refresh(msgspec.json.decode(sys.stdin.buffer.read(), type=Question))
    except (SbxError, OSError) as error:
        problem = explain(error) or SbxError(str(error))
        outcome = Outcome(error=(problem.message, problem.hint))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # whoever asked may be gone
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
