"""Signing an agent in with a subscription. The agent runs its own sign-in; sbx has no client for that."""

import contextlib
from collections.abc import Iterator

import msgspec

from sbx import events
from sbx.agents import profile
from sbx.agents.access import Login
from sbx.agents.calls import begin_sign_in, finish_sign_in
from sbx.api import secrets
from sbx.api.programs import Command
from sbx.audit.log import note
from sbx.config.units import Size
from sbx.control import client
from sbx.control.routing import forwarded, local_only
from sbx.errors import NotFoundError, SbxError, UsageError
from sbx.provision.spec import Spec
from sbx.secrets import grants, guest_logins, shared_logins
from sbx.secrets.oauth import Tokens
from sbx.secrets.store import Secret
from sbx.state import remotes, store
from sbx.state.sandbox import SandboxRecord


def _login_of(agent: str) -> Login:
    found = profile.load(agent)
    if found.login is None:
        hint = f"sbx secret set {next(iter(found.keys))}" if found.keys else "run it as it is"
        raise UsageError(f"{agent} has no sign-in", hint)
    return found.login


def is_shared(agent: str) -> bool:
    """Whether one sign-in serves every sandbox. If not, each sandbox holds its own token."""
    return _login_of(agent).shared and not remotes.current()


def advice(agent: str) -> str:
    """How to avoid a sign-in for each sandbox, if the vendor offers a way."""
    return _login_of(agent).advice


def command(agent: str, args: list[str]) -> Command:
    """The agent's own sign-in."""
    return Command([*(_login_of(agent).command or profile.load(agent).command), *args])


@local_only("A shared login", "pass --auth login to `sbx run`, to sign in there")
@contextlib.contextmanager
def on_host(agent: str) -> Iterator[str]:
    """Yields a temporary sandbox in which to run `command`. The host then keeps the login."""
    from sbx.provision import reconcile

    if not _login_of(agent).shared:
        raise UsageError(f"the host may not keep the login of {agent}", "sign in within a sandbox")
    backend = secrets.chosen_backend()
    shared_logins.check_backend(backend)
    spec = Spec(agent=agent, default_agent=True, sign_in=True, workspace="none", preset=["locked"])
    spec.use_defaults, spec.is_builder, spec.cpus, spec.memory = False, True, 1, Size(2 << 30)
    with reconcile.temporary(spec, f"{agent}-login", purge=True) as change:
        begin_sign_in(change.sandbox, agent, for_host=True)
        yield change.sandbox.id
        secret, tokens = msgspec.json.decode(_finish(change.sandbox, agent), type=tuple[Secret, Tokens])
        secret.backend = backend
        shared_logins.put(secret, tokens)
    secrets.announce(grants.holders(secret.name), "changed", secret.name)


@forwarded("logins.begin_in_sandbox")
def begin_in_sandbox(name: str | None, agent: str) -> None:
    """Let the agent sign in once, within the next half hour. The sandbox must be prepared for it."""
    begin_sign_in(store.require(name), agent)


@forwarded("logins.finish_in_sandbox")
def finish_in_sandbox(name: str | None, agent: str) -> None:
    _finish(store.require(name), agent)


def _finish(sandbox: SandboxRecord, agent: str) -> bytes:
    if (result := finish_sign_in(sandbox, agent)) is None:
        raise SbxError(f"{agent} did not sign in", f"run `sbx login {agent}` again")
    return result


@forwarded("logins.sign_out")
def sign_out(agent: str) -> None:
    """Delete the host's login, and stop accepting those that sandboxes hold."""
    from sbx.agents import records

    _login_of(agent)
    holders = []
    for sandbox in store.sandboxes():
        prepared, pinned = records.prepared(sandbox).get(agent), guest_logins.GuestLogins.of(sandbox).digests
        if pinned.get(agent, prepared and records.signs_in(sandbox, prepared)):
            guest_logins.forget(sandbox, agent)
            holders.append(sandbox)
    client.reload_all()
    for sandbox in holders:
        note(sandbox, "secret", event="revoked", secret=shared_logins.name_of(agent))
        events.notice(f'The token in "{sandbox.name}" no longer passes the proxy.')
    if shared_logins.find(agent):
        secrets.remove([shared_logins.name_of(agent)])
    elif not holders:
        raise NotFoundError(
            f"{agent} is not signed in", "`sbx secret rm NAME` removes a key or a script's token"
        )
