"""Asks the host user's package clients which registries they use.

Each runs in an empty folder, with no workspace on its PATH, so that a project cannot influence the result.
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sbx import process
from sbx.config import toml
from sbx.config.reader import read_text
from sbx.errors import SbxError
from sbx.state import paths
from sbx.state.files import Document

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
        found = {name: shutil.which(name, path=self.env["PATH"]) for name in _PROGRAMS}
        self.programs = {
            name: path
            for name, path in found.items()
            if path and not any(Path(path).resolve().is_relative_to(top) for top in untrusted)
        }
        self._commands = {name: [path] for name, path in self.programs.items()}
        # A stock Ubuntu or Fedora has pip only in virtual environments, which all read the user's settings.
        if not any(Path(sys.prefix).resolve().is_relative_to(top) for top in untrusted):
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
        answers.go_sumdb = without_credentials(
            words[1] if words[1:] else f"https://{words[0].partition('+')[0]}"
        )


def read_cargo(home: Path, answers: ClientSettings) -> None:
    """Stable cargo cannot print its settings, so they are read from its home folder."""
    settings: dict[str, Any] = {}
    for name in ("config.toml", "config"):
        with contextlib.suppress(OSError, ValueError):
            settings = toml.loads(read_text(home / name))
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
    try:
        answers = ClientSettings.load(kept) if time.time() - kept.stat().st_mtime < _CACHE_SECONDS else None
    except (FileNotFoundError, SbxError):
        answers = None
    if answers is None:
        answers = _ask_uncached(runner, apt_mirrors)
        for old in kept.parent.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - old.stat().st_mtime > _CACHE_SECONDS:
                    old.unlink()
        if runner.complete:
            answers.save(kept)
    read_cargo(Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"), answers)
    return answers


def _ask_uncached(runner: _ClientRunner, apt_mirrors: Callable[[], Sequence[str]]) -> ClientSettings:
    from concurrent.futures import ThreadPoolExecutor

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
