"""Combines the host's settings and the image's defaults into a guest's package hosts and config files.

The files have the lowest precedence, so a project's own settings win in the guest as they do on the host.
"""

from collections.abc import Mapping
from urllib.parse import urlsplit

import tomli_w

from sbx.discovery.clients import ClientSettings, without_credentials
from sbx.errors import SbxError
from sbx.policy.addresses import classify
from sbx.policy.names import split_authority
from sbx.policy.registries import Registries
from sbx.policy.urlpaths import read_path

_APT_SOURCES = "/etc/apt/sources.list"
_NOTE = "# sbx writes this file from the settings of the host, and may replace it at any start.\n"


def _reachable(url: str) -> bool:
    try:
        host, _ = split_authority(urlsplit(url).netloc, 443)
    except SbxError:
        return False
    local = host == "localhost" or host.endswith((".localhost", ".sbx.internal"))
    usable = not local and read_path(urlsplit(url).path or "/") is not None
    return usable and (host.address is None or classify(host.address) in ("public", "private"))


def choose(answers: ClientSettings, defaults: Mapping[str, list[str]], suite: str) -> Registries:
    """`suite` is the guest's Debian release."""
    chosen = Registries(suite=suite)

    def usable(client: str, *urls: str) -> list[str]:
        kept = []
        for url in filter(None, urls):
            if _reachable(url):
                kept.append(url)
            else:
                chosen.warnings.append(f"{client} on this host uses {url}, which a sandbox cannot reach")
        chosen.urls[client] = list(dict.fromkeys(chosen.urls.get(client, []) + kept))
        return kept

    def default(client: str) -> list[str]:
        return [url for url in map(without_credentials, defaults.get(client, [])) if url]

    index, extra = usable("pip", answers.pip_index), usable("pip", *answers.pip_extra)
    # Containers do not get the host's settings, so the defaults stay allowed beside a mirror.
    usable("pip", *default("pip"))
    if index or extra:
        chosen.files |= _pip_files(index, extra)

    registry = usable("npm", answers.npm)
    usable("npm", *default("npm"))
    lines = [f"registry={url}\n" for url in registry if url not in default("npm")]
    lines += [f"{scope}:registry={url}\n" for scope, url in answers.npm_scopes.items() if usable("npm", url)]
    if lines:
        chosen.files["/etc/npmrc"] = "".join(lines)

    usable("apt", *default("apt"))
    main, security = [*answers.apt, "", ""][:2]
    if usable("apt", main) and {main, *usable("apt", security)} - set(default("apt")):
        archives = [(main, suite), (main, f"{suite}-updates"), (security, f"{suite}-security")]
        text = "".join(f"deb {url} {name} main\n" for url, name in archives if url in chosen.urls["apt"])
        chosen.files[_APT_SOURCES] = text

    if proxies := usable("go", *answers.go_proxy):
        chosen.environment["GOPROXY"] = ",".join([*proxies, "direct"])
    usable("go", answers.go_sumdb)
    usable("nuget", *answers.nuget)

    named = {name: url for name, url in answers.cargo_named.items() if usable("cargo", url)}
    if (mirror := usable("cargo", answers.cargo_mirror)) or named:
        usable("cargo", *answers.cargo_downloads)
        # cargo looks for settings in every folder above the project.
        chosen.files["/.cargo/config.toml"] = _cargo_file(answers.cargo_replaced, mirror, named)
    chosen.files = {path: _NOTE + text for path, text in chosen.files.items()}
    return chosen


def _pip_files(index: list[str], extra: list[str]) -> dict[str, str]:
    plain = [urlsplit(url).netloc for url in index + extra if url.startswith("http:")]
    settings = {"index-url": index, "extra-index-url": extra, "trusted-host": plain}
    pip = "".join(f"{key} = {' '.join(values)}\n" for key, values in settings.items() if values)
    indexes: list[object] = [{"url": url} for url in extra]
    indexes += [{"url": url, "default": True} for url in index]
    return {"/etc/xdg/pip/pip.conf": f"[global]\n{pip}", "/etc/uv/uv.toml": tomli_w.dumps({"index": indexes})}


def _cargo_file(replaced: str, mirror: list[str], named: Mapping[str, str]) -> str:
    tables = {
        "registries": {name: {"index": f"sparse+{url}"} for name, url in named.items()},
        "source": {replaced: {"replace-with": "host"}, "host": {"registry": f"sparse+{mirror[0]}"}}
        if mirror
        else {},
    }
    return tomli_w.dumps({name: table for name, table in tables.items() if table})


def default_sources(defaults: Mapping[str, list[str]], suite: str) -> dict[str, str]:
    return choose(ClientSettings(apt=defaults.get("apt", [])), {}, suite).files


def reset_stale_files(
    before: Registries, chosen: Registries, defaults: Mapping[str, list[str]]
) -> Registries:
    """Add to `chosen` what resets the files that an earlier start wrote and that no longer apply."""
    for path in sorted(before.files.keys() - chosen.files.keys()):
        chosen.files[path] = ""
        if path == _APT_SOURCES:
            chosen.files[path] = default_sources(defaults, chosen.suite).get(path, before.files[path])
    return chosen
