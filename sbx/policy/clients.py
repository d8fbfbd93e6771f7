"""The default hosts of package clients, as they were read from the clients themselves."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sbx.config.reader import Section, read_toml
from sbx.errors import SbxError
from sbx.policy.rules import Rule, RuleSpec, make_rule
from sbx.state import paths
from sbx.state.files import Document

_MAX_HOSTS = 8
_RETRY_AFTER = 3600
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
    clients: dict[str, Learned] = {}


@functools.cache
def known() -> dict[str, Client]:
    return read_toml(paths.shipped("profiles") / "clients.toml", dict[str, Client])


def path() -> Path:
    return paths.cache_dir() / "client-hosts.json"


def learned() -> dict[str, Learned]:
    try:
        return LearnedHosts.load_or_new(path()).clients
    except SbxError:  # it is only a cache
        return {}


def unlearned(names: Iterable[str], now: float) -> list[str]:
    have = learned()

    def is_current(name: str) -> bool:
        found = have.get(name)
        same = found is not None and found.digest == known()[name].digest
        return bool(found and same and (found.targets or now - found.time < _RETRY_AFTER))

    return [name for name in names if not is_current(name)]


def rules_of(names: Iterable[str], source: str) -> list[Rule]:
    have = learned()
    targets = dict.fromkeys(target for name in names if name in have for target in have[name].targets)
    return [make_rule(RuleSpec(host=target, registry=True), source=source) for target in targets]
