"""Presets: named sets of rules, shipped with sbx or in the user's `presets` folder."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sbx.config.reader import BadValueError, Section, located, read_text, read_toml, require
from sbx.errors import SbxError, UsageError
from sbx.policy import clients
from sbx.policy.registries import Registries
from sbx.policy.rules import Rule, RuleSpec, make_rule
from sbx.state import paths

DEFAULT = "packages"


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
            choices = f"choose from {', '.join(clients.known())}"
            require(name in clients.known(), ("clients", at), f"there is no client {name!r}", choices)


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


def discovers(names: Sequence[str]) -> bool:
    return any(preset.discover for preset in expand(names).values())


def _in_file(path: Path, error: BadValueError) -> SbxError:
    return located(read_text(path), error, path)


def clients_of(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for preset in expand(names).values() for name in preset.clients))


def client_variables(names: Sequence[str]) -> dict[str, str]:
    return {key: value for name in clients_of(names) for key, value in clients.known()[name].env.items()}


def rules_of(names: Sequence[str], registries: Registries) -> list[Rule]:
    found = expand(names).items()
    return [rule for name, preset in found for rule in _own_rules(preset, available()[name], registries)]


def rules_in(path: Path, registries: Registries) -> list[Rule]:
    """Those of a file that has the form of a preset, with all that it includes."""
    preset = read_toml(path, Preset)
    return _own_rules(preset, path, registries) + rules_of(preset.include, registries)


def _as_registry(written: str | RuleSpec) -> RuleSpec:
    return replace(RuleSpec(host=written) if isinstance(written, str) else written, registry=True)


def _own_rules(preset: Preset, path: Path, registries: Registries) -> list[Rule]:
    rules, source = [], f"preset:{path.stem}"
    for key in ("allow", "deny", "registry"):
        for at, written in enumerate(getattr(preset, key)):
            try:
                spec = _as_registry(written) if key == "registry" else written
                rules.append(make_rule(spec, source=source, deny=key == "deny"))
            except SbxError as error:
                raise _in_file(path, BadValueError((key, at), error.message, error.hint)) from None
    if preset.discover:
        rules += registries.rules(source)
    return rules + (clients.rules_of(preset.clients, source) if preset.clients else [])


def checked(words: Sequence[str]) -> list[str]:
    """The names, once each of them is known to load."""
    names = list(dict.fromkeys(name.strip() for word in words for name in word.split(",")))
    rules_of(names, Registries())
    if "locked" in names and {"packages", "open"} & set(names):
        raise UsageError(
            "presets add up, so locked would lock nothing beside the others", "choose one of them"
        )
    return names
