"""The user's config.toml. A key is dotted, like "network.ca_files". Comments in the file are kept."""

import json
import re
from collections.abc import Callable
from keyword import iskeyword
from pathlib import Path
from typing import Any

import msgspec

from sbx import events
from sbx.config import limits
from sbx.config.defaults import Defaults
from sbx.config.reader import decode, parse_toml, read_toml
from sbx.config.schema import settable_keys
from sbx.config.settings import Settings, load_settings, settings_path
from sbx.config.units import Duration, Size
from sbx.control import client
from sbx.errors import SbxError, UsageError
from sbx.provision import pending, sizing
from sbx.state import files, store
from sbx.state.sandbox import SandboxRecord


def path() -> Path:
    return settings_path()


def keys() -> list[str]:
    return [".".join(each) for each, _ in settable_keys(Settings)]


def list_all() -> dict[str, Any]:
    """Every setting with the value in force. Passwords in URLs are masked."""
    settings = load_settings()
    values = {".".join(each): _value_at(settings, each) for each, _ in settable_keys(Settings)}
    del values["clone"]  # another spelling of workspace
    return dict(json.loads(re.sub(r'(://[^/:"\\]*:)(?:[^"\\]|\\.)*@', r"\1***@", json.dumps(values))))


def built_in() -> dict[str, Any]:
    """What a new sandbox gets for the keys whose value is None or empty."""
    usual = SandboxRecord(id="", name="", project="")
    sizing.set_defaults(usual)
    values = {key: getattr(usual, key) for key in ("workspace", "git", "cpus", "image", "auth")}
    sizes = {key: _plain(Size(getattr(usual, key))) for key in ("memory", "disk")}
    return values | sizes | {"agent": "shell"}


def get(key: str) -> Any:
    from sbx.config.editing import find_key

    return _value_at(load_settings(), find_key(key)[0])


def _value_at(settings: Any, names: tuple[str, ...]) -> Any:
    for key in names:
        settings = (
            settings.get(key) if isinstance(settings, dict) else getattr(settings, key + "_" * iskeyword(key))
        )
    return _plain(settings)


def _plain(value: Any) -> Any:
    """A setting as JSON holds it, with sizes and times as people write them."""
    if isinstance(value, Size | Duration):
        units = (
            {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10} if isinstance(value, Size) else {"h": 3600, "m": 60}
        )
        for unit, size in units.items():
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
    from sbx.config import editing

    names, kind = editing.find_key(key)
    value = editing.typed(words, names, kind)
    try:
        _checked(editing.with_value("", names, value))
    except SbxError as error:
        raise UsageError(error.message.partition(".toml:")[2].partition(": ")[2], error.hint) from None
    _rewrite(lambda text: _checked(editing.with_value(text, names, value)))
    if names[0] in Defaults.__struct_fields__ and names[0] != "mcp" and store.sandboxes():
        events.notice("This is for new sandboxes. Those that exist keep what they have.")


def unset(key: str) -> None:
    from sbx.config import editing

    def remove(text: str) -> str:
        try:
            return editing.without(text, editing.find_key(key)[0])
        except UsageError:
            # A misspelt key that is in the file can be removed all the same.
            if (changed := editing.without(text, tuple(key.split(".")))) == text:
                raise
            return changed

    _rewrite(remove)


def reload() -> None:
    """Check the file after it was edited by hand, and make running sandboxes take it up."""
    load_settings()
    _take_up()


def read_table(file: Path) -> dict[str, Any]:
    """Another TOML file, read with the limits and messages of config.toml."""
    return read_toml(file, dict[str, Any])


def _checked(text: str) -> str:
    parse_toml(text, Settings, path())
    return text


def _rewrite(change: Callable[[str], str]) -> None:
    target = path().resolve()  # it may be a link into a repository of dotfiles
    with files.locked(path().with_name(".config.toml.lock")):
        data = limits.read(target) if target.exists() else b""
        text = decode(data, path())
        parse_toml(text, dict, path())
        changed = change(text)
        files.write_atomic(target, (changed.replace("\n", "\r\n") if b"\r\n" in data else changed).encode())
    _take_up()


def _take_up() -> None:
    client.reload_all()
    for sandbox in store.sandboxes():
        pending.warn(sandbox)
