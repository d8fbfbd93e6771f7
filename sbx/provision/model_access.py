"""Choosing how an agent reaches its model: with which key, through which gateway, under which rules."""

import os
import re
from collections.abc import Iterator, Sequence

from sbx.agents import records, settings_file
from sbx.agents.profile import Access, Profile, filled_rules
from sbx.agents.records import Prepared
from sbx.errors import SbxError
from sbx.policy.rules import RuleSpec
from sbx.provision.rules import set_rules
from sbx.secrets import gateways, grants, store
from sbx.secrets.gateways import Gateway
from sbx.secrets.store import Secret
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line


def choose(sandbox: SandboxRecord, name: str, agent: Profile, asked: Sequence[str]) -> Prepared:
    """`asked` holds the secrets that the command names. Raises if the agent needs a key and there is none."""
    earlier = records.prepared(sandbox).get(name, Prepared())
    if not agent.keys:
        return Prepared()
    if sandbox.auth == "login":
        if agent.login is None:
            raise SbxError(
                f"{name} cannot sign in by itself, and this sandbox uses --auth login",
                f"give it a sandbox of its own: sbx run {name} --name {name} --auth key",
            )
        return Prepared(settings=_settings(name, agent, agent.login, earlier.settings))
    key = _key(sandbox, name, agent, asked, earlier.key)
    secret, access = grants.grantable(key, use_environment=True)[0], agent.keys[key]
    gateway = _gateway(name, agent, access, secret)
    settings = _settings(
        name, agent, access, secret.binding.env | (earlier.settings if key == earlier.key else {})
    )
    return Prepared(key=key, url=str(gateway) if gateway else None, settings=settings)


def _key(sandbox: SandboxRecord, name: str, agent: Profile, asked: Sequence[str], earlier: str | None) -> str:
    for key, access in agent.keys.items():
        if os.environ.get(access.when or "", "").strip().lower() in ("1", "true", "yes", "on"):
            return key
    held = [each.secret.name for each in grants.granted(sandbox)]
    usual = [key for key, access in agent.keys.items() if not access.when]
    # The key that this shell holds for a gateway is the one that the agent would use on the host.
    for_gateway = [key for key in usual if _is_in_environment(key) and gateways.in_environment(key)]
    kept = [earlier] if earlier in held and earlier in agent.keys else []
    for key in (*(each for each in asked if each in usual), *for_gateway, *kept, *held, *usual):
        if key and (key in usual or key in kept) and grants.is_available(key):
            return key
    first, *others = usual or agent.keys
    known = store.find(first)
    ways = [f"`sbx secret set {first}`" + (f" (or {', '.join(others)})" if others else "")]
    ways += [f"set {known.binding.variables[0]}"] if known else []
    ways += ["pass --auth login to use a subscription"] if agent.login else []
    raise SbxError(f"{name} needs an API key, and none is stored", ", or ".join(ways))


def _is_in_environment(key: str) -> bool:
    secret = store.find(key)
    return bool(secret and grants.variable_with_value(secret))


def _gateway(name: str, agent: Profile, access: Access, secret: Secret) -> Gateway | None:
    """A key goes only where the user has said, so a gateway that the key is not bound to is an error."""
    if secret.binding.url:
        gateway = gateways.unless_usual(secret.name, Gateway.at(secret.binding.url))
        if gateway and not access.gateway:
            raise SbxError(
                f'the profile of {name} cannot use a gateway for "{secret.name}"',
                "docs/agents.md says how a profile names one",
            )
        return gateway
    for place, gateway in _named_on_host(agent, access, secret.name):
        if secret.binding.covers(gateway.host, gateway.port) and access.gateway:
            return gateway
        store_it = f"sbx secret set {secret.name}{' --keep-value' * secret.is_stored} --url"
        raise SbxError(
            f'{place} names the gateway {gateway}, but the key "{secret.name}" is not bound to it',
            f"if the key is the gateway's, `{store_it} {gateway}`; if not, `{store_it} https://{secret.binding.hosts[0]}`",
        )
    return None


def _named_on_host(agent: Profile, access: Access, key: str) -> Iterator[tuple[str, Gateway]]:
    if named := gateways.in_environment(key):
        yield f"${named[0]}", named[1]
    if not (access.gateway and agent.personal):
        return
    from sbx.agents.personal import host_folder

    for file, keys in access.gateway.named_in.items():
        path = host_folder(agent.personal) / file
        try:
            table = settings_file.parse(file, path.read_bytes() if path.is_file() else b"")
        except (OSError, ValueError, RecursionError):  # then the agent on the host cannot read it either
            continue
        values = {
            ".".join(each): value for each, value in settings_file.leaves(table) if isinstance(value, str)
        }
        for url in filter(None, (values.get(settings_file.fill(each, values)) for each in keys)):
            if gateway := gateways.unless_usual(key, Gateway.at(url, f"the base URL in {path}")):
                yield str(path), gateway


def _settings(name: str, agent: Profile, access: Access, earlier: dict[str, str]) -> dict[str, str]:
    found = {}
    for variable, default in (dict.fromkeys(agent.from_host, "") | access.from_host).items():
        value = os.environ.get(variable, "").strip() or earlier.get(variable) or default
        if f"{{{variable}}}" in repr(access.model) and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]{0,62}", value):
            problem = f"is {one_line(value, 80)!r}, which is no name" if value else "is not set"
            raise SbxError(f"{name} needs ${variable}, which {problem}", "set it as you would on the host")
        if value:
            found[variable] = value
    return found


def authorise(sandbox: SandboxRecord, name: str, agent: Profile, prepared: Prepared) -> None:
    """Set the profile's rules, and grant the key."""
    signs_in = sandbox.auth == "login" and agent.login is not None
    access = (agent.login if signs_in else agent.keys.get(prepared.key or "")) or Access()
    model, allow = filled_rules(access.model, prepared.settings), access.allow
    if prepared.url and access.gateway:
        gateway = Gateway.at(prepared.url)
        paths = [gateway.path + each for each in access.gateway.paths]
        model = [
            RuleSpec(host=gateway.place, method=["GET", "HEAD", "POST"], path=paths, allow_private_ip=True)
        ]
        allow = []
    set_rules(sandbox, f"profile:{name}", allow=allow, model=[*agent.model, *model], login=signs_in)
    if prepared.key:
        grants.grant(sandbox, prepared.key, use_environment=True, agent=name)
