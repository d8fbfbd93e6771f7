"""sbx config"""

import json
import os
import subprocess
from typing import Annotated

import typer

from sbx import api
from sbx.cli import names, output
from sbx.cli.flags import Json

app = typer.Typer()
group = typer.Typer(invoke_without_command=True)
app.add_typer(group, name="config", epilog="Example: sbx config set memory 8G")

Key = Annotated[
    str,
    typer.Argument(
        metavar="KEY", help="The setting, such as cpus or network.ca_files.", autocompletion=names.settings
    ),
]


@group.callback()
def config(ctx: typer.Context) -> None:
    """Read and change your settings. Comments in the file are kept."""
    if ctx.invoked_subcommand is None:
        list_settings()


@group.command("ls", epilog="Example: sbx config ls --json")
def list_settings(as_json: Json = False) -> None:
    """List every setting with its current value. Passwords in URLs are masked."""
    values = api.settings.list_all()
    if as_json:
        output.as_json(values)
    else:
        usual = {key: f"{json.dumps(value)} (default)" for key, value in api.settings.built_in().items()}
        rows = [
            (key, usual.get(key) if value in (None, [], {}) else json.dumps(value))
            for key, value in values.items()
        ]
        output.table(("KEY", "VALUE"), rows)


@group.command(epilog="Example: sbx config get limits.idle_suspend")
def get(key: Key, as_json: Json = False) -> None:
    """Print one setting. A list is printed one item to a line."""
    value = api.settings.get(key)
    if as_json or isinstance(value, dict | bool):
        output.as_json(value)
    elif value is not None:
        for item in value if isinstance(value, list) else [value]:
            output.result(str(item))


@group.command("set", epilog="Example: sbx config set network.ca_files company-ca.pem")
def set_key(
    key: Key,
    values: Annotated[
        list[str], typer.Argument(metavar="VALUE", help="The value. For a list, give several.")
    ],
) -> None:
    """Change one setting. Where possible, it applies to running sandboxes at once."""
    api.settings.put(key, values)


@group.command(epilog="Example: sbx config unset memory")
def unset(key: Key) -> None:
    """Put one setting back to its default."""
    api.settings.unset(key)


@group.command(epilog="Example: sbx config path")
def path() -> None:
    """Print where config.toml is."""
    output.result(str(api.settings.path()))


@group.command(epilog="Example: EDITOR=nano sbx config edit")
def edit() -> None:
    """Open config.toml in your editor, and check it afterwards."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not editor and not output.can_prompt():
        raise api.SbxError("there is no terminal for an editor", "use `sbx config set KEY VALUE`")
    command = ["/bin/sh", "-c", f'{editor or "vi"} "$1"', "sbx", str(api.settings.path())]
    if subprocess.run(command, cwd=api.settings.path().parent).returncode:
        raise api.SbxError(f"the editor `{editor or 'vi'}` failed", "set EDITOR to another")
    api.settings.reload()
