"""Which secrets another machine may hold. Only a command that names both gives it one."""

import contextlib
from collections.abc import Iterable, Iterator

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.remote import served
from sbx.remote.connection import Server
from sbx.sandbox import remotes
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import grants, store
from sbx.secrets.bindings import Loan, Terms


def allowed(address: str) -> list[str]:
    return remotes.load().secrets.get(address, [])


def allow(address: str, names: Iterable[str]) -> None:
    for name in (each for each in dict.fromkeys(names) if each not in allowed(address)):
        if grants.grantable(name, use_environment=True)[0].login:
            raise SbxError("a login stays on this machine", "`sbx login AGENT` signs in on the other one")
        with remotes.Remotes.edit(remotes.path()) as stored:
            stored.secrets[address] = sorted({*stored.secrets.get(address, ()), name})
        events.notice(f'{address} may hold the secret "{name}" from now on, in memory only.')


def disallow(name: str, address: str | None = None) -> None:
    """By default, for every host."""
    if any(name in names for names in remotes.load().secrets.values()):
        with remotes.Remotes.edit(remotes.path()) as stored:
            for each in [address] if address else list(stored.secrets):
                stored.secrets[each] = [other for other in stored.secrets.get(each, ()) if other != name]


def offer(address: str, names: Iterable[str]) -> dict[str, Loan]:
    """Of those that the host may hold and that have a value here."""
    found: dict[str, Loan] = {}
    for name in set(names) & set(allowed(address)):
        if grants.is_available(name):
            secret, variable = grants.grantable(name, use_environment=True)
            value = store.read(secret) if secret.is_stored else grants.value_in_environment(secret, variable)
            found |= {name: Loan(Terms(secret.binding, secret.updated), value)} if value else {}
    return found


def for_trial(server: Server, trial: str | None) -> Server:
    return server.using(loans=offer(server.address, server.call(served.find_trial, trial).lent))


def held_by(stub: SandboxRecord) -> list[str]:
    return [each.secret.name for each in grants.granted(stub)]


def record(stub: SandboxRecord, offered: Iterable[str], taken: Iterable[str]) -> None:
    """Grant the stub what its sandbox took of a call's loans, and no more than that sandbox has."""
    for name in set(held_by(stub)) - set(taken):
        grants.revoke(stub, name)
    for name in set(offered) & set(taken):
        grants.grant(stub, name, use_environment=True)


@contextlib.contextmanager
def explaining(address: str, wanted: Iterable[str]) -> Iterator[None]:
    """The other machine would tell the user to store a secret that they have here."""
    try:
        yield
    except SbxError as error:
        for name in wanted:
            is_asked_for = f"sbx secret set {name}" in error.hint
            if is_asked_for and name not in allowed(address) and grants.is_available(name):
                raise SbxError(
                    f'{address} needs your secret "{name}", which you have not granted to it',
                    f"add --secret {name}: that machine then holds it in memory, and never stores it",
                ) from None
        raise
