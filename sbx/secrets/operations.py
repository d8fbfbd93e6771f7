"""Storing secrets, and granting them or a signing key to sandboxes. No call returns a secret's value."""

import contextlib
import copy
import os
import re
import shutil
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import msgspec

from sbx.audit.log import note
from sbx.base import events, paths, process
from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.base.values import checked_name
from sbx.config.settings import load_settings
from sbx.http.names import Host, canonical_host
from sbx.policy.decision import Request
from sbx.sandbox import client, following, remotes
from sbx.sandbox import store as sandboxes
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, local_only
from sbx.secrets import bindings, grants, logins, store
from sbx.secrets.bindings import Binding, known_services
from sbx.secrets.store import Secret
from sbx.tree.nofollow import below
from sbx.workspace import git
from sbx.workspace.record import writable_folders

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_GIT_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}")
_RESERVED_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TERM", "USER")
_SHORT_VALUE = 8


class SecretInfo(msgspec.Struct):
    name: str
    source: str
    command: str | None
    hosts: list[str]
    variables: list[str]
    headers: list[str]
    own_tokens: bool
    updated: float | None
    sandboxes: list[str]
    url: str | None = None
    aws_profile: str | None = None


class Importable(msgspec.Struct):
    """A known service's key that this process's environment holds."""

    name: str
    variable: str


def names(*, with_known_services: bool = False) -> list[str]:
    return sorted({*store.stored(), *(known_services() if with_known_services else ())})


def list_all() -> list[SecretInfo]:
    known = store.stored()
    holders: dict[str, list[str]] = {}
    for sandbox in sandboxes.grantees():
        try:
            for each in grants.granted(sandbox):
                known.setdefault(each.secret.name, each.secret)
                holders.setdefault(each.secret.name, []).append(sandbox.title)
        except SbxError as error:
            events.warn(error.message)
    return [_info(known[name], holders.get(name, [])) for name in sorted(known)]


def _info(secret: Secret, holders: list[str]) -> SecretInfo:
    binding = secret.binding
    source = "command" if secret.command else "aws" if secret.aws_profile else "environment"
    return SecretInfo(
        name=secret.name,
        source=secret.backend or ("client" if isinstance(secret, store.LentSecret) else source),
        command=secret.command,
        hosts=binding.hosts,
        variables=binding.variables,
        headers=binding.headers,
        own_tokens=binding.own_tokens,
        updated=secret.updated or None,
        sandboxes=sorted(holders),
        url=binding.url,
        aws_profile=secret.aws_profile,
    )


def chosen_backend() -> store.Kind:
    """Where a new value goes."""
    if kind := load_settings().secrets.backend:
        return kind
    if store.find_keyring() is not None:
        return "keyring"
    events.notice(f"no keyring is running, so the value goes in {store.FileBackend.path()} (mode 0600)")
    return "file"


def put(
    secret: str,
    value: str | Callable[[], str] | None = None,
    *,
    command: str | None = None,
    ttl: float | None = None,
    hosts: Sequence[str] = (),
    variables: Sequence[str] = (),
    headers: Sequence[str] = (),
    git_user: str | None = None,
    own_tokens: bool | None = None,
    url: str | None = None,
    aws_profile: str | None = None,
) -> SecretInfo:
    """Store a secret, or change the parts of one that are given. Running sandboxes use it at once.

    A function for `value` is called only once the rest is found valid. `command` is run on the host for the
    value when it is needed, and its output is kept for `ttl` seconds. `url` is the gateway that takes a model
    service's key; a new secret gets the one that this process's environment names. With `aws_profile`, the
    proxy signs requests with that profile's credentials.
    """
    sources = [each for each in (value, command, aws_profile) if each is not None]
    if len(sources) > 1:
        raise UsageError("a secret has a value, a command or an AWS profile, not several", "give only one")
    if url and hosts:
        raise UsageError("--url already says where the secret goes", "leave out --host")
    changed = _draft(secret, url, own_hosts=bool(hosts))
    if aws_profile is not None:
        _use_aws_profile(changed, aws_profile)
    binding = changed.binding
    if hosts:
        binding.url = None
        given = ",".join(hosts).split(",")
        binding.hosts = list(dict.fromkeys(map(bindings.host_pattern, given)))
    elif binding.registry and not binding.hosts:
        binding.hosts = [_npm_registry(secret)]
    if variables:
        binding.variables = list(dict.fromkeys(map(_variable, variables)))
    if headers:
        binding.headers = list(dict.fromkeys(map(_header, headers)))
    if git_user is not None:
        if not _GIT_USER.fullmatch(git_user):
            raise UsageError(f"{git_user!r} is not a user name for git", "write it like oauth2")
        binding.git_user = git_user
    if own_tokens is not None:
        binding.own_tokens = own_tokens
    if not sources and store.find(secret) is None:
        raise store.missing(secret)
    if ttl is not None:
        if command is None and not (value is None and changed.expires):
            raise UsageError("--ttl is for a value that a command prints", "add --command CMD")
        changed.ttl = float(ttl)
    text = None
    if command is not None:
        changed.backend, changed.slot, changed.command, changed.aws_profile = None, "", command, None
    elif value is not None:
        text = store.checked_value(value if isinstance(value, str) else value())
        changed.backend, changed.command, changed.aws_profile = chosen_backend(), None, None
    if sources:
        found = text or store.read(changed)  # a command that does not work is not stored
        if binding.signs:
            store.check_aws_value(found)
    holders = grants.holders(secret)
    for sandbox in holders:
        grants.check_variables(sandbox, changed)
    store.put(changed, text)
    announce(holders, "changed", secret)
    if text is not None and len(text) < _SHORT_VALUE and not binding.url:
        events.warn("a value this short is masked wherever it happens to occur in an answer from its hosts")
    return _info(changed, [each.title for each in holders])


def _draft(name: str, url: str | None = None, *, own_hosts: bool = False) -> Secret:
    """The stored secret or the known service to make changes to, or else a new one."""
    secret, service = store.find(checked_name(name, "secret")), known_services().get(name)
    if secret and (secret.is_stored or not (own_hosts and service and service.yields_name)):
        secret = copy.deepcopy(secret)
    else:
        variable = re.sub(r"\W|^(?=\d)", "_", name.upper())
        if variable in _RESERVED_VARIABLES:
            variable += "_SECRET"
        secret = Secret(name=name, binding=Binding(variables=[variable]))
    if not (url or secret.is_stored or own_hosts):
        url = _gateway_in_environment(name)
    if url:
        secret.binding = bindings.bound_to_gateway(secret.binding, bindings.Gateway.at(url))
    return secret


def _use_aws_profile(secret: Secret, profile: str) -> None:
    if not re.fullmatch(r"\w[\w.+=,@/:-]{0,127}", profile):
        raise UsageError(
            f"{profile!r} is not the name of an AWS profile", "`aws configure list-profiles` lists them"
        )
    if not secret.binding.signs:
        secret.binding = known_services()["aws"].binding()
    secret.backend, secret.slot, secret.command, secret.aws_profile = None, "", None, profile
    region = store.ask_aws(profile, "region")
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        secret.binding.env.pop(name, None)
        if region != "none":
            secret.binding.env[name] = region


def _variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text) or text in _RESERVED_VARIABLES:
        shown = re.sub("=.*", "=...", text, flags=re.S)
        raise UsageError(f"{shown!r} cannot be a secret's variable", "give only a name, like API_KEY")
    return text


def _header(text: str) -> str:
    name = text.strip().lower().removesuffix(":")
    if not bindings.may_set_header(name):
        shown = re.sub(":.*", ": ...", text, flags=re.S)
        raise UsageError(f"{shown!r} cannot be a secret's header", "give only a name, like X-Api-Key")
    return name


def _npm_registry(name: str) -> str:
    hint = f"sbx secret set {name} --host HOST"
    path = store.trusted_path()
    if (npm := shutil.which("npm", path=path)) is None:
        raise SbxError("npm is not installed on the host, so its registry is not known", hint)
    # `npm run` exports the project's settings under these names.
    env = {key: value for key, value in os.environ.items() if not key.startswith("npm_config_")}
    env["PATH"] = path
    argv = [npm, "config", "get", "registry"]
    asked = process.run(argv, cwd=paths.empty_dir(), env=env, hint=hint, timeout=60)
    with contextlib.suppress(ValueError, UsageError):
        url = urlsplit(asked.stdout.decode().strip())
        if url.scheme == "https":
            return f"{canonical_host(url.hostname or '')}:{url.port or 443}"
    raise SbxError("npm's registry is not an https:// URL, and a secret is sent only over TLS", hint)


def announce(affected: list[SandboxRecord], event: str, secret: str) -> None:
    """The change takes effect everywhere, even if a sandbox hangs or its log cannot be written."""
    try:
        for stub in (each for each in affected if each.host):
            client.warm_up(stub)
        client.reload_all()  # not only the affected: any sandbox's MCP server may use it
    finally:
        for sandbox in affected:
            note(sandbox, "secret", event=event, secret=secret)


def remove(secrets: Sequence[str]) -> None:
    """Delete them, and revoke them in every sandbox."""
    for each in secrets:
        if each not in store.stored() and not grants.holders(each):
            raise NotFoundError(f'there is no secret "{each}"', "`sbx secret ls` lists them")
    for each in dict.fromkeys(secrets):
        for sandbox in (holders := sorted(grants.holders(each), key=lambda holder: holder.primary)):
            grants.revoke(sandbox, each)
        try:
            if remotes.load().secrets:
                from sbx.remote import loans

                loans.disallow(each)
            with logins.locked_shared(each):
                store.remove(each)
        finally:
            announce(holders, "revoked", each)
        events.notice(f'secret "{each}" is removed')


def importable(secrets: Sequence[str] = ()) -> list[Importable]:
    """Those named, or else all that are not stored yet."""
    found = []
    for each in dict.fromkeys(secrets or known_services()):
        if (secret := store.find(each)) is None or secret.login:
            raise NotFoundError(f'"{each}" is not a known service', store.missing(each).hint)
        variable = grants.variable_with_value(secret)
        if secrets and variable is None:
            raise SbxError(f"${secret.binding.variables[0]} is not set", f"sbx secret set {each}")
        if variable and (secrets or not secret.is_stored):
            found.append(Importable(each, variable))
    return found


def hosts_of(secret: str) -> list[str]:
    """Where it would be sent if it were stored now."""
    binding = _draft(secret, _gateway_in_environment(secret)).binding
    return [_npm_registry(secret)] if binding.registry and not binding.hosts else binding.hosts


def import_from_environment(found: Importable) -> SecretInfo:
    url = _gateway_in_environment(found.name)
    draft = _draft(found.name, url)
    if (value := grants.value_in_environment(draft, found.variable)) is None:
        raise SbxError(
            f'secret "{found.name}" is for {draft.binding.url}, which this environment does not name',
            f"`sbx secret set {found.name}` replaces its value and keeps the gateway",
        )
    return put(found.name, value, url=url)


def _gateway_in_environment(secret: str) -> str | None:
    named = bindings.gateway_in_environment(secret)
    return str(named[1]) if named else None


@forwarded("secrets.grant", via="grant_secrets")
def grant(name: str | None, secrets: Sequence[str]) -> None:
    """Commands that start from now on have the placeholders. A rule must still allow each request."""
    from sbx.policy import store as rules

    wanted = [grants.grantable(each)[0] for each in secrets]
    sandbox = sandboxes.reserve(name)
    try:
        for secret in wanted:
            grants.grant(sandbox, secret.name)
            events.notice(
                f'"{sandbox.name}" may use secret "{secret.name}", as ${secret.binding.variables[0]}'
            )
    finally:
        client.reload(sandbox)
    # A grant opens no host, which would otherwise come as a surprise.
    policy = rules.load(sandbox)
    for secret in wanted:
        places = [each.rpartition(":") for each in secret.binding.hosts if not {"*", "{"} & set(each)]
        decisions = [
            policy.decide(Request(Host(host), int(port), has_secret=True)) for host, _, port in places
        ]
        if decisions and all(each.effect == "deny" for each in decisions):
            events.notice(f"no rule allows {decisions[0].request} yet: {decisions[0].hint}")


@forwarded("secrets.revoke", via="revoke_secrets")
def revoke(name: str | None, secrets: Sequence[str]) -> None:
    """Requests and WebSockets that use them are cut off."""
    sandbox = following.for_revoking(name)
    revoked = [each for each in secrets if grants.revoke_by_hand(sandbox, each)]
    client.reload(sandbox)
    for each in revoked:
        note(sandbox, "secret", event="revoked", secret=each)
        events.notice(f'"{sandbox.name}" may no longer use secret "{each}"')
    for each in secrets:
        if each not in revoked:
            raise NotFoundError(
                f'secret "{each}" is not granted to "{sandbox.name}"', "`sbx secret ls` lists the grants"
            )


@local_only("Signing in the sandbox", "`sbx pull --sign` signs its commits here")
def grant_signing(name: str | None, key: str | None = None) -> str:
    """Returns the public key. Without `key` it is the one in the user's own git settings."""
    sandbox = sandboxes.require(name)
    if key is None:
        settings = dict(git.Git("/dev/null").settings())
        if settings.get("gpg.format") != "ssh" or not (key := settings.get("user.signingkey")):
            raise UsageError(
                "your git settings name no ssh key for signing", "sbx sign grant ~/.ssh/id_ed25519.pub"
            )
    granted = grants.SigningGrant.for_key(key)
    if granted.path and any(below(granted.path, str(folder)) is not None for folder in writable_folders()):
        raise UsageError(
            f"{granted.path} is in a folder that a sandbox can write to", "move the key to ~/.ssh"
        )
    granted.apply(sandbox)
    client.reload(sandbox)
    return str(granted.public_key)


@local_only("Signing in the sandbox", "`sbx pull --sign` signs its commits here")
def revoke_signing(name: str | None) -> None:
    sandbox = sandboxes.require(name)
    grants.SigningGrant().apply(sandbox)
    client.reload(sandbox)
