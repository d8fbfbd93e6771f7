"""Following the user's choice of a model's provider, or refusing to start: code must not go to another."""

import re
from collections.abc import Iterator
from pathlib import Path

from sbx.agents.access import Access, is_on
from sbx.agents.host_settings import HostSettings, matches
from sbx.agents.profile import Profile
from sbx.agents.records import Prepared
from sbx.errors import SbxError
from sbx.secrets import gateways
from sbx.secrets.gateways import Gateway
from sbx.secrets.services import known_services
from sbx.secrets.store import Secret
from sbx.text import one_line

_OFF = ("", "0", "false", "no", "off")


def copied(agent: Profile) -> list[str]:
    """The variables that may pass from the host into a sandbox, or choose a way."""
    names = [*agent.from_host]
    for each in filter(None, [*agent.keys.values(), agent.login]):
        names += [*each.from_host, *each.switches, *each.synonyms.values(), *filter(None, [each.unless])]
        names += [name for group in each.variants.values() for name in group]
    return names


def _url_variables(key: str, access: Access) -> list[str]:
    service = known_services().get(key)
    return [*(service.url_from if service else ()), *(access.gateway.named_by if access.gateway else ())]


def check(name: str, agent: Profile, host: HostSettings, prepared: Prepared, project: Path | None) -> None:
    """Raises if a setting on the host would send the agent elsewhere than `prepared` does."""
    access, provider = agent.keys.get(prepared.key or "") or Access(), agent.provider
    urls = [variable for key, each in agent.keys.items() for variable in _url_variables(key, each)]
    followed = [*copied(agent), *urls, *provider.harmless]
    for variable, value in host.matching([*provider.variables, *access.refuses]).items():
        if not (value.lower() in _OFF or matches(variable, followed) or access.env.get(variable) == value):
            raise _not_followed(name, host.place(variable))
    if not prepared.url:
        _check_settings(name, agent, host)
    if project and provider.project_files:
        # In a monorepo, the agent also reads the settings of the package that it is started in.
        here = Path.cwd()
        for folder in {project, *(each for each in (here, *here.parents) if each.is_relative_to(project))}:
            _check_project(name, agent, host, prepared, HostSettings(agent, folder))


def _check_settings(name: str, agent: Profile, host: HostSettings, profile: str = "") -> None:
    for file, expected in agent.provider.settings.items():
        for key, values in expected.items():
            for path, found, value in host.settings(file, [key], profile):
                if not matches(value, values) and (not profile or "{profile}" in file + key):
                    raise _not_followed(name, one_line(f"{found} = {value!r} in {path}", 300))


def check_arguments(name: str, agent: Profile, host: HostSettings, args: list[str]) -> None:
    """The guest lacks the host's profiles, and the agent would go on without the one that they name."""
    for flag in agent.provider.profile_flags:
        for word, following in zip(args, [*args[1:], ""], strict=False):
            joined = word.removeprefix(flag).removeprefix("=") if word.startswith(flag) else ""
            if re.fullmatch(r"[\w.-]+", profile := following if word == flag else joined):
                _check_settings(name, agent, host, profile)


def _not_followed(name: str, what: str) -> SbxError:
    return SbxError(
        f"{what} chooses where {name} sends your code, and sbx cannot follow it",
        "unset it to use the usual provider; docs/models.md lists those that sbx can use",
    )


def _check_project(
    name: str, agent: Profile, host: HostSettings, prepared: Prepared, in_project: HostSettings
) -> None:
    """A repository, or the guest, may have written these files, so they get no say in where a key goes."""
    access, provider = agent.keys.get(prepared.key or "") or Access(), agent.provider
    placed = [each for each in access.from_host if f"{{{each}}}" in repr(access.model)]
    choosing = [*provider.variables, *access.refuses, *placed, *filter(None, [provider.headers])]
    for variable, value in in_project.variables.items():
        if in_project.files.get(variable) == host.files.get(variable):
            continue
        if not matches(variable, choosing) or matches(variable, provider.harmless):
            continue
        used = host.get(variable) or prepared.settings.get(variable, "")
        if _meaning(value) != _meaning(used) and _meaning(value) != prepared.url:
            raise SbxError(
                f"{in_project.place(variable)} chooses where {name} sends your code, which only you may do",
                f"if you want that, set {one_line(variable, 80)} to the same value in your shell; if not, "
                "remove it from that file",
            )


def _meaning(value: str) -> str:
    return "1" if is_on(value) else "" if value.lower() in _OFF else value.rstrip("/")


def named_gateways(key: str, access: Access, host: HostSettings) -> Iterator[tuple[str, Gateway]]:
    """Each gateway that the host names for that key, after the place that does."""
    service = known_services().get(key)
    for variable in _url_variables(key, access):
        if value := host.get(variable):
            template = service.url_from.get(variable) if service else None
            gateway = Gateway.at((template or "{}").replace("{}", value), host.place(variable))
            # The credentials of a cloud cover its private endpoints too, which the requests must then use.
            if not template or gateways.unless_usual(key, gateway):
                yield str(host.files.get(variable, f"${variable}")), gateway
    for file, keys in access.gateway.named_in.items() if access.gateway else ():
        for path, _, url in host.settings(file, keys):
            if named := gateways.unless_usual(key, Gateway.at(url, f"the base URL in {path}")):
                yield str(path), named


def gateway_for(name: str, access: Access, secret: Secret, host: HostSettings) -> Gateway | None:
    """A key goes only where the user has said, so a gateway that the key is not bound to is an error."""
    bound = gateways.unless_usual(secret.name, Gateway.at(secret.binding.url)) if secret.binding.url else None
    if bound and not access.gateway:
        raise SbxError(
            f'the profile of {name} cannot use a gateway for "{secret.name}"',
            "docs/agents.md says how a profile names one",
        )
    if secret.binding.url and secret.is_stored:
        return bound
    named = list(named_gateways(secret.name, access, host))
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


def check_aws_profile(secret: Secret, host: HostSettings) -> None:
    """Another profile may be another account."""
    wanted = host.get("AWS_PROFILE") if "AWS_PROFILE" in host.files else None
    if secret.aws_profile and wanted and wanted != secret.aws_profile:
        raise SbxError(
            f'{host.place("AWS_PROFILE")} names another profile than the secret "{secret.name}" uses',
            f"sbx secret set {secret.name} --aws-profile {one_line(wanted, 128)}",
        )


def settings(
    name: str, agent: Profile, access: Access, host: HostSettings, earlier: dict[str, str]
) -> dict[str, str]:
    """The variables for the guest. One that the host no longer sets keeps its earlier value."""
    variants = [name for group in access.variants.values() for name in group]
    patterns = [*agent.from_host, *access.from_host, *variants]
    found = {variable: value for variable, value in earlier.items() if matches(variable, patterns)}
    found |= {variable: host.get(other) for variable, other in access.synonyms.items() if host.get(other)}
    found = access.from_host | found | host.matching(patterns)
    for variable, value in found.items():
        in_rule = f"{{{variable}}}" in repr(access.model) or matches(variable, variants)
        if in_rule and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]{0,62}", value):
            problem = f"is {one_line(value, 80)!r}, which is no name" if value else "is not set"
            raise SbxError(f"{name} needs ${variable}, which {problem}", "set it as you would on the host")
    switches = access.switched_on(host.variables) or access.switched_on(earlier)
    return {variable: value for variable, value in found.items() if value} | switches
