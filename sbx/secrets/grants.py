"""What a sandbox was granted: secrets, with a placeholder for each, and a key that signs its commits."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec

from sbx.audit.log import note
from sbx.base import events, process
from sbx.base.errors import SbxError, UsageError
from sbx.base.files import SandboxDocument
from sbx.config import formats
from sbx.http.names import HOST_LOOPBACK
from sbx.sandbox import following
from sbx.sandbox import store as sandboxes
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import bindings, store
from sbx.secrets.bindings import Binding, Gateway, known_services
from sbx.secrets.store import LentSecret, Secret

_REST_OF_AWS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_NO_KEY = "none"


class _Grants(SandboxDocument):
    NAME: ClassVar[str] = "secrets.json"

    # By secret: the host's variable that supplies the value while none is stored, or None.
    granted: dict[str, str | None] = {}
    # Kept after a revocation and copied to forks, because running programs and saved settings contain them.
    placeholders: dict[str, str] = {}
    # For a value from the environment: the gateway that the same environment named.
    gateways: dict[str, str] = {}
    # Those that a client lends. They are none of this machine's secrets, whatever their names.
    lent: dict[str, bindings.Terms] = {}
    # For an agent's custom headers: the hosts of its model.
    hosts: dict[str, list[str]] = {}
    # By secret: whether only an agent's set-up granted it. A task inherits no such key.
    for_agent: dict[str, bool] = {}
    # Those that the user revoked by hand, and has not granted since. No task inherits one.
    declined: list[str] = []


class _Agent(msgspec.Struct):
    key: str | None = None


class _Agents(SandboxDocument):
    """Read only for grants from before `for_agent` was stored."""

    NAME: ClassVar[str] = "agents.json"

    agents: dict[str, _Agent] = {}


def _for_tasks(holder: SandboxRecord) -> list[str]:
    grants, keys = _Grants.of(holder), [each.key for each in _Agents.of(holder).agents.values()]
    return [
        name
        for name, from_env in grants.granted.items()
        if name not in grants.lent
        and not grants.for_agent.get(name, from_env or name in keys or name.startswith(store.LOGIN_PREFIX))
    ]


def inherited(sandbox: SandboxRecord) -> list[str]:
    names: list[str] = []
    sources = following.sources(sandbox)
    declined = _Grants.of(sandbox).declined if sources else []
    for each in sources:
        names += [name for name in _for_tasks(each) if name not in (*names, *declined)]
        declined = declined + _Grants.of(each).declined
    return names


def is_withheld(sandbox: SandboxRecord, name: str) -> bool:
    """Whether it is a task, and lacks that secret because the user revoked it for the project."""
    for each in following.sources(sandbox):
        if name in (theirs := _Grants.of(each)).granted or name in theirs.declined:
            return name in theirs.declined and name not in _Grants.of(sandbox).granted
    return False


def _with_inherited(sandbox: SandboxRecord) -> _Grants:
    """A task makes its own placeholder for each secret of its project, when it first sees that."""
    grants = _Grants.of(sandbox)
    secrets = {name: found for name in inherited(sandbox) if (found := store.find(name))}
    if secrets.keys() - grants.placeholders.keys():
        with _Grants.editing(sandbox) as grants:
            for name, secret in secrets.items():
                grants.placeholders.setdefault(name, secret.binding.new_placeholder())
    for name in secrets.keys() - grants.granted.keys():  # these were about an earlier grant of its own
        grants.gateways.pop(name, None)
        grants.lent.pop(name, None)
    grants.granted = dict.fromkeys(secrets) | grants.granted
    return grants


def hand_down(sandbox: SandboxRecord, holder: SandboxRecord, names: list[str]) -> None:
    """Give a task's stand-in those of `names` that the sandbox still has."""
    kept = [name for name in _for_tasks(sandbox) if name in names]
    with _Grants.editing(holder) as grants:
        grants.declined += _Grants.of(sandbox).declined
        grants.granted |= dict.fromkeys(kept)
        grants.placeholders |= dict.fromkeys(kept, "")  # each task has its own


class SecretGrant(NamedTuple):
    secret: Secret
    placeholder: str
    from_env: str | None


def _headers_secret(name: str, hosts: list[str]) -> Secret:
    return Secret(name=name, binding=Binding(hosts=hosts, headers=[bindings.CUSTOM_HEADER], parameters=[]))


def granted(sandbox: SandboxRecord) -> list[SecretGrant]:
    grants = _with_inherited(sandbox)
    found = []
    for name, from_env in grants.granted.items():
        terms = grants.lent.get(name)
        with bindings.holding_loans({}):
            secret = LentSecret.under(name, terms) if terms else store.find(name)
        if name in grants.hosts:
            secret = _headers_secret(name, grants.hosts[name])
        if secret:
            if name in grants.gateways and not secret.is_stored:
                secret.binding = bindings.bound_to_gateway(secret.binding, Gateway.at(grants.gateways[name]))
            found.append(SecretGrant(secret, grants.placeholders[name], from_env))
    return found


def lent(sandbox: SandboxRecord) -> list[str]:
    return [each.secret.name for each in granted(sandbox) if isinstance(each.secret, LentSecret)]


def revoked(sandbox: SandboxRecord) -> list[str]:
    grants = _Grants.of(sandbox)
    return sorted(grants.placeholders.keys() - grants.granted.keys())


def lost(holder: SandboxRecord) -> list[str]:
    """Those that it no longer has, and those that were revoked only for its tasks."""
    return sorted({*revoked(holder), *_Grants.of(holder).declined})


def withhold(holder: SandboxRecord, names: list[str]) -> None:
    _Grants(declined=names).store(holder)


def variable_with_value(secret: Secret) -> str | None:
    """The first of the secret's variables that this process's environment sets."""
    names = (*secret.binding.variables, *secret.binding.also_from)
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def _local_gateway_variable(secret: Secret) -> str | None:
    """A model on the host needs no key, so the variable with its URL stands in for one."""
    named = bindings.gateway_in_environment(secret.name)
    return named[0] if named and named[1].host == HOST_LOOPBACK else None


def value_in_environment(secret: Secret, variable: str | None) -> str | None:
    """None also if this environment's key is for another gateway than the secret's, or for none."""
    if isinstance(secret, LentSecret):
        return bindings.held_loans()[secret.name].value if secret.name in bindings.held_loans() else None
    named = bindings.gateway_in_environment(secret.name)
    value = os.environ.get(variable or "", "").strip()
    is_headers = secret.name.startswith(bindings.HEADERS_PREFIX)  # settings files may hold them instead
    if is_headers or not value or secret.binding.url != (named and str(named[1])):
        return None
    if secret.binding.signs:
        return " ".join([value, *(os.environ.get(each, "") for each in _REST_OF_AWS)]).strip()
    return _NO_KEY if named and variable == named[0] else value


def is_available(name: str) -> bool:
    """Whether the secret is stored, or is a known service's and in this process's environment."""
    secret = store.find(name)
    return name in bindings.held_loans() or bool(
        secret and (secret.is_stored or variable_with_value(secret) or _local_gateway_variable(secret))
    )


def grantable(name: str, *, use_environment: bool = False) -> tuple[Secret, str | None]:
    """The secret, and the variable that stands in for a stored value. Raises what `grant` would."""
    secret, from_env = store.find(name), None
    if secret is None:
        raise store.missing(name)
    if isinstance(secret, LentSecret):
        return secret, None
    if secret.login and not use_environment:  # only an agent's own set-up passes that
        raise UsageError("a login comes with its agent", f"sbx run {secret.login.agent}")
    if use_environment and not secret.is_stored:
        from_env = variable_with_value(secret) or _local_gateway_variable(secret)
        if named := bindings.gateway_in_environment(name):
            secret.binding = bindings.bound_to_gateway(secret.binding, named[1])
    if not secret.is_stored and from_env is None:
        error = store.missing(name)
        error.hint += f", or set {secret.binding.variables[0]}" if use_environment else ""
        raise error
    if not secret.binding.hosts:
        needs = "--url URL" if name in known_services() else "--host HOST"
        raise SbxError(f'secret "{name}" is bound to no host', f"sbx secret set {name} {needs}")
    return secret, from_env


def check_variables(sandbox: SandboxRecord, secret: Secret) -> None:
    name = secret.name
    for other in granted(sandbox):
        shared = set(other.secret.binding.variables) & set(secret.binding.variables)
        if shared and other.secret.name != name:
            raise SbxError(
                f'secrets "{name}" and "{other.secret.name}" both use the variable {min(shared)}',
                f"sbx secret revoke {other.secret.name}",
            )


def grant(
    sandbox: SandboxRecord, name: str, *, use_environment: bool = False, agent: str | None = None
) -> None:
    """A value from the environment is never stored. `agent` names the agent that uses this key."""
    secret, from_env = grantable(name, use_environment=use_environment)
    check_variables(sandbox, secret)
    with _Grants.editing(sandbox) as grants:
        url = secret.binding.url if from_env else None
        if name not in grants.granted or not agent:
            grants.for_agent[name] = bool(agent)
        _add(sandbox, grants, name, from_env, url, **({"agent": agent} if agent else {}))
        grants.placeholders.setdefault(name, secret.binding.new_placeholder())
        grants.lent.pop(name, None)
        if loan := bindings.held_loans().get(name):
            grants.lent[name] = loan.terms


def grant_headers(sandbox: SandboxRecord, agent: str, variable: str, hosts: list[str]) -> None:
    secret = _headers_secret(bindings.headers_name(agent), hosts)
    with _Grants.editing(sandbox) as grants:
        _add(sandbox, grants, secret.name, variable, None, agent=agent)
        grants.placeholders.setdefault(secret.name, secret.binding.new_placeholder())
        grants.hosts[secret.name], grants.for_agent[secret.name] = hosts, True


def _add(
    sandbox: SandboxRecord, grants: _Grants, name: str, from_env: str | None, url: str | None, **why: str
) -> None:
    """A grant that cannot be recorded is not made."""
    if (name, from_env) not in grants.granted.items() or grants.gateways.get(name) != url:
        gateway = {"gateway": url} if url else {}
        note(sandbox, "secret", event="granted", secret=name, **why, **gateway)
        grants.granted[name] = from_env
        grants.declined = [each for each in grants.declined if each != name]
        grants.gateways.pop(name, None)
        if url:
            grants.gateways[name] = url


def revoke(sandbox: SandboxRecord, name: str) -> bool:
    """Returns whether it had been granted. What a task inherits from its project's sandbox stays."""
    if following.follows(sandbox) and revoke(following.stand_in(sandbox), name):
        revoke(sandbox, name)
        return True
    if name not in _Grants.of(sandbox).granted:
        return False
    _revoke_in_tasks(sandbox, name)  # first, so that a crash cannot leave it with them alone
    with _Grants.editing(sandbox) as grants:
        grants.granted.pop(name, None)
    return True


def _revoke_in_tasks(sandbox: SandboxRecord, name: str) -> bool:
    """End what its tasks hold on the project's behalf: agents' keys, stand-ins' grants, and loans."""
    had = False
    for task in following.all_followers(sandbox):
        try:
            had |= revoke(following.stand_in(task), name)
            if name in (own := _Grants.of(task)).granted and (task.host or own.for_agent.get(name)):
                had = True
                withdraw(task, name)
                events.notice(f'The task in "{task.name}" loses "{name}" with its project.')
            elif name in own.granted:
                events.notice(f'"{task.name}" keeps its own grant of "{name}"; -n {task.name} revokes that')
        except SbxError as error:  # it has no secret while its grants cannot be read
            events.warn(error)
    return had


def revoke_by_hand(sandbox: SandboxRecord, name: str) -> bool:
    """Also if a task only inherits it, or if only the sandbox's tasks have it. Returns whether any had."""
    if had := (revoke(sandbox, name) or _revoke_in_tasks(sandbox, name) or name in inherited(sandbox)):
        with _Grants.editing(sandbox) as grants:
            grants.declined = sorted({*grants.declined, name})
    return had


def withdraw(sandbox: SandboxRecord, *names: str | None) -> bool:
    """Revoke them all, and only then record that. Returns whether any had been granted."""
    revoked = [name for name in names if name and revoke(sandbox, name)]
    for name in revoked:
        note(sandbox, "secret", event="revoked", secret=name)
    return bool(revoked)


def renew(sandbox: SandboxRecord, name: str) -> None:
    """Give a granted secret another placeholder. Programs that hold the old one can no longer use it."""
    with _Grants.editing(sandbox) as grants:
        if secret := store.find(name):
            grants.placeholders[name] = secret.binding.new_placeholder()


def revoke_all(sandbox: SandboxRecord) -> list[str]:
    with _Grants.editing(sandbox) as grants:
        had, grants.granted = list(grants.granted), {}
    return had


def holders(name: str) -> list[SandboxRecord]:
    """The sandboxes that have it, whether or not they are created yet."""
    found = []
    for sandbox in sandboxes.grantees():
        with contextlib.suppress(SbxError):  # while its grants cannot be read, it has none
            grants = _Grants.of(sandbox)
            if name not in grants.lent and (name in grants.granted or name in inherited(sandbox)):
                found.append(sandbox)
    return found


def placeholder(sandbox: SandboxRecord, name: str) -> str | None:
    """None unless the secret is granted."""
    grants = _with_inherited(sandbox)
    return grants.placeholders[name] if name in grants.granted else None


def secrets_at(sandbox: SandboxRecord, host: str, port: int) -> list[str]:
    """The granted secrets that are bound to this canonical host."""
    return [each.secret.name for each in granted(sandbox) if each.secret.binding.covers(host, port)]


def pass_on(parent: SandboxRecord, child: SandboxRecord, *, with_grants: bool) -> None:
    theirs = _with_inherited(parent)
    with _Grants.editing(child) as ours:
        ours.placeholders |= theirs.placeholders
        ours.lent |= theirs.lent
        ours.hosts |= theirs.hosts
        for name, from_env in theirs.granted.items() if with_grants else ():
            _add(child, ours, name, from_env, theirs.gateways.get(name), parent=parent.name)


@on_supervisor("secrets.offer", timeout=60)
def offer_secrets(sandbox: SandboxRecord, values: dict[str, str]) -> None:
    """Pass on the values of secrets that come from the client's environment."""


# A git signature's namespace is always `git`, and ssh hashes that into what it signs. So no signature made
# here logs in anywhere, whatever the guest sends.

MAX_OBJECT = 1 << 20
_ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_OBJECTS = {
    "commit": re.compile(rf"tree {_ID}\n(?:parent {_ID}\n)*author .*\ncommitter (.*) [0-9]+ \S+\n".encode()),
    "tag": re.compile(rf"object {_ID}\ntype \w+\ntag .+\ntagger (.*) [0-9]+ \S+\n".encode()),
}
_PUBLIC = re.compile(r"(?:ssh|ecdsa|sk)-[\w@.-]+ [A-Za-z0-9+/=]+")
_HINT = "a key with a passphrase must be in your ssh agent: `ssh-add KEY`"


class SigningGrant(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "signing.json"

    # None once it is revoked.
    public_key: str | None = None
    # None if only the agent has the key.
    path: str | None = None
    agent: str | None = None

    @classmethod
    def for_key(cls, key: str) -> "SigningGrant":
        """`key` is written as git's user.signingKey: a public or private key's file, or a public key."""
        grant = cls(agent=os.environ.get("SSH_AUTH_SOCK"))
        if not (public := _PUBLIC.match(key.removeprefix("key::"))):
            path = Path(key).expanduser().resolve()
            if not path.is_file():
                raise SbxError(
                    f"there is no key at {path}", "name an ssh key's file, like ~/.ssh/id_ed25519.pub"
                )
            grant.path = str(path)
            present = filter(Path.is_file, (path, Path(f"{path}.pub")))
            texts = (formats.read(each).decode("utf-8-sig", "replace") for each in present)
            public = next(filter(None, map(_PUBLIC.match, texts)), None)
            public = public or _PUBLIC.match(grant._keygen("-y", "-f", grant.path).decode())
        assert public
        grant.public_key = public[0]
        grant.sign(b"sbx checks that this key can sign.\n")
        return grant

    @classmethod
    def holder_for(cls, sandbox: SandboxRecord) -> SandboxRecord | None:
        """A task signs as its project does, until it gets a grant or a revocation of its own."""
        if cls.file(sandbox).exists():
            return sandbox
        sources = [] if sandbox.task and sandbox.task.is_check else following.sources(sandbox)
        return next((each for each in sources if cls.file(each).exists()), None)

    @classmethod
    def in_force(cls, sandbox: SandboxRecord) -> "SigningGrant":
        return cls.of(cls.holder_for(sandbox) or sandbox)

    def apply(self, sandbox: SandboxRecord) -> None:
        """A grant that cannot be recorded is not made, and a revocation is made regardless."""
        if self.public_key:
            note(sandbox, "grant", of="signing", event="granted", key=self.public_key)
        had = self.of(sandbox).public_key
        self.store(sandbox)
        if had and not self.public_key:
            note(sandbox, "grant", of="signing", event="revoked", key=had)

    def _keygen(self, *args: str, input: bytes = b"") -> bytes:
        # The agent's socket changes with each login.
        agent = next(filter(os.path.exists, (self.agent or "", os.environ.get("SSH_AUTH_SOCK", ""))), "")
        env = {"SSH_ASKPASS": "/bin/false", "SSH_ASKPASS_REQUIRE": "force", "SSH_AUTH_SOCK": agent}
        return process.run(["ssh-keygen", *args], hint=_HINT, env=env, input=input, timeout=60).stdout

    def sign(self, data: bytes) -> bytes:
        with tempfile.NamedTemporaryFile("w", suffix=".pub") as public:
            print(self.public_key, file=public, flush=True)
            return self._keygen("-Y", "sign", "-n", "git", "-f", self.path or public.name, input=data)


def describe_signed(data: bytes) -> dict[str, str] | None:
    """For the audit trail. None unless it is a commit or a tag."""
    for kind, pattern in _OBJECTS.items():
        if found := pattern.match(data):
            texts = found[1], data.partition(b"\n")[0], data.partition(b"\n\n")[2].partition(b"\n")[0]
            return {"object": kind} | {
                name: text[:200].decode(errors="replace")
                for name, text in zip(("signer", "of", "subject"), texts, strict=True)
            }
    return None
