"""Changing one key of config.toml, and leaving the rest of the text as the user wrote it."""

import re
from typing import Any, get_args, get_origin

import tomli_w
import tomlkit

from sbx.config import schema, toml
from sbx.config.settings import Settings
from sbx.errors import UsageError


def find_key(text: str) -> tuple[tuple[str, ...], Any]:
    """The keys that a dotted name stands for, and the type of its value."""
    keys: tuple[str, ...] = ()
    kind: Any = Settings
    rest = text
    while rest or not keys:
        if get_origin(kind) is dict:
            # Names in these tables hold dots themselves, as host names do.
            return (*keys, rest.strip("\"'")), get_args(kind)[1]
        part, _, rest = rest.partition(".")
        fields = schema.fields_of(kind)
        name = schema.same_key(part, fields)
        if name is None:
            message, hint = schema.unknown_key((*keys, part), fields, Settings)
            raise UsageError(message, hint if fields else f"did you mean {schema.dotted(keys)}?")
        if not keys and not rest:
            name = Settings.UNLESS_A_TABLE.get(name, name)
        keys, kind = (*keys, name), fields[name]
    return keys, kind


def typed(words: list[str], keys: tuple[str, ...], kind: Any) -> Any:
    """The TOML value for words from the command line."""
    choices = schema.choices_of(kind)
    name = schema.dotted(keys)
    if any(schema.is_section(each) or get_origin(each) is dict for each in choices):
        raise UsageError(f"{name} is a table", f"name a key in it: sbx config set {name}.KEY VALUE")
    if any(get_origin(each) is list for each in choices):
        if len(words) == 1 and re.fullmatch(r"""\[\s*(["'].*)?\]""", words[0]):
            return _literal(words[0])
        return words
    if len(words) > 1:
        raise UsageError(f"{name} takes one value", "put quotes around a value that holds spaces")
    if bool in choices:
        truths = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
        return truths.get(words[0].lower(), words[0])
    return _literal(words[0]) if int in choices or float in choices else words[0]


def _literal(word: str) -> Any:
    try:
        return toml.loads(f"value = {word}")["value"]
    except ValueError:
        return word


def with_value(text: str, keys: tuple[str, ...], value: Any) -> str:
    if not text:
        for key in reversed(keys):
            value = {key: value}
        return tomli_w.dumps(value)
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        key = schema.same_key(key, table) or key
        if not isinstance(table.get(key, {}), dict):
            raise UsageError(f"{key} is not a table in the file", "change it with `sbx config edit`")
        if key not in table:
            table[key] = {}
        table = table[key]
    table[_spelling(keys, table)] = value
    return tomlkit.dumps(document)


def without(text: str, keys: tuple[str, ...]) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        table = table.get(schema.same_key(key, table), {}) if isinstance(table, dict) else {}
    if isinstance(table, dict):
        table.pop(_spelling(keys, table), None)
    return tomlkit.dumps(document)


def _spelling(keys: tuple[str, ...], table: dict[str, Any]) -> str:
    """The last key as the file already spells it."""
    for flag, field in Settings.UNLESS_A_TABLE.items():
        if keys == (field,) and not isinstance(table.get(flag, {}), dict):
            return flag
    is_a_setting = keys in dict(schema.settable_keys(Settings))
    return (schema.same_key(keys[-1], table) if is_a_setting else None) or keys[-1]
