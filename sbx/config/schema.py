"""Fitting what people wrote to a section's types, and saying in their words why it does not fit."""

import difflib
import json
import re
import types
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from sbx.config.reader import BadValueError, Keys, convert
from sbx.config.units import Duration, Size
from sbx.errors import SbxError

_SEQUENCES = (list, set, frozenset)
_WORDS: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    Size: 'a size, like "4G"',
    Duration: 'a length of time, like "30m"',
}


def fields_of(kind: Any) -> dict[str, msgspec.structs.FieldInfo]:
    """A section's fields, by the key that stands for each. Empty for any other type."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field for field in msgspec.structs.fields(kind)}
    return {}


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def choices_of(kind: Any) -> list[Any]:
    """The types that a value may have. TOML cannot say None."""
    if get_origin(kind) in (Union, types.UnionType):
        return [each for member in get_args(kind) for each in choices_of(member) if each is not type(None)]
    return choices_of(get_args(kind)[0]) if get_origin(kind) is Annotated else [kind]


def spelled(keys: Keys) -> str:
    names = (key for key in keys if isinstance(key, str))
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in names)


def same_key(key: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if name.replace("-", "_") == key.replace("-", "_")), None)


def describe(kind: Any) -> str:
    words = []
    for choice in choices_of(kind):
        if get_origin(choice) is Literal:
            words += [json.dumps(each) for each in get_args(choice)]
        elif get_origin(choice) in (*_SEQUENCES, tuple):
            words.append("a list")
        else:
            words.append(_WORDS.get(choice, "a table"))
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def conform(value: Any, kind: Any, keys: Keys = (), root: Any = None) -> Any:
    """`value` as msgspec takes it for `kind`. Raises BadValueError at the first mistake."""
    root = root or kind
    choices = choices_of(kind)
    tables = [each for each in choices if is_section(each) or get_origin(each) is dict]
    lists = [each for each in choices if get_origin(each) in _SEQUENCES]
    if isinstance(value, dict) and len(tables) == 1:
        if is_section(tables[0]):
            value = _conform_section(value, tables[0], keys, root)
        else:
            inner = get_args(tables[0])[1]
            value = {key: conform(each, inner, (*keys, key), root) for key, each in value.items()}
    elif isinstance(value, list) and lists:
        value = [conform(each, get_args(lists[0])[0], (*keys, at), root) for at, each in enumerate(value)]
    elif type(value) is int and str in choices and int not in choices:
        value = str(value)
    elif isinstance(value, str) and choices == [int] and re.fullmatch(r"\d{1,18}", value):
        value = int(value)
    try:
        convert(value, kind)
    except BadValueError as error:
        raise BadValueError((*keys, *error.keys), error.message, error.hint) from None
    except SbxError as error:
        raise BadValueError(
            keys, f"{spelled(keys)}: {error.message}".removeprefix(": "), error.hint
        ) from None
    except msgspec.ValidationError as error:
        raise _misfit(value, kind, keys, str(error)) from None
    return value


def _conform_section(table: dict[str, Any], kind: Any, keys: Keys, root: Any) -> dict[str, Any]:
    fields = fields_of(kind)
    conformed: dict[str, Any] = {}
    for key, value in table.items():
        name = same_key(key, fields)
        if name is None:
            if kind.__struct_config__.forbid_unknown_fields:
                raise unknown_key((*keys, key), fields, root)
            conformed[key] = value
            continue
        if not isinstance(value, dict):
            name = getattr(kind, "UNLESS_A_TABLE", {}).get(name, name)
        if name in conformed:
            raise BadValueError((*keys, key), f"{spelled((*keys, key))} is set twice", "keep one of the two")
        wanted = fields[name].type
        if getattr(kind, "ONE_OR_MANY", False) and get_origin(wanted) is list and type(value) in (str, int):
            value = [value]
        conformed[name] = conform(value, wanted, (*keys, key), root)
    for name, field in fields.items():
        if field.required and name not in conformed:
            raise BadValueError(
                keys, f"{spelled((*keys, name))} is missing", f"add it: {describe(field.type)}"
            )
    return conformed


def unknown_key(keys: Keys, siblings: Iterable[str], root: Any) -> BadValueError:
    key, names = str(keys[-1]), sorted(siblings)
    elsewhere = [place for place, _ in settable_keys(root) if same_key(key, place[-1:])]
    if elsewhere:
        table = spelled(elsewhere[0][:-1])
        hint = f"it belongs under [{table}]" if table else "it belongs at the top, above the first [table]"
    elif nearest := difflib.get_close_matches(key.lower().replace("-", "_"), names, 1):
        hint = f"did you mean {spelled((*keys[:-1], nearest[0]))}?"
    else:
        hint = f"the keys here are {', '.join(names)}" if names else "remove it"
    return BadValueError(keys, f"unknown key {spelled(keys)}", hint)


def settable_keys(kind: Any, above: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Any]]:
    """Every key below a section that holds a value, with its type."""
    found = []
    for name, field in fields_of(kind).items():
        keys = (*above, name)
        found += settable_keys(field.type, keys) if is_section(field.type) else [(keys, field.type)]
    return found


def _misfit(value: Any, kind: Any, keys: Keys, said: str) -> BadValueError:
    name = spelled(keys)
    wrong_type = re.fullmatch(r"Expected `[^`]*`, got `[^`]*`|Invalid enum value .*", said)
    if not wrong_type:
        cause = said.replace("`int`", "a number").replace("`float`", "a number").replace("`str`", "text")
        return BadValueError(keys, f"{name}: {cause[0].lower()}{cause[1:]}".removeprefix(": "), "correct it")
    whole = {"dict": "a table", "list": "a list"}.get(type(value).__name__)
    shown = whole or json.dumps(value, default=str)[:80]
    subject = f"each item of {name}" if keys and isinstance(keys[-1], int) else name
    return BadValueError(keys, f"{subject} must be {describe(kind)}, not {shown}", _fix(value, kind, keys))


def _fix(value: Any, kind: Any, keys: Keys) -> str:
    choices = choices_of(kind)
    words = [str(each) for choice in choices if get_origin(choice) is Literal for each in get_args(choice)]
    if nearest := difflib.get_close_matches(str(value).lower(), words, 1):
        return f'did you mean "{nearest[0]}"?'
    if isinstance(value, str) and any(get_origin(each) in _SEQUENCES for each in choices):
        return f"write {spelled(keys[-1:])} = [{json.dumps(value)}]"
    if describe(kind) == "a table":
        return f'write [{spelled(keys)}] on a line, and key = "value" lines below it'
    if str in choices and not isinstance(value, dict | list):
        return "put it in quotes"
    return f"change it to {describe(kind)}"
