"""Reading TOML that people wrote into typed sections. Every mistake is reported with its file and line."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sbx.config.units import Duration, Size, parse_duration, parse_size
from sbx.errors import SbxError

T = TypeVar("T")

# The way to a value: the names of tables and keys, and positions in lists.
Keys = tuple[str | int, ...]


class Section(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A table in a file that people write. Its keys may be spelled with `-` or `_`."""


class BadValueError(SbxError):
    """Raise it in a section's `__post_init__`: the reader adds the file, and the line of `keys`."""

    def __init__(self, keys: Keys, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.keys = keys


def read_toml(path: Path, kind: type[T]) -> T:
    """Raises FileNotFoundError when the file is absent."""
    return parse_toml(decode(path.read_bytes(), path), kind, path)


def decode(data: bytes, source: Path | str) -> str:
    """The text of a file, however an editor saved it."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SbxError(f"{source}:{line}: this is not UTF-8 text", "save the file as UTF-8") from None
    return re.sub(r"\r+\n?" if "\n" in text else "\r", "\n", text)


def parse_toml(text: str, kind: type[T], source: Path | str) -> T:
    try:
        tree = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        from sbx.config.positions import syntax_error

        raise syntax_error(text, error, source) from None
    try:
        return convert(tree, kind)
    except (msgspec.ValidationError, SbxError):
        from sbx.config.schema import conform

    try:
        return convert(conform(tree, kind), kind)
    except BadValueError as error:
        raise located(text, error, source) from None


def located(text: str, error: BadValueError, source: Path | str) -> SbxError:
    """For a mistake that shows only after the file was read."""
    from sbx.config.positions import line_of

    return SbxError(f"{source}:{line_of(text, error.keys)}: {error.message}", error.hint)


def convert(value: object, kind: type[T]) -> T:
    return msgspec.convert(value, kind, dec_hook=_unit)


def _unit(kind: type, value: object) -> Any:
    return {Size: parse_size, Duration: parse_duration}[kind](str(value))
