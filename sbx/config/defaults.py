"""The keys that sbx.toml and config.toml share: a value for each flag, and what to run in the guest."""

import re
from typing import Any, ClassVar, TypeVar

import msgspec

from sbx.base.units import checked_name, parse_port
from sbx.config.options import Options
from sbx.config.reader import checking, require

L = TypeVar("L", bound=Options)

_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(:[a-z0-9]+)?(=[A-Za-z0-9.+:~-]+)?")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def check_packages(packages: list[str]) -> None:
    for at, name in enumerate(packages):
        message = f"{name!r} is not the name of a Debian package"
        require(_PACKAGE.fullmatch(name), ("packages", at), message, "give one name in each item")


class Defaults(Options, kw_only=True, forbid_unknown_fields=True):
    """Values in `env` are literal. Unlike `-e NAME`, a file cannot take a variable from the host."""

    # As a flag may be given once or many times, a key takes one value or a list.
    ONE_OR_MANY: ClassVar[bool] = True

    # Short for `workspace = "clone"`.
    clone: bool = False
    # Debian packages to install in the guest.
    packages: list[str] = []
    # Commands to run once in the guest, in order.
    setup: list[str] = []
    # Commands to run in the guest at each boot.
    start: list[str] = []

    def __post_init__(self) -> None:
        if self.clone:
            agrees = self.workspace in (None, "clone")
            require(agrees, "clone", "clone = true contradicts workspace", "keep one of the two")
            self.workspace, self.clone = "clone", False
        both = self.devcontainer and self.from_
        require(not both, "from", "from contradicts devcontainer = true", "keep one of the two")
        enough = self.cpus is None or 1 <= self.cpus <= 1024
        require(enough, "cpus", "cpus must be at least 1, and at most 1024", "correct it, or remove the line")
        check_packages(self.packages)
        for name in self.env:
            valid = VARIABLE.fullmatch(name)
            require(valid, ("env", name), f"{name!r} is not a variable name", "use letters, digits and _")
        for at, text in enumerate(self.publish):
            with checking("publish", at):
                parse_port(text)
        for key in ("agent", "image"):
            if getattr(self, key) is not None:
                with checking(key):
                    checked_name(getattr(self, key), key)


def layered(kind: type[L], *layers: Options) -> L:
    """Later layers win. Lists and `env` add up, except `preset`: "locked" must undo an earlier "open"."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in msgspec.structs.asdict(layer).items():
            if key not in kind.__struct_fields__ or value is None or value == []:
                continue
            if isinstance(value, dict):
                value = merged.get(key, {}) | value
            elif isinstance(value, list) and key != "preset":
                earlier = merged.get(key, [])
                value = earlier + [each for each in value if each not in earlier]
            merged[key] = value
        if layer.from_ or layer.devcontainer is not None:  # one choice, in two keys
            merged |= {"from_": layer.from_, "devcontainer": layer.devcontainer}
    return kind(**merged)
