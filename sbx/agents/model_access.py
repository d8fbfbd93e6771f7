"""Choosing how an agent reaches its model: with which key or login, where, and under which rules.

sbx follows the provider that the user chose on the host, or refuses to start: code must not go to another.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from sbx.agents import profile, records
from sbx.agents.personal import HostSettings, matches
from sbx.agents.profile import Access, Login, Profile, filled_rules, is_on
from sbx.agents.records import Prepared
from sbx.base import events
from sbx.base.errors import NoKeyError, SbxError
from sbx.base.text import one_line
from sbx.policy.rules import RuleSpec
from sbx.policy.store import set_rules
from sbx.sandbox import following, remotes
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Spec
from sbx.secrets import bindings, grants, logins, store
from sbx.secrets.bindings import Gateway, known_services
from sbx.secrets.logins import GuestLogins
from sbx.secrets.store import Secret

_OFF = ("", "0", "false", "no", "off")


def copied_provider_settings(agent: Profile) -> list[str]:
    """The variables that may pass from the host into a sandbox, or choose a way."""
    names = [*agent.from_host]
    for each in filter(None, [*agent.keys.values(), agent.login]):
        names += [*each.from_host, *each.switches, *each.synonyms.values(), *filter(None, [each.unless])]
        names += [name for group in each.variants.values() for name in group]
    return names


def _url_variables(key: str, access: Access) -> list[str]:
    service = known_services().get(key)
    return [*(service.url_from if service else ()), *(access.gateway.named_by if access.gateway else ())]


def check_provider(
    name: str, agent: Profile, host: HostSettings, prepared: Prepared, project: Path | None
) -> None:
    """Raises if a setting on the host would send the agent elsewhere than `prepared` does."""
    access, provider = agent.keys.get(prepared.key or "") or Access(), agent.provider
    urls = [variable for key, each in agent.keys.items() for variable in _url_variables(key, each)]
    followed = [*copied_provider_settings(agent), *urls, *provider.harmless]
    for variable, value in host.matching([*provider.variables, *access.refuses]).items():
        if not (value.lower() in _OFF or matches(variable, followed) or access.env.get(variable) == value):
            raise _not_followed(name, host.place(variable))
    if not prepared.url:
        _check_settings(name, agent, host)
    if project and provider.project_files:
        # In a monorepo, the agent also reads the settings of the package that it is started in.
        here = Path.cwd()
        for folder in {project, *(each for each in (here, *here.parents) if each.is_relative_to(project))}:
            _check_project(name, agent, host, prepared, folder)


def _check_settings(name: str, agent: Profile, host: HostSettings, profile: str = "") -> None:
    for file, expected in agent.provider.settings.items():
        for key, values in expected.items():
            for path, found, value in host.settings(file, [key], profile):
                if not matches(value, values) and (not profile or "{profile}" in file + key):
                    raise _not_followed(name, one_line(f"{found} = {value!r} in {path}", 300))


def check_provider_arguments(name: str, agent: Profile, host: HostSettings, args: list[str]) -> None:
    """The guest lacks the host's profiles, and the agent would go on without the one that they name."""
    for flag in agent.provider.profile_flags:
        for word, after in zip(args, [*args[1:], ""], strict=False):
            joined = word.removeprefix(flag).removeprefix("=") if word.startswith(flag) else ""
            if re.fullmatch(r"[\w.-]+", profile := after if word == flag else joined):
                _check_settings(name, agent, host, profile)


def _not_followed(name: str, what: str) -> SbxError:
    return SbxError(
        f"{what} chooses where {name} sends your code, and sbx cannot follow it",
        "unset it to use the usual provider; docs/models.md lists those that sbx can use",
    )


def _check_project(name: str, agent: Profile, host: HostSettings, prepared: Prepared, folder: Path) -> None:
    """A repository, or the guest, may have written these files, so they get no say in where a key goes."""
    access, provider = agent.keys.get(prepared.key or "") or Access(), agent.provider
    placed = [each for each in access.from_host if f"{{{each}}}" in repr(access.model)]
    choosing = [*provider.variables, *access.refuses, *placed, *filter(None, [provider.headers])]
    in_project = HostSettings(agent, folder)
    for variable, value in in_project.variables.items():
        if in_project.files.get(variable) == host.files.get(variable):
            continue
        if not matches(variable, choosing) or matches(variable, provider.harmless):
            continue
        used = host.get(variable) or prepared.settings.get(variable, "")
        if _normalized(value) != _normalized(used) and _normalized(value) != prepared.url:
            raise SbxError(
                f"{in_project.place(variable)} chooses where {name} sends your code, which only you may do",
                f"if you want that, set {one_line(variable, 80)} to the same value in your shell; if not, "
                "remove it from that file",
            )


def _normalized(value: str) -> str:
    return "1" if is_on(value) else "" if value.lower() in _OFF else value.rstrip("/")


def _named_gateways(key: str, access: Access, host: HostSettings) -> Iterator[tuple[str, Gateway]]:
    """Each gateway that the host names for that key, after the place that does."""
    service = known_services().get(key)
    for variable in _url_variables(key, access):
        if value := host.get(variable):
            template = service.url_from.get(variable) if service else None
            gateway = Gateway.at((template or "{}").replace("{}", value), host.place(variable))
            # The credentials of a cloud cover its private endpoints too, which the requests must then use.
            if not template or bindings.unless_usual(key, gateway):
                yield str(host.files.get(variable, f"${variable}")), gateway
    for file, keys in access.gateway.named_in.items() if access.gateway else ():
        for path, _, url in host.settings(file, keys):
            if named := bindings.unless_usual(key, Gateway.at(url, f"the base URL in {path}")):
                yield str(path), named


def _gateway_for(name: str, access: Access, secret: Secret, host: HostSettings) -> Gateway | None:
    """A key goes only where the user has said, so a gateway that the key is not bound to is an error."""
    bound = bindings.unless_usual(secret.name, Gateway.at(secret.binding.url)) if secret.binding.url else None
    if bound and not access.gateway:
        raise SbxError(
            f'the profile of {name} cannot use a gateway for "{secret.name}"',
            "docs/agents.md says how a profile names one",
        )
    if secret.binding.url and secret.is_stored:
        return bound
    named = list(_named_gateways(secret.name, access, host))
    for place, gateway in named:
        if not (secret.binding.covers(gateway.host, gateway.port) and access.gateway):
            store_it = f"sbx secret set {secret.name}{' --keep-value' * secret.is_stored} --url"
            usual = secret.binding.hosts[0].replace("{region}", "REGION")
            raise SbxError(
                f'{place} names the gateway {gateway}, but the key "{secret.name}" is not bound to it',
                f"if the key is the gateway's, `{store_it} {gateway}`; if not, "
                + ("unset that" if "*" in usual else f"`{store_it} https://{usual}`"),
            )
    return named[-1][1] if named else bound


def host_settings(sandbox: SandboxRecord, agent: Profile) -> HostSettings:
    """For a client on another machine, that client has read its own files."""
    return HostSettings(agent, with_files=not remotes.client_folder(sandbox.project))


def choose(sandbox: SandboxRecord, name: str, agent: Profile, spec: Spec) -> Prepared:
    """Raises if the agent needs a key and there is none, or if the host chooses another provider."""
    if not agent.keys and not agent.login:
        return Prepared()
    choice = _Choice(sandbox, name, agent, spec)
    prepared = choice.login_by_flag() if sandbox.auth == "login" else choice.best()
    if prepared.key and prepared.key not in spec.secret and grants.is_withheld(sandbox, prepared.key):
        raise SbxError(
            f'{name} needs "{prepared.key}", which you revoked for this project and so for its tasks',
            f"`sbx run {name}` in the project's own folder grants it again; or pass --secret",
        )
    if spec.auth != "login":  # only the flag itself, not the memory of it, overrules the host's settings
        has_project = sandbox.workspace != "none" and not remotes.client_folder(sandbox.project)
        check_provider(name, agent, choice.host, prepared, Path(sandbox.project) if has_project else None)
    return replace(prepared, headers=choice.host.headers()[0])


def _in_project(sandbox: SandboxRecord, name: str) -> Prepared:
    """How that agent reaches its model in the sandbox of a task's project, unless its key was revoked."""
    if not ((leader := following.leader(sandbox)) and (found := records.prepared(leader).get(name))):
        return Prepared()
    if records.signs_in(leader, found):
        return replace(found, signs_in=True)
    return found if found.key and grants.placeholder(leader, found.key) else Prepared()


def warn_of_other_account(sandbox: SandboxRecord, name: str, prepared: Prepared) -> None:
    if prepared.key and name not in records.prepared(sandbox) and _in_project(sandbox, name).signs_in:
        events.notice(
            f'{name} uses "{prepared.key}" in this task, since the login in the project\'s sandbox cannot be '
            "copied. With --auth login it signs in by itself."
        )


class _Choice:
    def __init__(self, sandbox: SandboxRecord, name: str, agent: Profile, spec: Spec) -> None:
        self._sandbox, self._name, self._agent, self._spec = sandbox, name, agent, spec
        self._projects = _in_project(sandbox, name)
        self._earlier = records.prepared(sandbox).get(name, self._projects)
        self.host = host_settings(sandbox, agent)
        self._usual = [key for key, access in agent.keys.items() if not access.switches]
        is_local = not remotes.client_folder(sandbox.project)
        self._shared = agent.login and agent.login.shared and is_local and logins.find_shared(name)

    def login_by_flag(self) -> Prepared:
        name, login = self._name, self._agent.login
        if login is None:
            raise SbxError(
                f"{name} cannot sign in by itself, and this sandbox uses --auth login",
                f"give it a sandbox of its own: sbx run {name} --name {name} --auth key",
            )
        if self._spec.auth != "login":
            self._refuse_other_provider()
        return self._with_login(login, in_guest=self._spec.sign_in or not self._shared)

    def best(self) -> Prepared:
        spec, earlier, login = self._spec, self._earlier, self._agent.login
        if spec.sign_in and login:
            if not spec.is_builder:
                self._refuse_other_provider()
            return self._with_login(login, in_guest=True)
        if cloud := self._cloud():
            return self._with_key(cloud)
        if asked := _first_available(*(each for each in spec.secret if each in self._usual)):
            return self._with_key(asked, chosen=True)
        # The key that this shell holds for a gateway is the one that the agent would use on the host.
        for is_for_gateway in (_is_for_gateway, self._is_bound_to_named_gateway):
            if key := _first_available(*filter(is_for_gateway, self._usual)):
                return self._with_key(key)
        held = [each.secret.name for each in grants.granted(self._sandbox)]
        kept = self._kept([*held, *filter(None, [self._projects.key])])
        if kept and not _first_available(kept):
            if self._agent.keys[kept].switches:  # a sandbox keeps its cloud, and never falls back
                raise store.missing(kept)
            kept = None
        wants_key = (spec.auth == "key" and not spec.takes_login) or (kept and earlier.chosen)
        is_elsewhere = (kept and (earlier.url or kept not in self._usual)) or self._named_gateway()
        has_own = earlier.signs_in and bool(GuestLogins.of(self._sandbox).digests.get(self._name))
        if login and (has_own or self._shared) and not (wants_key or is_elsewhere):
            return self._with_login(login, in_guest=not self._shared)
        if key := _first_available(kept, *(each for each in held if each in self._usual), *self._usual):
            return self._with_key(key, chosen=bool(wants_key))
        if not self._agent.keys:
            return Prepared()
        raise self._no_key()

    def _is_bound_to_named_gateway(self, key: str) -> bool:
        secret, named = store.find(key), self._named_gateway()
        return bool(secret and named and secret.is_stored and secret.binding.url == str(named[1]))

    def _kept(self, held: list[str]) -> str | None:
        key = self._earlier.key
        if not key or key not in held or key not in self._agent.keys:
            return None
        # If the host set one that is on, the cloud would be chosen already.
        was_on = self._agent.keys[key].switched_on(self._earlier.settings)
        return None if any(map(self.host.get, was_on)) else key

    def _cloud(self) -> str | None:
        keys, values = self._agent.keys, self.host.variables
        chosen = [key for key, access in keys.items() if access.switched_on(values)]
        if not chosen:
            return None
        ways = [key for key in chosen if keys[key].switches == keys[chosen[0]].switches]
        ways = [key for key in ways if not is_on(values.get(keys[key].unless or ""))] or ways
        if key := _first_available(*(each for each in self._spec.secret if each in ways), *ways):
            return key
        error = store.missing(ways[-1])
        error.hint = ", or ".join(f"`{store.command_to_set(each)}`" for each in reversed(ways))
        raise error

    def _named_gateway(self) -> tuple[str, Gateway] | None:
        if not self._usual:
            return None
        return next(_named_gateways(self._usual[0], self._agent.keys[self._usual[0]], self.host), None)

    def _refuse_other_provider(self) -> None:
        ways = self._agent.keys.values()
        places = [self.host.place(name) for each in ways for name in each.switched_on(self.host.variables)]
        if not places and (named := self._named_gateway()):
            places = [named[0]]
        if places:
            raise SbxError(
                f"{places[0]} sends {self._name} to another provider than a login is for",
                f"unset it; or run {self._name} with --auth key to follow it, or --auth login to ignore it",
            )

    def _with_login(self, login: Login, *, in_guest: bool) -> Prepared:
        key = None if in_guest else logins.shared_name(self._name)
        return Prepared(key=key, signs_in=in_guest, settings=self._settings(login, key, {}))

    def _with_key(self, key: str, *, chosen: bool = False) -> Prepared:
        secret, access = grants.grantable(key, use_environment=True)[0], self._agent.keys[key]
        wanted = self.host.get("AWS_PROFILE") if "AWS_PROFILE" in self.host.files else None
        if secret.aws_profile and wanted and wanted != secret.aws_profile:  # it may be another account
            place = self.host.place("AWS_PROFILE")
            raise SbxError(
                f'{place} names another profile than the secret "{secret.name}" uses',
                f"sbx secret set {secret.name} --aws-profile {one_line(wanted, 128)}",
            )
        gateway = _gateway_for(self._name, access, secret, self.host)
        settings = self._settings(access, key, secret.binding.env)
        return Prepared(key=key, chosen=chosen, url=gateway and str(gateway), settings=settings)

    def _settings(self, access: Access, key: str | None, defaults: dict[str, str]) -> dict[str, str]:
        """The variables for the guest. One that the host no longer sets keeps its earlier value."""
        host, earlier = self.host, defaults | (self._earlier.settings if key == self._earlier.key else {})
        variants = [name for group in access.variants.values() for name in group]
        patterns = [*self._agent.from_host, *access.from_host, *variants]
        found = {variable: value for variable, value in earlier.items() if matches(variable, patterns)}
        found |= {variable: host.get(other) for variable, other in access.synonyms.items() if host.get(other)}
        found = access.from_host | found | host.matching(patterns)
        for variable, value in found.items():
            in_rule = f"{{{variable}}}" in repr(access.model) or matches(variable, variants)
            if in_rule and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]{0,62}", value):
                problem = f"is {one_line(value, 80)!r}, which is no name" if value else "is not set"
                raise SbxError(
                    f"{self._name} needs ${variable}, which {problem}", "set it as you would on the host"
                )
        switches = access.switched_on(host.variables) or access.switched_on(earlier)
        return {variable: value for variable, value in found.items() if value} | switches

    def _no_key(self) -> SbxError:
        name, login = self._name, self._agent.login
        first, *others = self._usual or self._agent.keys
        known = store.find(first)
        ways = [f"`sbx secret set {first}`" + (f" (or {', '.join(others)})" if others else "")]
        ways += [f"set {known.binding.variables[0]}"] if known and known.binding.variables else []
        if named := self._named_gateway():
            hint = f"sbx secret set {first} --url {named[1]}"
            return SbxError(f"{name} needs a key for the gateway that {named[0]} names", hint)
        message, hint = f"{name} needs an API key, and none is stored", ", or ".join(ways)
        if not login or (self._spec.auth == "key" and not self._spec.takes_login):
            return SbxError(message, hint)
        if self._sandbox.task and not login.shared:
            return SbxError(
                f"{name} has no key, and a login in another sandbox cannot be copied to a task",
                f"{hint}; or pass --auth login, to sign in within this task. {login.advice}".strip(),
            )
        if self._spec.takes_login and not login.shared:  # an attempt cannot sign in
            return SbxError(message, f"{hint}. {login.advice}".strip())
        ways.append(f"`sbx login {name}` to use a subscription")
        error = NoKeyError(f"{name} needs an API key or a login, and has neither", ", or ".join(ways))
        error.agent = name
        return error


def _first_available(*keys: str | None) -> str | None:
    return next((each for each in keys if each and grants.is_available(each)), None)


def _is_for_gateway(key: str) -> bool:
    secret = store.find(key)
    return bool(secret and grants.variable_with_value(secret) and bindings.gateway_in_environment(key))


def _model_rules(access: Access, prepared: Prepared) -> list[RuleSpec]:
    if prepared.url and access.gateway:
        gateway = Gateway.at(prepared.url)
        paths = [gateway.path + each for each in access.gateway.paths]
        return [
            RuleSpec(host=gateway.place, method=["GET", "HEAD", "POST"], path=paths, allow_private_ip=True)
        ]
    rules = filled_rules(access.model, prepared.settings)
    for variable, patterns in access.variants.items():
        for name, value in prepared.settings.items():
            if matches(name, patterns):
                rules += filled_rules(access.model, prepared.settings | {variable: value})
    return [each for index, each in enumerate(rules) if each not in rules[:index]]


def authorize(sandbox: SandboxRecord, name: str, agent: Profile, prepared: Prepared) -> list[str]:
    """Set the profile's rules, and grant the key. Returns the hosts of the model."""
    in_guest = records.signs_in(sandbox, prepared)
    login = agent.login if in_guest or prepared.key == logins.shared_name(name) else None
    access = login or agent.keys.get(prepared.key or "") or Access()
    model, allow = _model_rules(access, prepared), [] if prepared.url else access.allow
    allow = [*allow, *(login.sign_in if login and in_guest else ())]
    set_rules(sandbox, f"profile:{name}", allow=allow, model=[*agent.model, *model], login=bool(login))
    if prepared.key:
        grants.grant(sandbox, prepared.key, use_environment=True, agent=name)
    return list(dict.fromkeys(each.host for each in model))


def offer_environment(sandbox: SandboxRecord) -> None:
    """The supervisor may be older than the variable, so it gets the value over its socket."""
    values = {
        secret.name: value
        for secret, _, variable in grants.granted(sandbox)
        if not secret.is_stored and (value := grants.value_in_environment(secret, variable))
    }
    for name in records.prepared(sandbox):
        is_granted = grants.placeholder(sandbox, bindings.headers_name(name))
        if is_granted and (headers := host_settings(sandbox, profile.load(name)).headers()[1]):
            values[bindings.headers_name(name)] = headers
    if values:
        grants.offer_secrets(sandbox, values)
