"""Reading TOML that people wrote into typed sections."""

import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from sbx.config.units import Duration, Size, parse_duration, parse_size
from sbx.errors import SbxError

T = TypeVar("T")


class Section(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A table in a file that people write."""


def _unit(kind: type, value: object) -> object:
    try:
        return {Size: parse_size, Duration: parse_duration}[kind](str(value))
    except SbxError as error:
        raise ValueError(f"{error.message}: {error.hint}") from None


def read_toml(path: Path, kind: type[T]) -> T:
    """Raises FileNotFoundError when the file is absent."""
    try:
        return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), kind, dec_hook=_unit)
    except (ValueError, msgspec.ValidationError) as error:
        raise SbxError(f"{path}: {error}", "correct the file") from None
