"""Asks the host user's package clients which registries they use, and gives a guest the same settings.

A client runs in an empty folder, with no workspace on its PATH, so a project cannot influence the result.
"""

import ast
import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomli_w

from sbx.base import paths, process
from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.config import formats
from sbx.config.reader import read_text
from sbx.http.names import classify_address, split_authority
from sbx.http.urlpaths import read_path
from sbx.policy.presets import Registries

_VARIABLES = re.compile(
    r"PIP_.*|NPM_CONFIG_.*|GO(PROXY|SUMDB|ENV|ROOT)|CARGO_(HOME|REGISTRIES_.*_INDEX)", re.I
)
_INHERITED = re.compile(r"HOME|USER|LANG|XDG_.*|DOTNET_ROOT|(PYENV|NVM|ASDF|MISE|VOLTA)_.*")
_PROGRAMS = ("pip3", "pip", "npm", "go", "dotnet", "apt-get")
_CACHE_SECONDS = 24 * 3600


class ClientSettings(Document):
    """URLs without credentials. Empty means that the client is absent or has no such setting."""

    pip_index: str = ""
    pip_extra: list[str] = []
    npm: str = ""
    npm_scopes: dict[str, str] = {}
    # Debian's archive and its security archive.
    apt: list[str] = []
    go_proxy: list[str] = []
    go_sumdb: str = ""
    nuget: list[str] = []
    cargo_mirror: str = ""
    cargo_replaced: str = ""
    cargo_named: dict[str, str] = {}
    cargo_downloads: list[str] = []


def without_credentials(text: object) -> str:
    """An HTTP URL that is safe to write into a client's settings, or "" for anything else."""
    try:
        url = urlsplit(str(text).strip().removeprefix("sparse+"))
    except ValueError:
        return ""
    clean = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    # An '@' in the path may be the end of a password that held a slash.
    fit = re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%+:=/-]*)?", clean)
    return clean if fit and "@" not in url.query + url.fragment else ""


def _urls(texts: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(without_credentials, texts))))


class _ClientRunner:
    def __init__(self, untrusted: Sequence[Path]) -> None:
        self.settings = {key: value for key, value in os.environ.items() if _VARIABLES.fullmatch(key)}
        self.env = {key: value for key, value in os.environ.items() if _INHERITED.fullmatch(key)}
        self.env |= self.settings | {"PATH": process.clean_path(untrusted), "GOTOOLCHAIN": "local"}
        self.env |= dict.fromkeys(("DOTNET_CLI_TELEMETRY_OPTOUT", "DOTNET_NOLOGO"), "1")

        def is_trusted(path: str) -> bool:
            return not any(Path(path).resolve().is_relative_to(top) for top in untrusted)

        found = {name: shutil.which(name, path=self.env["PATH"]) for name in _PROGRAMS}
        self.programs = {name: path for name, path in found.items() if path and is_trusted(path)}
        self._commands = {name: [path] for name, path in self.programs.items()}
        # A stock Ubuntu or Fedora has pip only in virtual environments, which all read the user's settings.
        if is_trusted(sys.prefix):
            self._commands["own pip"] = [sys.executable, "-I", "-m", "pip"]
        self.complete = True

    def ask(self, names: Sequence[str], *args: str) -> str:
        for command in filter(None, map(self._commands.get, names)):
            try:
                done = process.run(
                    [*command, *args], cwd=paths.empty_dir(), env=self.env, timeout=30, check=False
                )
            except (SbxError, OSError):
                self.complete = False
                continue
            if done.returncode == 0:
                return done.stdout.decode(errors="replace")
        return ""

    def fingerprint(self) -> str:
        """A hash of the variables, programs and files that are likely to affect the result."""
        home = Path.home()
        config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
        files = [home / ".npmrc", home / ".pip/pip.conf", config / "pip/pip.conf", config / "go/env"]
        files.append(home / ".nuget/NuGet/NuGet.Config")
        files += map(Path, ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/npmrc", "/etc/apt/sources.list"))
        files += [*sorted(Path("/etc/apt/sources.list.d").glob("*")), paths.config_dir() / "config.toml"]
        files += [Path(value) for _, value in sorted(self.settings.items()) if value.startswith("/")]
        for program in self.programs.values():
            files += [Path(program).parent.parent / name for name in ("pip.conf", "etc/npmrc")]
        digest = hashlib.sha256(json.dumps([self.settings, self.programs], sort_keys=True).encode())
        for file in files:
            with contextlib.suppress(OSError):
                digest.update(file.read_bytes() if file.is_file() else b"")
            digest.update(b"\0")
        return digest.hexdigest()[:32]


def read_pip(listing: str, answers: ClientSettings) -> None:
    settings = dict(line.partition("=")[::2] for line in listing.splitlines())

    def value(key: str) -> list[str]:
        for section in (":env:", "install", "global"):
            with contextlib.suppress(KeyError, ValueError, SyntaxError):
                return _urls(str(ast.literal_eval(settings[f"{section}.{key}"])).split())
        return []

    answers.pip_index = next(iter(value("index-url")), "")
    answers.pip_extra = value("extra-index-url")


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def read_npm(listing: str, answers: ClientSettings) -> None:
    """Parse the plain listing. The JSON one omits a URL that has a password; this one only masks it."""
    for key, value in re.findall(r'^(registry|@[\w.~-]+:registry) = "(.*)"', listing, re.M):
        if (url := without_credentials(value)) and key == "registry":
            answers.npm = url
        elif url:
            answers.npm_scopes[key.partition(":")[0]] = url


def read_go(listing: str, answers: ClientSettings) -> None:
    settings = _json_object(listing)
    proxies = [each for each in re.split("[,|]", settings.get("GOPROXY", "")) if "." in each or ":" in each]
    answers.go_proxy = _urls(each if "://" in each else f"https://{each}" for each in proxies)
    if (words := settings.get("GOSUMDB", "").split()) and words[0] != "off":
        url = words[1] if words[1:] else f"https://{words[0].partition('+')[0]}"
        answers.go_sumdb = without_credentials(url)


def read_cargo(home: Path, answers: ClientSettings) -> None:
    """Stable cargo cannot print its settings, so they are read from its home folder."""
    settings: dict[str, Any] = {}
    for name in ("config.toml", "config"):
        with contextlib.suppress(OSError, ValueError):
            settings = formats.parse_toml(read_text(home / name))
    with contextlib.suppress(AttributeError, TypeError):
        named = {name: table.get("index", "") for name, table in settings.get("registries", {}).items()}
        for key, value in os.environ.items():
            if match := re.fullmatch("CARGO_REGISTRIES_(.+)_INDEX", key):
                named[match[1].lower().replace("_", "-")] = value
        answers.cargo_named = {name: url for name, text in named.items() if (url := _sparse(text))}
        sources = settings.get("source", {})
        for name, table in sources.items():
            # Only the built-in source is replaced without saying where it is.
            if table.keys() == {"replace-with"}:
                stand_in = table["replace-with"]
                index = sources.get(stand_in, {}).get("registry") or named.get(stand_in, "")
                answers.cargo_replaced, answers.cargo_mirror = name, _sparse(index)
    indexes = filter(None, [answers.cargo_mirror, *answers.cargo_named.values()])
    answers.cargo_downloads = _urls(url for index in indexes for url in _cargo_downloads(home, index))


def _sparse(index: str) -> str:
    return without_credentials(index) if index.startswith("sparse+") else ""


def _cargo_downloads(home: Path, index: str) -> Iterator[str]:
    """An index's config.json names its download URL, and cargo caches that file."""
    for note in sorted(home.glob("registry/index/*/config.json")):
        with contextlib.suppress(OSError, ValueError):
            if note.parent.name.rpartition("-")[0] == urlsplit(index).hostname:
                yield str(_json_object(note.read_text()).get("dl", "")).partition("{")[0]


def ask_clients(untrusted: Sequence[Path], apt_mirrors: Callable[[], Sequence[str]]) -> ClientSettings:
    """The clients are slow to start, so the result is cached until their settings change."""
    runner = _ClientRunner(untrusted)
    kept = paths.private(paths.cache_dir() / "package-hosts") / f"{runner.fingerprint()}.json"
    for old in kept.parent.glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime >= _CACHE_SECONDS:
                old.unlink()
    try:
        answers = ClientSettings.load(kept)
    except (FileNotFoundError, SbxError):
        answers = _ask_uncached(runner, apt_mirrors)
        if runner.complete:
            answers.save(kept)
    read_cargo(Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"), answers)
    return answers


def _ask_uncached(runner: _ClientRunner, apt_mirrors: Callable[[], Sequence[str]]) -> ClientSettings:
    answers = ClientSettings()
    with ThreadPoolExecutor() as pool:
        pip = pool.submit(runner.ask, ("pip3", "pip", "own pip"), "config", "list")
        npm = pool.submit(runner.ask, ("npm",), "config", "list", "--global", "--no-update-notifier")
        go = pool.submit(runner.ask, ("go",), "env", "-json", "GOPROXY", "GOSUMDB")
        nuget = pool.submit(runner.ask, ("dotnet",), "nuget", "list", "source", "--format", "short")
        answers.apt = list(map(without_credentials, apt_mirrors()))
    # Environment variables apply even if the client is not installed on the host.
    given = {key.lower().replace("_", "-"): value for key, value in runner.settings.items()}
    variables = [f":env:.{key[4:]}={value!r}" for key, value in given.items() if key.startswith("pip-")]
    read_pip("\n".join([*variables, pip.result()]), answers)
    read_npm(f'{npm.result()}\nregistry = "{given.get("npm-config-registry", "")}"', answers)
    read_go(go.result() or json.dumps(runner.settings), answers)
    answers.nuget = _urls(re.findall(r"^E\w* (\S+)", nuget.result(), re.M))  # E marks those that are enabled
    return answers


# Combines the host's settings and the image's defaults into a guest's package hosts and config files.
# The files have the lowest precedence, so a project's own settings win in the guest as they do on the host.

_APT_SOURCES = "/etc/apt/sources.list"
_NOTE = "# sbx writes this file from the settings of the host, and may replace it at any start.\n"


def _reachable(url: str) -> bool:
    try:
        host, _ = split_authority(urlsplit(url).netloc, 443)
    except SbxError:
        return False
    local = host == "localhost" or host.endswith((".localhost", ".sbx.internal"))
    usable = not local and read_path(urlsplit(url).path or "/") is not None
    return usable and (host.address is None or classify_address(host.address) in ("public", "private"))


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
        return _urls(defaults.get(client, []))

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

    cargo: dict[str, Any] = {}
    for name, url in answers.cargo_named.items():
        if usable("cargo", url):
            cargo.setdefault("registries", {})[name] = {"index": f"sparse+{url}"}
    if usable("cargo", answers.cargo_mirror):
        mirror = {"registry": f"sparse+{answers.cargo_mirror}"}
        cargo["source"] = {answers.cargo_replaced: {"replace-with": "host"}, "host": mirror}
    if cargo:
        usable("cargo", *answers.cargo_downloads)
        # cargo looks for settings in every folder above the project.
        chosen.files["/.cargo/config.toml"] = tomli_w.dumps(cargo)
    chosen.files = {path: _NOTE + text for path, text in chosen.files.items()}
    return chosen


def _pip_files(index: list[str], extra: list[str]) -> dict[str, str]:
    plain = [urlsplit(url).netloc for url in index + extra if url.startswith("http:")]
    settings = {"index-url": index, "extra-index-url": extra, "trusted-host": plain}
    pip = "".join(f"{key} = {' '.join(values)}\n" for key, values in settings.items() if values)
    indexes: list[object] = [{"url": url} for url in extra]
    indexes += [{"url": url, "default": True} for url in index]
    return {"/etc/xdg/pip/pip.conf": f"[global]\n{pip}", "/etc/uv/uv.toml": tomli_w.dumps({"index": indexes})}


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
