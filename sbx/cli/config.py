"""sbx config"""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Json
from sbx.errors import SbxError, UsageError

app = typer.Typer()
group = typer.Typer(invoke_without_command=True)
app.add_typer(group, name="config", epilog="Example: sbx config set memory 8G")


def _key_names(incomplete: str) -> list[str]:
    from sbx.config.schema import settable_keys
    from sbx.config.settings import Settings

    return [".".join(keys) for keys, _ in settable_keys(Settings)]


Key = Annotated[
    str, typer.Argument(metavar="KEY", help="Like cpus or network.ca_files.", autocompletion=_key_names)
]


@group.callback()
def config(ctx: typer.Context) -> None:
    """Read and change your settings. Comments in the file are kept."""
    if ctx.invoked_subcommand is None:
        list_settings()


def _plain(value: Any) -> Any:
    """A setting as JSON holds it, with sizes and times as people write them."""
    import msgspec

    from sbx.config.units import Duration, Size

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


def _value_at(settings: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else getattr(settings, key)
    return _plain(settings)


@group.command("ls", epilog="Example: sbx config ls --json")
def list_settings(as_json: Json = False) -> None:
    """List every setting with the value in force. Passwords in URLs are masked."""
    import json

    from sbx.config.schema import settable_keys
    from sbx.config.settings import Settings, load_settings

    settings = load_settings()
    values = {".".join(keys): _value_at(settings, keys) for keys, _ in settable_keys(Settings)}
    values = json.loads(re.sub(r'(://[^/:"\\]*:)(?:[^"\\]|\\.)*@', r"\1***@", json.dumps(values)))
    del values["clone"]  # another spelling of workspace
    if as_json:
        output.as_json(values)
    else:
        rows = [
            (key, None if value in (None, [], {}) else json.dumps(value)) for key, value in values.items()
        ]
        output.table(("KEY", "VALUE"), rows)


@group.command(epilog="Example: sbx config get limits.idle_suspend")
def get(key: Key, as_json: Json = False) -> None:
    """Print one setting. A list is printed one item to a line."""
    from sbx.config.editing import find_key
    from sbx.config.settings import load_settings

    value = _value_at(load_settings(), find_key(key)[0])
    if as_json or isinstance(value, dict | bool):
        output.as_json(value)
    elif value is not None:
        for item in value if isinstance(value, list) else [value]:
            output.result(str(item))


@group.command("set", epilog="Example: sbx config set network.ca_files company-ca.pem")
def set_key(
    key: Key, values: Annotated[list[str], typer.Argument(metavar="VALUE...", help="Several make a list.")]
) -> None:
    """Change one setting. Running sandboxes take it up at once where they can."""
    from sbx.config import editing

    keys, kind = editing.find_key(key)
    value = editing.typed(values, keys, kind)
    try:
        _check(editing.with_value("", keys, value))
    except SbxError as error:
        raise UsageError(error.message.partition(".toml:")[2].partition(": ")[2], error.hint) from None
    _rewrite(lambda text: _check(editing.with_value(text, keys, value)))


@group.command(epilog="Example: sbx config unset memory")
def unset(key: Key) -> None:
    """Put one setting back to its default."""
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


@group.command(epilog="Example: sbx config path")
def path() -> None:
    """Print where config.toml is."""
    from sbx.config.settings import settings_path

    output.result(str(settings_path()))


@group.command(epilog="Example: EDITOR=nano sbx config edit")
def edit() -> None:
    """Open config.toml in your editor, and check it afterwards."""
    import subprocess

    from sbx.config.settings import load_settings, settings_path
    from sbx.control import client
    from sbx.state import paths

    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not editor and not output.can_prompt():
        raise SbxError("there is no terminal for an editor", "use `sbx config set KEY VALUE`")
    command = ["/bin/sh", "-c", f'{editor or "vi"} "$1"', "sbx", str(settings_path())]
    if subprocess.run(command, cwd=paths.config_dir()).returncode:
        raise SbxError(f"the editor `{editor or 'vi'}` failed", "set EDITOR to another")
    load_settings()
    client.reload_all()


def _check(text: str) -> str:
    from sbx.config.reader import parse_toml
    from sbx.config.settings import Settings, settings_path

    parse_toml(text, Settings, settings_path())
    return text


def _rewrite(change: Callable[[str], str]) -> None:
    from sbx.config.reader import decode, parse_toml
    from sbx.config.settings import settings_path
    from sbx.control import client
    from sbx.state import files

    # The file may be a link into a repository of dotfiles.
    target = settings_path().resolve()
    with files.locked(settings_path().with_name(".config.toml.lock")):
        data = target.read_bytes() if target.exists() else b""
        text = decode(data, settings_path())
        parse_toml(text, dict, settings_path())
        changed = change(text)
        files.write_atomic(target, (changed.replace("\n", "\r\n") if b"\r\n" in data else changed).encode())
    client.reload_all()
