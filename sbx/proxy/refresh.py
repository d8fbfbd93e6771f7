"""Refreshing a shared login, once for all the sandboxes that ask.

The provider cancels the old refresh token as it answers. So this is a process of its own, which stores the
answer even if the agent, its request or the sandbox's supervisor has gone meanwhile.
"""

import asyncio
import signal
import subprocess
import sys
import time

import msgspec

from sbx.base import paths
from sbx.base.errors import SbxError, explain
from sbx.config.settings import load_settings
from sbx.secrets import logins
from sbx.secrets.logins import Message, Tokens
from sbx.secrets.scrub import Scrubber
from sbx.secrets.store import Secret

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
