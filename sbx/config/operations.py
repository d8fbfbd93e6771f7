"""The user's config.toml. A key is dotted, like "network.ca_files". Comments in the file are kept."""

import functools
import json
import re
from collections.abc import Callable
from keyword import iskeyword
from typing import Any, get_args, get_origin

import msgspec
import tomlkit

from sbx.base import events, files
from sbx.base.errors import SbxError, UsageError
from sbx.base.values import Duration, Size
from sbx.config import formats, schema
from sbx.config.reader import convert, decode, parse_toml
from sbx.config.settings import Defaults, Settings, load_settings, settings_path
from sbx.lifecycle import machine
from sbx.project import applied
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord

_UNITS = {Size: {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}, Duration: {"h": 3600, "m": 60}}


def keys() -> list[str]:
    return [".".join(each) for each in schema.settable_keys(Settings)]


def list_all() -> dict[str, Any]:
    """Every setting with the value in force. Passwords in URLs are masked."""
    settings = load_settings()
    values = {".".join(each): _value_at(settings, each) for each in schema.settable_keys(Settings)}
    del values["clone"]  # another spelling of workspace
    return dict(json.loads(re.sub(r'(://[^/:"\\]*:)(?:[^"\\]|\\.)*@', r"\1***@", json.dumps(values))))


def built_in() -> dict[str, Any]:
    """What a new sandbox gets for the keys whose value is None or empty."""
    usual = SandboxRecord(id="", name="", project="")
    machine.set_defaults(usual)
    values = {key: getattr(usual, key) for key in ("workspace", "git", "cpus", "image", "auth")}
    sizes = {key: _plain(Size(getattr(usual, key))) for key in ("memory", "disk")}
    return values | sizes | {"agent": "shell"}


def get(key: str) -> Any:
    return _value_at(load_settings(), _find_key(key)[0])


def _value_at(settings: Any, names: tuple[str, ...]) -> Any:
    for key in names:
        field = f"{key}_" if iskeyword(key) else key
        settings = settings.get(key) if isinstance(settings, dict) else getattr(settings, field)
    return _plain(settings)


def _plain(value: Any) -> Any:
    """A setting as JSON holds it, with sizes and times as people write them."""
    if isinstance(value, Size | Duration):
        for unit, size in _UNITS[type(value)].items():
            if value and value % size == 0:
                return f"{int(value // size)}{unit}"
        return f"{value}B" if isinstance(value, Size) else f"{value:g}s"
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value


def put(key: str, words: list[str]) -> None:
    """Set a key from words as a user would type them. Running sandboxes take it up where they can."""
    names, kind = _find_key(key)
    value = _toml_value(words, names, kind)
    try:
        convert(functools.reduce(lambda inner, name: {name: inner}, reversed(names), value), Settings)
    except SbxError as error:
        raise UsageError(error.message, error.hint) from None

    def change(text: str) -> str:
        changed = with_value(text, names, value)
        parse_toml(changed, Settings, settings_path())
        return changed

    _rewrite(change)
    if names[0] in Defaults.__struct_fields__ and names[0] != "mcp" and store.sandboxes():
        events.notice("This applies to new sandboxes. Existing ones do not change.")


def unset(key: str) -> None:
    def remove(text: str) -> str:
        try:
            return _without(text, _find_key(key)[0])
        except UsageError:
            # A misspelt key that is in the file can be removed all the same.
            if (changed := _without(text, tuple(key.split(".")))) == text:
                raise
            return changed

    _rewrite(remove)


def reload() -> None:
    """Check the file after it was edited by hand, and make running sandboxes take it up."""
    load_settings()
    _take_up()


def _rewrite(change: Callable[[str], str]) -> None:
    target = settings_path().resolve()  # it may be a link into a repository of dotfiles
    with files.locked(settings_path().with_name(".config.toml.lock")):
        data = formats.read(target) if target.exists() else b""
        text = decode(data, settings_path())
        parse_toml(text, dict, settings_path())
        changed = change(text)
        files.write_atomic(target, (changed.replace("\n", "\r\n") if b"\r\n" in data else changed).encode())
    _take_up()


def _take_up() -> None:
    client.reload_all()
    for sandbox in store.sandboxes():
        applied.warn_of_pending(sandbox)


def _find_key(text: str) -> tuple[tuple[str, ...], Any]:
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


def _toml_value(words: list[str], keys: tuple[str, ...], kind: Any) -> Any:
    """The TOML value for words from the command line."""
    choices = schema.choices_of(kind)
    name = schema.dotted(keys)
    if any(schema.is_section(each) or get_origin(each) is dict for each in choices):
        raise UsageError(f"{name} is a table", f"name a key in it: sbx config set {name}.KEY VALUE")
    if any(get_origin(each) is list for each in choices):
        is_toml = len(words) == 1 and re.fullmatch(r"""\[\s*(["'].*)?\]""", words[0])
        return _literal(words[0]) if is_toml else words
    if len(words) > 1:
        raise UsageError(f"{name} takes one value", "put quotes around a value that holds spaces")
    if bool in choices:
        truths = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
        return truths.get(words[0].lower(), words[0])
    return _literal(words[0]) if int in choices or float in choices else words[0]


def _literal(word: str) -> Any:
    try:
        return formats.parse_toml(f"value = {word}")["value"]
    except ValueError:
        return word


def with_value(text: str, keys: tuple[str, ...], value: Any) -> str:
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


def _without(text: str, keys: tuple[str, ...]) -> str:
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
    is_a_setting = keys in schema.settable_keys(Settings)
    return (schema.same_key(keys[-1], table) if is_a_setting else None) or keys[-1]
