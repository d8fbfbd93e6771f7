"""Presets: named sets of rules, shipped with sbx or in the user's `presets` folder.

No shipped preset names a package registry. Those come from the documents here, which `package_hosts` writes.
"""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from sbx.base import paths
from sbx.base.errors import SbxError, UsageError
from sbx.base.files import Document, SandboxDocument
from sbx.config.reader import Section, located, read_text, read_toml, require
from sbx.http.names import split_authority
from sbx.http.urlpaths import as_glob
from sbx.policy.rules import DOWNLOADS, WEB_PORTS, Rule, RuleSpec, make_rule

DEFAULT = "packages"

_MAX_HOSTS = 8
_PLACE = re.compile(r"((?:[a-z0-9][a-z0-9-]*\.)*([a-z0-9][a-z0-9-]*\.[a-z]{2,}))((?:/\w[\w-]*)*)", re.ASCII)


class Client(Section, kw_only=True):
    """profiles/clients.toml describes the keys."""

    debian: list[str] = []
    npm: str = ""
    pip: str = ""
    file: str
    pattern: str
    domain: bool = False
    env: dict[str, str] = {}

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def targets(self, found: Iterable[str]) -> list[str]:
        """What was found came from a guest, so only plain names count."""
        places = list(filter(None, map(_PLACE.fullmatch, sorted(set(found)))))[:_MAX_HOSTS]
        if not self.domain:
            return [each[0] for each in places]
        hosts = ((host, each[3]) for each in places for host in (each[1], each[2], f"*.{each[2]}"))
        return list(dict.fromkeys(host + path for host, path in hosts))


class Learned(msgspec.Struct):
    digest: str
    time: float
    # Empty if it failed.
    targets: list[str]


class LearnedHosts(Document):
    """The default hosts of package clients, as they were read from the clients themselves."""

    clients: dict[str, Learned] = {}


@functools.cache
def known_clients() -> dict[str, Client]:
    return read_toml(paths.shipped("profiles") / "clients.toml", dict[str, Client])


def learned_path() -> Path:
    return paths.cache_dir() / "client-hosts.json"


def learned_hosts() -> dict[str, Learned]:
    try:
        return LearnedHosts.load_or_new(learned_path()).clients
    except SbxError:  # it is only a cache
        return {}


_NPM_AUDITS = ("/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick")


class Registries(SandboxDocument):
    """Those that a sandbox's package clients use."""

    NAME: ClassVar[str] = "package-hosts.json"

    # By client. They hold no credentials.
    urls: dict[str, list[str]] = {}
    # What the guest needs in order to use the same places.
    environment: dict[str, str] = {}
    files: dict[str, str] = {}
    warnings: list[str] = []
    # The guest's Debian release, which stays the same when sbx moves on to a later one.
    suite: str = ""

    def rules(self, source: str) -> list[Rule]:
        """Whole hosts, since an index and its files seldom share a path."""
        rules = []
        common = Rule(effect="allow", host="", methods=DOWNLOADS, private=True, registry=True, source=source)
        for client, urls in self.urls.items():
            for url in map(urlsplit, urls):
                host, port = split_authority(url.netloc, 443)
                downloads = replace(common, host=str(host), port=None if port in WEB_PORTS else port)
                rules.append(downloads)
                base = as_glob(url.path.rstrip("/"))
                if client == "npm":
                    audits = tuple(base + each for each in _NPM_AUDITS)
                    rules.append(replace(downloads, methods=("POST",), paths=audits))
                if client == "go" and "." in base:  # or it would be read as the host of a module
                    rules.append(replace(downloads, paths=(f"{base}/**",)))
        return list(dict.fromkeys(rules))


class Preset(Section):
    description: str = ""
    include: list[str] = []
    discover: bool = False
    # Package clients whose default hosts are allowed as registries.
    clients: list[str] = []
    allow: list[str | RuleSpec] = []
    registry: list[str | RuleSpec] = []
    deny: list[str | RuleSpec] = []

    def __post_init__(self) -> None:
        for at, name in enumerate(self.clients):
            choices = f"choose from {', '.join(known_clients())}"
            require(name in known_clients(), ("clients", at), f"there is no client {name!r}", choices)


def own_folder() -> Path:
    return paths.config_dir() / "presets"


def available() -> dict[str, Path]:
    """A user's file takes the place of a shipped one of the same name."""
    folders = (paths.shipped("profiles") / "presets", own_folder())
    return {path.stem: path for folder in folders for path in sorted(folder.glob("[!.]*.toml"))}


def read(name: str) -> Preset:
    known = available()
    if name not in known:
        raise UsageError(f"there is no preset {name!r}", f"choose from {', '.join(sorted(known))}")
    return read_toml(known[name], Preset)


def expand(names: Sequence[str]) -> dict[str, Preset]:
    """These presets and all that they include."""
    found: dict[str, Preset] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop(0)) not in found:
            found[name] = read(name)
            waiting += found[name].include
    return found


def clients_of(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for preset in expand(names).values() for name in preset.clients))


def client_variables(names: Sequence[str]) -> dict[str, str]:
    return {key: value for name in clients_of(names) for key, value in known_clients()[name].env.items()}


def rules_of(names: Sequence[str], registries: Registries) -> list[Rule]:
    found = expand(names).items()
    return [rule for name, preset in found for rule in _own_rules(preset, available()[name], registries)]


def rules_in(path: Path, registries: Registries) -> list[Rule]:
    """Those of a file that has the form of a preset, with all that it includes."""
    preset = read_toml(path, Preset)
    return _own_rules(preset, path, registries) + rules_of(preset.include, registries)


def _own_rules(preset: Preset, path: Path, registries: Registries) -> list[Rule]:
    rules, source = [], f"preset:{path.stem}"
    for key in ("allow", "deny", "registry"):
        for at, written in enumerate(getattr(preset, key)):
            spec = RuleSpec(host=written) if isinstance(written, str) else written
            if key == "registry":
                spec = replace(spec, registry=True)
            try:
                rules.append(make_rule(spec, source=source, deny=key == "deny"))
            except SbxError as error:
                raise located(read_text(path), (key, at), error, path) from None
    if preset.discover:
        rules += registries.rules(source)
    learned = learned_hosts() if preset.clients else {}
    found = [learned[name] for name in preset.clients if name in learned]
    targets = dict.fromkeys(target for each in found for target in each.targets)
    return rules + [make_rule(RuleSpec(host=each, registry=True), source=source) for each in targets]


def checked(words: Sequence[str]) -> list[str]:
    """The names, once each of them is known to load."""
    names = list(dict.fromkeys(name.strip() for word in words for name in word.split(",")))
    rules_of(names, Registries())
    if "locked" in names and {"packages", "open"} & set(names):
        raise UsageError(
            "presets add up, so locked would lock nothing beside the others", "choose one of them"
        )
    return names


# The Go modules that a registry may be asked for without a rule for their host.

# No stranger runs these hosts, or can publish a page there that sends Go on to another host.
WELL_KNOWN = frozenset(
    """
    github.com gitlab.com bitbucket.org codeberg.org gopkg.in
    golang.org google.golang.org cloud.google.com firebase.google.com go.googlesource.com cel.dev gocloud.dev
    go.opencensus.io contrib.go.opencensus.io go.starlark.net gvisor.dev
    k8s.io sigs.k8s.io helm.sh istio.io knative.dev oras.land tags.cncf.io go.etcd.io go.opentelemetry.io
    go.uber.org go.mongodb.org go.temporal.io go.yaml.in go.mozilla.org connectrpc.com cuelang.org
    gorm.io entgo.io ariga.io gonum.org modernc.org gotest.tools honnef.co mvdan.cc rsc.io filippo.io
    dario.cat go4.org gomodules.xyz lukechampine.com pgregory.net golang.zx2c4.com tailscale.com
    """.split()  # noqa: SIM905
)


class CommittedModules(SandboxDocument, kw_only=True):
    """Those that the user had committed when the sandbox was made."""

    NAME: ClassVar[str] = "go-modules.json"

    modules: list[str] = []


def is_trusted_module(module: str, committed: tuple[str, ...]) -> bool:
    """To find the module of a package, Go asks for each prefix of its path. So these count too."""
    below = f"{module}/"
    return module.partition("/")[0] in WELL_KNOWN or any(
        below.startswith(f"{each}/") or each.startswith(below) for each in committed
    )
