"""Reading TOML that people wrote into typed sections. Every mistake is reported with its file and line."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sbx.base.errors import SbxError
from sbx.base.values import Duration, Size, parse_duration, parse_size
from sbx.config import formats
from sbx.config.formats import BadValueError, Keys

T = TypeVar("T")


class Section(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A table in a file that people write. Its keys may be spelled with `-` or `_`."""


def require(holds: object, key: str | Keys, message: str, hint: str) -> None:
    if not holds:
        raise BadValueError((key,) if isinstance(key, str) else key, message, hint)


@contextlib.contextmanager
def checking(*keys: str | int) -> Iterator[None]:
    """Report an error in the block as a bad value at `keys`."""
    try:
        yield
    except SbxError as error:
        raise BadValueError(keys, error.message, error.hint) from None


def read_toml(path: Path, kind: type[T]) -> T:
    """Raises FileNotFoundError when the file is absent."""
    return parse_toml(read_text(path), kind, path)


def read_text(path: Path) -> str:
    return decode(formats.read(path), path)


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
        tree = formats.parse_toml(text)
    except formats.LimitError as error:
        raise SbxError(f"{source}:{error.line}: {error.message}", "remove what sbx does not need") from None
    except ValueError as error:
        from sbx.config.schema import syntax_error

        raise syntax_error(text, error, source) from None
    try:
        return convert(tree, kind)
    except BadValueError as mistake:
        raise located(text, mistake.keys, mistake, source) from None


def convert(tree: dict[str, Any], kind: type[T]) -> T:
    """Raises BadValueError."""
    with contextlib.suppress(msgspec.ValidationError, SbxError):
        return _convert(tree, kind)
    # Imported late: most files need neither respelling nor an error message.
    from sbx.config import schema

    try:
        return _convert(schema.normalize(tree, kind), kind)
    except msgspec.ValidationError as error:
        raise BadValueError(*schema.explain(error, tree, kind, _convert)) from None


def located(text: str, keys: Keys, error: SbxError, source: Path | str) -> SbxError:
    """`error`, with the file's name and the line of `keys` in front."""
    from sbx.config.schema import line_of

    return SbxError(f"{source}:{line_of(text, keys)}: {error.message}", error.hint)


def _convert(value: object, kind: type[T]) -> T:
    return msgspec.convert(value, kind, dec_hook=_parse_unit)


def _parse_unit(kind: type, value: object) -> Any:
    with checking():
        return {Size: parse_size, Duration: parse_duration}[kind](str(value))
